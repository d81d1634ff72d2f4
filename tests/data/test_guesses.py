"""No guess about the data deletes what was demonstrated or removes a guard, and no mark is ignored."""

import json
import shutil
from pathlib import Path

import lancedb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vqtrain
from vqtrain import Policy
from vqtrain.data.recording import Role
from vqtrain.errors import UsageError
from vqtrain.policy.weights import load_model

from support import CAMERA, arm, edit_json, edit_table, encoded, frames_of, load, write_dataset, write_episodes

STATE, OBJECT = arm.STATE, arm.GOAL
TIME = np.linspace(0, 1, 60)[:, None]


def lagging(targets):
    states = [targets[0]]
    for target in targets[:-1]:
        states.append(states[-1] + arm.LAG * (target - states[-1]))
    return np.array(states)


def reaches(n=8):
    paths = [arm.HOME + (goal - arm.HOME) * TIME**2 * (3 - 2 * TIME) for goal in arm.goals(n, seed=0)]
    return [{"action": path, STATE: lagging(path)} for path in paths]


def with_joint(root, targets, readings, name):
    episodes = [{"action": np.c_[e["action"], targets], STATE: np.c_[e[STATE], readings]} for e in reaches()]
    return write_episodes(root, episodes, [*arm.JOINTS, name])


@pytest.mark.parametrize("stroke", [200, 360, 4096])
def test_a_lift_that_is_sent_from_end_to_end_is_no_angle(tmp_path, stroke):
    targets = np.where(TIME < 0.5, 0.005, 0.995) * stroke + np.random.default_rng(0).normal(
        0, 0.001 * stroke, TIME.shape
    )
    space = load(with_joint(tmp_path, targets, lagging(targets), "lift.pos")).space
    assert not any(rotation.wraps for rotation in space.rotations)


def test_a_spindle_that_turns_many_times_has_a_speed_limit(tmp_path):
    turned = 1080 * TIME**2 * (3 - 2 * TIME) + 7
    root = with_joint(tmp_path, (turned + 180) % 360 - 180, (lagging(turned) + 180) % 360 - 180, "spindle.pos")
    joint = load(root).space.joints[3]
    assert (joint.kind, joint.state, joint.offset) == ("position", 3, 0)
    assert joint.largest_step == pytest.approx(27.4, rel=0.02)


def test_a_joint_that_is_written_as_0_while_nobody_commands_it_holds_its_place(tmp_path):
    wrist = 50 + 20 * np.sin(np.pi * (3 * TIME - 1).clip(0, 1)) ** 2
    dataset = load(with_joint(tmp_path, wrist * (np.abs(TIME - 0.5) < 0.2), lagging(wrist), "roll"))
    assert dataset.actions[:, 3].min() > 49
    assert dataset.space.joints[3].largest_step < 4


def test_a_gripper_that_is_closed_to_0_on_an_object_keeps_its_command(tmp_path):
    targets = np.where(TIME < 0.5, 50 + 10 * TIME, 0)
    assert load(with_joint(tmp_path, targets, lagging(targets).clip(min=35), "jaw")).actions[-1, 3] == 0


@pytest.mark.slow
def test_a_trackers_zeros_cut_nothing_and_its_jitter_hides_no_place(cli, tmp_path):
    source = np.random.default_rng(0)
    poses = source.uniform([0.3, -0.15, -90], [0.5, 0.15, 90], (8, 1, 3)) + source.normal(0, 0.0005, (8, 60, 3))
    hidden = [episode | {OBJECT: pose * (TIME < 0.6)} for episode, pose in zip(reaches(), poses, strict=True)]
    assert load(write_episodes(tmp_path / "hidden", hidden)).is_imitated.all()
    root = write_episodes(tmp_path / "seen", [e | {OBJECT: pose} for e, pose in zip(reaches(), poses, strict=True)])
    cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK, "--steps=2")
    assert load_model("run").state.scaler.spread[3:5].max() < 0.2


@pytest.mark.slow
def test_a_force_sensor_whose_zero_has_drifted_changes_little(cli, tmp_path):
    source = np.random.default_rng(0)
    episodes = [e | {"observation.force": source.normal(0, 0.15, (60, 3))} for e in reaches()]
    keys = f"--dataset.state_keys=[{STATE},observation.force]"
    cli(
        f"--dataset.root={write_episodes(tmp_path / 'data', episodes)}",
        keys,
        "--output_dir=run",
        *arm.QUICK,
        "--steps=40",
    )
    policy, chunks = Policy.from_pretrained("run", "cpu", temperature=0), []
    for drift in (0, 3):
        policy.reset()
        chunks.append(policy.predict_action_chunk({STATE: arm.HOME, "observation.force": np.full(3, drift)}))
        assert not policy.status.is_lost
    np.testing.assert_allclose(*chunks, atol=0.5)


@pytest.mark.parametrize("shape", [(16, 16), (10, 10, 3)])
def test_a_tactile_grid_that_is_named_is_read_as_numbers(tmp_path, shape):
    grid = np.random.default_rng(0).uniform(0, 20, (21, *shape)).astype(np.float32)
    root = write_dataset(tmp_path, cameras={}, numbers={"touch": grid})
    np.testing.assert_array_equal(load(root, state_keys=["touch"]).state, grid.reshape(21, -1))


def roles_of(root, **flags):
    dataset = load(root, **flags)
    return [Role(dataset.roles[rows[0]]) for rows in dataset.episodes.values()]


def test_what_a_policy_drove_is_not_imitated_though_nobody_took_over(tmp_path):
    first, second = (write_dataset(tmp_path / name, [6], cameras={}) for name in ("demos", "corrections"))
    edit_table(next(second.rglob("data/*/*.parquet")), lambda columns: columns.update(intervention=[False] * 6))
    downloaded = shutil.copytree(first, tmp_path / "datasets--lab--rollout_lift/snapshots/0123abc")
    assert roles_of([first, second, downloaded]) == [Role.DEMONSTRATION, Role.POLICY, Role.POLICY]


@pytest.mark.parametrize(("typed", "expected"), [(1, [1]), ("1, 2", [1, 2]), ("[1, 2]", [1, 2]), (["0-1"], [0, 1])])
def test_discarded_episodes_are_understood_however_they_are_typed(tmp_path, typed, expected):
    root = write_dataset(tmp_path, cameras={})
    edit_json(root / "meta/info.json", lambda info: info.update(discarded_episode_indices=typed))
    assert [n for n, role in enumerate(roles_of(root)) if role == Role.DISCARDED] == expected


def test_marks_in_words_are_understood(tmp_path):
    listed, column = (write_dataset(tmp_path / name, version="v2.1", cameras={}) for name in "ab")
    lines = [{"episode_index": n, "success": word} for n, word in enumerate(["Yes", "false", True])]
    (listed / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for table, word in zip(sorted(column.rglob("*.parquet")), ["True", "no", "success"], strict=True):
        edit_table(table, lambda columns, word=word: columns.update(success=[word] * len(columns["action"])))
    assert roles_of(listed) == roles_of(column) == [Role.DEMONSTRATION, Role.FAILURE, Role.DEMONSTRATION]


@pytest.mark.parametrize(
    ("change", "named"),
    [({"fps": 33_333_333}, "fps"), ({"fps": "fast"}, "fps"), ({"discarded_episode_indices": "the last"}, "discarded")],
)
def test_what_cannot_be_understood_is_refused(tmp_path, change, named):
    edit_json(write_dataset(tmp_path, cameras={}) / "meta/info.json", lambda info: info.update(change))
    with pytest.raises(UsageError, match=named):
        load(tmp_path)


@pytest.mark.parametrize("typed", ["12 Hz", "12,0", "24/2"])
def test_a_rate_is_understood_however_it_is_typed(tmp_path, typed):
    edit_json(write_dataset(tmp_path, cameras={}) / "meta/info.json", lambda info: info.update(fps=typed))
    assert load(tmp_path).fps == 12


def suspects_in(root):
    found = vqtrain.check_dataset(vqtrain.TrainConfig.load(dataset={"root": root}))["suspects"]
    return sorted(own["episode"] for own in found if "In a group" in " ".join(own["reasons"]))


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "expected"), [([], []), ([STATE], range(12, 20)), ([STATE, "action"], range(12, 20))])
def test_a_second_day_with_a_new_calibration_is_found(tmp_path, keys, expected):
    episodes = reaches(20)
    for episode in episodes[12:]:
        episode.update({key: episode[key] + [0, 12, 0] for key in keys})
    assert suspects_in(write_episodes(tmp_path / "data", episodes)) == list(expected)


@pytest.mark.slow
def test_a_second_day_with_a_moved_camera_is_found(tmp_path):
    def draw(key, row):
        image = np.full((48, 64, 3), 150, np.uint8)
        image[30:, 20:40], image[5:25, 10:12], image[2:4, row % 10 : row % 10 + 4] = 60, 220, 0
        return np.roll(image, 14 * (row >= 70), axis=1)

    root = write_dataset(tmp_path / "data", [10] * 12, cameras={CAMERA: (48, 64)}, cell=encoded, draw=draw)
    assert suspects_in(root) == [7, 8, 9, 10, 11]


@pytest.mark.slow
def test_objects_that_lie_alike_in_the_first_episodes_are_not_taken_for_the_scene(tmp_path):
    def draw(key, row):
        image = np.full((48, 64, 3), 150, np.uint8)
        image[10:] = 100
        if row < 30:
            image[20:45, 8:14], image[20:45, 28:34], image[20:45, 48:54] = 240, 240, 240
        return image

    root = write_dataset(tmp_path / "data", [10] * 30, cameras={CAMERA: (48, 64)}, cell=encoded, draw=draw)
    assert suspects_in(root) == []


@pytest.mark.slow
def test_a_lance_dataset_reads_as_the_one_that_it_was_made_from(toy):
    shutil.copytree(toy / "meta", "lance/meta")
    edit_json(Path("lance/meta/info.json"), lambda info: info.update(storage_format="lance"))
    database, table = lancedb.connect("lance"), pq.read_table(next(toy.glob("data/*/*.parquet")))
    database.create_table("frames", table.rename_columns([name.replace(".", "_") for name in table.column_names]))
    places = [("video_key", pa.string()), ("chunk_index", pa.int64()), ("file_index", pa.int64())]
    videos = database.create_table("videos", schema=pa.schema([*places, lancedb.blob("video_bytes")]))
    content = next(toy.rglob("*.mp4")).read_bytes()
    videos.add([{"video_key": CAMERA, "chunk_index": 0, "file_index": 0, "video_bytes": content}])
    found, expected = load(Path("lance")), load(toy)
    assert found.fingerprint == expected.fingerprint
    np.testing.assert_array_equal(frames_of(found), frames_of(expected))
