"""Reading, choosing and splitting by task."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqtrain.data.tasks import number_tasks
from vqtrain.errors import UsageError

from support import edit_table, frame_numbers, frames_of, load, name_tasks, split_of, write_dataset

RED, BLUE = "Pick up the red block.", "Pick up the blue block, gently."


def tasks_of(dataset):
    return {dataset.tasks[number - 1] if number else None: e for number, e in dataset.episodes_by_task.items()}


def dataset_of(root, sentences, version="v3.0"):
    return name_tasks(write_dataset(root, [2] * len(sentences), version, cameras={}), sentences)


def test_tasks_are_joined_across_formats_and_datasets_by_their_sentences(tmp_path, cli):
    roots = [
        dataset_of(tmp_path / "a", [RED, BLUE, RED], "v2.1"),
        dataset_of(tmp_path / "b", [BLUE, "  pick up the RED\u00a0block"]),
        write_dataset(tmp_path / "c", [2], cameras={}),
    ]
    assert tasks_of(load(roots)) == {None: [5], RED: [0, 2, 4], BLUE: [1, 3]}
    printed = cli("check", f"--dataset.root={json.dumps(list(map(str, roots)))}")
    assert f"{RED!r}: 3 episodes" in printed
    assert "No task is named for episode 5" in printed


def test_hyphens_and_underscores_between_words_make_no_new_task(tmp_path):
    root = dataset_of(tmp_path, ["sweep-into", "Sweep into", "sweep_into", "turn -5", "turn 5"])
    assert tasks_of(load(root)) == {"sweep-into": [0, 1, 2], "turn -5": [3], "turn 5": [4]}
    assert list(load(root, tasks=["sweep into"]).episodes) == [0, 1, 2]


@pytest.mark.parametrize(("known", "numbers"), [(["a-b"], [1, 1, 0]), (["a-b", "a b"], [2, 1, 0])])
def test_a_policy_keeps_the_tasks_that_it_knows_however_they_are_spelled(known, numbers):
    tasks, found = number_tasks(["A b", "a-b", ""], known)
    assert (tasks, found.tolist()) == (known, numbers)


def test_each_timestep_has_its_own_task(tmp_path):
    root = dataset_of(tmp_path, [RED, BLUE])
    edit_table(root / "data/chunk-000/file-000.parquet", lambda columns: columns.update(task_index=[0, 1, 1, 1]))
    assert load(root).task_numbers.tolist() == [1, 2, 2, 2]


def test_the_table_of_episodes_is_the_fallback_and_warns_when_it_disagrees(tmp_path, capsys):
    root = dataset_of(tmp_path, [RED, RED], "v2.1")
    lines = [json.dumps({"episode_index": n, "length": 2, "tasks": [task]}) for n, task in enumerate([RED, BLUE])]
    (root / "meta/episodes.jsonl").write_text("\ufeff" + "\r\n".join(lines))
    assert tasks_of(load(root)) == {RED: [0, 1]}
    assert "task_index of episode 1 disagrees" in capsys.readouterr().err
    (root / "meta/tasks.jsonl").write_text("{")
    assert tasks_of(load(root)) == {RED: [0], BLUE: [1]}


def test_chosen_tasks_keep_their_own_images(tmp_path):
    root = name_tasks(write_dataset(tmp_path, [2, 3, 2]), [RED, BLUE, RED])
    assert frame_numbers(frames_of(load(root, tasks=["pick up the red block"]))[0]) == [0, 1, 5, 6]
    with pytest.raises(UsageError, match="nearest known: 'Pick up the blue"):
        load(root, tasks=["pick up the blue block"])


@pytest.mark.slow
@given(st.lists(st.integers(1, 25), min_size=2, max_size=4), st.sampled_from([0.05, 0.1, 0.9]))
def test_every_task_with_an_episode_to_spare_is_held_out_and_none_wholly(tmp_path_factory, sizes, share):
    sentences = [f"task {number}" for number, size in enumerate([*sizes, 2]) for _ in range(size)]
    dataset = load(dataset_of(tmp_path_factory.mktemp("split"), sentences))
    held_out = set(split_of(dataset, share, by_task=True).held_out)
    for episodes in dataset.episodes_by_task.values():
        assert min(1, len(episodes) - 1) <= len(held_out.intersection(episodes)) < len(episodes)


@pytest.mark.parametrize(
    ("sentences", "warning"),
    [
        ([RED, "Pick up the red blcok."] * 2, "differ by a typo"),
        ([RED, "Pick up the red blok"] * 2, "differ by a typo"),
        ([RED, "Pickup the red block!"] * 2, "differ by a typo"),
        ([f"Move the {item}" for item in ("shoe", "mug", "potato", "camera")], "4 different sentences"),
        ([RED, "Pick up the blue block", "open drawer 1", "open drawer 2", "lock it", "unlock it"] * 2, ""),
    ],
)
def test_sentences_that_cannot_serve_as_tasks_get_a_warning(tmp_path, capsys, sentences, warning):
    load(dataset_of(tmp_path, sentences))
    printed = capsys.readouterr().err
    assert warning in printed if warning else not re.search("typo|sentence", printed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("pusht_keypoints", "Push the T"),
        ("b601_state_v30", "pick and"),
        ("gr1_v20", "pick the pear"),
        ("tiny_video_v30", "pick"),
    ],
)
def test_real_datasets_name_their_tasks(real_data, name, start):
    dataset = load(real_data / name, camera_keys=[])
    assert dataset.tasks[0].startswith(start)
    assert dataset.task_numbers.all()
