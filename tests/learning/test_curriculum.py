"""Marks, gaps, corrections, and what is held out."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqtrain.config.commands import DatasetConfig, TrainConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.learning.curriculum import Curriculum, imitated, with_new_episodes
from vqtrain.learning.defaults import fitted, with_schedule

from support import (
    CAMERA,
    arm,
    edit_json,
    edit_table,
    load,
    metrics,
    numbered_frame,
    split_of,
    tiny,
    write_dataset,
    write_episodes,
    write_video,
)

N_ROWS = 30
ROWS = np.arange(N_ROWS)


def numbered(root, n=6, **marks):
    """The action is the timestep's number, and each mark a function of the episode's."""
    episodes = [
        {"action": e * N_ROWS + ROWS, arm.STATE: np.cos(ROWS + e)} | {k: f(e) for k, f in marks.items()}
        for e in range(n)
    ]
    return write_episodes(root, episodes)


def learned(root, **flags):
    config = DatasetConfig(skip_waits=False, **flags)
    return imitated(split_of(load(root, **flags), 0), config).dataset


@pytest.mark.parametrize(
    ("name", "marks", "kept"),
    [
        ("data", {"next.success": lambda e: (ROWS == 29) & (e != 1)}, [0, 2, 3, 4, 5]),
        ("data", {"is_episode_successful": lambda e: np.full(N_ROWS, e > 3)}, [4, 5]),
        ("data", {"next.success": lambda e: 0 * ROWS}, range(6)),
        ("rollout_a", {"intervention": lambda e: np.full(N_ROWS, e == 2)}, [2]),
    ],
)
def test_marked_episodes_are_not_imitated_unless_a_flag_says_so(tmp_path, name, marks, kept):
    root = numbered(tmp_path / name, **marks)
    assert list(learned(root).episodes) == list(kept)
    assert len(learned(root, keep_all_rows=True).actions) == 6 * N_ROWS


def test_discarded_episodes_and_a_policys_own_recordings(cli, tmp_path):
    edit_json(
        numbered(tmp_path / "data") / "meta/info.json", lambda info: info.update(discarded_episode_indices=[0, 5])
    )
    assert "60 timesteps in 2 episodes marked as discarded" in cli("check", "--dataset.root=data")
    assert "--dataset.keep_all_rows" in cli(f"--dataset.root={numbered(tmp_path / 'rollout_b')}", status=2)


@pytest.mark.slow
@given(st.sets(st.integers(1, N_ROWS - 1), min_size=1, max_size=5), st.integers(1, N_ROWS - 1))
def test_no_chunk_runs_across_a_takeover_or_a_gap(tmp_path_factory, takeovers, gap):
    is_corrected = np.isin(ROWS, list(takeovers)).cumsum() % 2 == 0
    root = numbered(tmp_path_factory.mktemp("marked"), 2, intervention=lambda e: is_corrected | (e == 1))
    edit_table(next(root.glob("data/*/*")), lambda c: c.update(timestamp=np.tile(ROWS + 9 * (gap <= ROWS), 2) / 10))
    dataset = learned(root)
    windows = dataset.windows(
        np.array(dataset.episodes.get(0, []), int), PolicyConfig(n_obs_steps=1), with_images=False
    )
    for chunk, is_padding in zip(windows.actions[..., 0].long().numpy(), windows.is_padding.numpy(), strict=True):
        rows = chunk[~is_padding]
        assert is_corrected[rows].all()
        assert (np.diff(rows) == 1).all()
        assert len(set(rows >= gap)) == 1


def test_an_episode_at_another_rate_is_left_out(tmp_path, capsys):
    root = numbered(tmp_path)
    edit_table(
        next(root.glob("data/*/*")),
        lambda c: c.update(timestamp=c["timestamp"] * (1 + np.equal(c["episode_index"], 3))),
    )
    assert 3 not in learned(root).episodes
    assert "timestamps of episode 3 show a different rate" in capsys.readouterr().err


@pytest.mark.slow
def test_a_long_recording_that_lost_a_few_frames_is_usable(tmp_path, capsys):
    root = write_dataset(tmp_path, [600], "v2.1", {CAMERA: (16, 16)})
    write_video(
        next(root.rglob("*.mp4")), [numbered_frame(n, (16, 16)) for n in range(600) if n not in (100, 300, 500)]
    )
    assert len(load(root).actions) == 600
    assert "lost 3 of episode 0's frames" in capsys.readouterr().err


def test_a_corrected_timestep_is_shown_as_often_as_any_other(tmp_path):
    roots = [numbered(tmp_path / "demos"), numbered(tmp_path / "more", 3, intervention=lambda e: ROWS >= 20)]
    split = with_new_episodes(imitated(split_of(load(roots), 0), config := DatasetConfig(skip_waits=False)), set())
    epoch = Curriculum.of(split, config, PolicyConfig()).epoch()
    assert split.new == [6, 7, 8]
    assert np.unique(epoch[epoch >= 6 * N_ROWS], return_counts=True)[1].tolist() == [1] * 3 * (N_ROWS - 20)


def test_a_few_new_demonstrations_are_shown_twice_an_epoch(tmp_path):
    config = DatasetConfig(skip_waits=False, skip_leading_pauses=False, start_repeats=1)
    split = replace(split_of(load(numbered(tmp_path, 8)), 0), new=[6, 7])
    epoch = Curriculum.of(split, config, PolicyConfig()).epoch()
    assert np.bincount(epoch).tolist() == [1] * 6 * N_ROWS + [2] * 2 * N_ROWS


def test_what_is_held_out_is_spread_and_stays_when_data_is_added(tmp_path):
    few, many = numbered(tmp_path / "few", 14), numbered(tmp_path / "many", 40)
    assert [split_of(load(root)).held_out for root in (few, many, [few, many])] == [
        [2, 12],
        [2, 12, 22, 32],
        [2, 12, 16, 26, 36, 46],
    ]


@pytest.mark.slow
def test_a_fine_tune_is_gentler_than_a_first_run_but_no_gentler_each_round(cli, toy):
    def peak_rate(run):
        return max(line["lr"] for line in metrics(run) if line["phase"] == "transformer")

    cli(*tiny(toy, "first"))
    for start, run, *flags in (("first", "1"), ("1", "2"), ("first", "given", "--policy.optimizer_lr=2e-3")):
        cli(f"--policy.path={start}", f"--dataset.root={toy}", f"--output_dir={run}", "--steps=2", *flags)
    assert [peak_rate(run) for run in ("first", "1", "2", "given")] == pytest.approx([3e-3, 1e-3, 1e-3, 2e-3])


@pytest.mark.parametrize(
    ("are_corrections", "flags", "old", "expected"),
    [
        (True, {}, 1125, (3500, 875, 3e-3)),
        (True, {"steps": 6000}, 1125, (6000, 1200, 3e-3)),
        (True, {"steps": 600}, 0, (600, 0, 1e-3)),
        (True, {"policy.n_vqvae_training_steps": 0}, 1125, (1400, 0, 1e-3)),
        (True, {}, 20_000, (1400, 0, 1e-3)),
        (False, {}, 1125, (1400, 0, 1e-3)),
    ],
)
def test_only_corrections_in_a_run_of_full_length_get_a_new_tokenizer(tmp_path, are_corrections, flags, old, expected):
    marks = {"intervention": lambda episode: ROWS >= 20} if are_corrections else {}
    split = split_of(load([numbered(tmp_path / "demos"), numbered(tmp_path / "more", 3, **marks)]), 0)
    config = TrainConfig.load({"policy.path": "run", **flags})
    config = with_schedule(
        fitted(config, replace(split, new=[6, 7, 8]), 1, PolicyConfig(n_vqvae_training_steps=old))[0]
    )
    assert (config.steps, config.policy.n_vqvae_training_steps, config.policy.optimizer_lr) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("n_new", "steps"), [(1, 1900), (4, 3400)])
def test_a_fine_tune_on_demonstrations_grows_with_the_new_timesteps_alone(tmp_path, n_new, steps):
    rows = np.arange(4000)
    episodes = [{"action": rows + e, arm.STATE: np.cos(rows + e)} for e in range(6)]
    split = replace(split_of(load(write_episodes(tmp_path, episodes)), 0), new=list(range(n_new)))
    assert fitted(TrainConfig.load({"policy.path": "run"}), split, 1, PolicyConfig())[0].steps == steps


@pytest.mark.slow
def test_corrections_alone_bring_the_policys_own_data(cli, reaching, tmp_path):
    def correct(columns):
        columns["action"] += 1
        columns["intervention"] = (np.arange(len(columns["action"])) % 38 > 15)[:, None]

    flags = [
        f"--policy.path={reaching[1]}",
        f"--dataset.root={arm.write_reaches(tmp_path / 'fixes', 6, spoil=correct)}",
    ]
    assert "a new tokenizer, because the corrections contain new movements" in cli("check", *flags)
    for _ in range(2):  # The same command resumes.
        printed = cli(*flags, "--output_dir=run", "--steps=60", "--resume=true")
    assert "is complete" in printed
    assert json.loads(Path("run/train_config.json").read_text())["dataset"]["root"][1] == str(reaching[0])
    assert {"new_error", "old_error"} <= metrics("run", evaluations=True)[-1].keys()
    assert "Name its demonstrations too" in cli(*flags, "--dataset.episodes=[0]", status=2)


@pytest.mark.slow
def test_a_fine_tune_leaves_out_what_its_policys_run_left_out(cli, tmp_path):
    demos, more = arm.write_reaches(tmp_path / "demos", 6), arm.write_reaches(tmp_path / "more", 2, scale=1.01)
    cli(*tiny(demos, "first"), "--dataset.exclude_episodes=[1,4]")
    both = f"--dataset.root=[{demos},{more}]"
    printed = cli("--policy.path=first", both, "--steps=2", "--output_dir=tuned")
    assert "2 new demonstrations" in printed
    assert "so this run does too" in cli("check", "--policy.path=tuned", both)
    assert "4 new demonstrations" in cli("check", "--policy.path=first", both, "--dataset.exclude_episodes=[]")
    assert "so this run does too" not in cli("check", "--policy.path=first", f"--dataset.root={more}")
    reordered = f"--dataset.root=[{more},{demos}]"
    assert "run excluded episodes 3, 6" in cli("check", "--policy.path=first", reordered)

    # An older policy stores no digests of them.
    folder = Path("first/checkpoints/last/pretrained_model")
    shutil.copytree(folder, "older", ignore=shutil.ignore_patterns("checksums.json"))
    edit_json(Path("older/config.json"), lambda saved: saved["features"].pop("left_out"))
    assert "run excluded episodes 1, 4" in cli("check", "--policy.path=older", both)
    assert "List the run's data first" in cli("check", "--policy.path=older", reordered, status=2)
