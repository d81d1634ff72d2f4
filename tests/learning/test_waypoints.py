"""Grasps and releases are found in the data, learned as waypoints, and steered to."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.learning.grasps import find_grippers, grasps_and_releases, successful_grasps
from vqtrain.learning.loss_terms import WaypointLoss
from vqtrain.learning.waypoints import waypoint_targets
from vqtrain.policy.weights import load_model

from support import (
    arm,
    assert_same_weights,
    edit_json,
    finish,
    frames_of,
    gripper,
    load,
    metrics,
    name_tasks,
    tiny,
    torchrun,
    weights,
)
from support.exports import onnx_policy

CAMERAS = {"observation.images.front": (32, 48), "observation.images.wrist": (32, 48)}
MOUNTS = "--policy.fixed_cameras={observation.images.front: true, observation.images.wrist: false}"


def on_robot(change):
    return lambda episode: episode | {key: change(episode[key]) for key in ("action", arm.STATE)}


@pytest.mark.parametrize("holds_at", [0, 0.3])
@pytest.mark.parametrize("units", [[1, 1, 1, 1], [100, 100, 100, -255]], ids=["opens upwards", "opens downwards"])
def test_the_grasp_and_the_release_are_found_and_the_first_opening_is_not(tmp_path, holds_at, units):
    dataset = load(gripper.write_picks(tmp_path, change=on_robot(lambda values: values * units), holds_at=holds_at))
    assert find_grippers(dataset) == [3]
    rows = grasps_and_releases(dataset, [3]).reshape(6, 2) % gripper.LENGTH
    assert set(rows[:, 0]) <= set(gripper.CLOSING)
    assert set(rows[:, 1]) <= set(gripper.OPENING)


def test_the_first_opening_is_no_grasp_when_the_gripper_seldom_reaches_its_command(tmp_path):
    def with_a_long_carry(episode):
        rows = np.r_[:40, [40] * 150, 40 : gripper.LENGTH]
        return {key: values[rows] for key, values in episode.items()}

    dataset = load(gripper.write_picks(tmp_path, change=with_a_long_carry, holds_at=0.2))
    assert len(grasps_and_releases(dataset, [3])) == 2 * len(dataset.episodes)


def test_each_of_two_arms_has_its_gripper(tmp_path):
    two_arms = on_robot(lambda values: np.hstack([values, values * [-2, 3, 2, 5]]))
    assert find_grippers(load(gripper.write_picks(tmp_path, change=two_arms))) == [3, 7]


def test_a_gripper_is_known_by_its_name_in_any_column(tmp_path):
    root = gripper.write_picks(tmp_path, change=on_robot(lambda values: values[:, ::-1]))
    edit_json(root / "meta/info.json", lambda info: info["features"]["action"].update(names=["Gripper", *"zyx"]))
    assert find_grippers(load(root)) == [0]


@pytest.mark.parametrize("last_column", [lambda values: 2 * values[:, 1], lambda values: 0 * values[:, 1]])
def test_a_last_column_that_moves_with_the_arm_or_never_moves_is_no_gripper(cli, tmp_path, last_column):
    without = on_robot(lambda values: np.column_stack([values[:, :3], last_column(values)]))
    root = gripper.write_picks(tmp_path / "data", change=without)
    assert find_grippers(load(root)) == []
    refusal = cli(*tiny(root, "run"), "--policy.waypoint_loss_weight=50", status=2)
    assert "Pass --policy.waypoint_loss_weight=0" in refusal


@pytest.fixture
def targets(monkeypatch):
    """The waypoints of the latest run, for every timestep that it imitates."""
    found = {}

    def watched(setup):
        found.update(dataset=setup.dataset, waypoints=waypoint_targets(setup)[:, 0])
        return waypoint_targets(setup)

    monkeypatch.setattr(WaypointLoss, "targets", watched)
    return found


def test_the_target_is_the_commanded_pose_of_the_next_grasp_or_release(cli, tmp_path, targets):
    cli("check", f"--dataset.root={gripper.write_picks(tmp_path / 'data')}")
    for block, rows in zip(gripper.blocks(6, seed=0), targets["dataset"].episodes.values(), strict=True):
        poses = targets["waypoints"][rows, :3]
        np.testing.assert_allclose(poses[:28], np.tile([*block, 0], (28, 1)), atol=1e-6)
        np.testing.assert_allclose(poses[34:50], np.tile([0.5, 1, 0], (16, 1)), atol=1e-6)
        np.testing.assert_allclose(poses[-1], [0.5, 1, 1], atol=0.1)


@pytest.mark.slow
def test_a_correction_that_ends_before_a_grasp_has_no_waypoint_and_still_trains(cli, tmp_path, targets):
    def corrected(episode):
        return episode | {"intervention": np.isin(np.arange(gripper.LENGTH), range(8, 20))[:, None]}

    roots = gripper.write_picks(tmp_path / "demos"), gripper.write_picks(tmp_path / "fixes", 2, corrected)
    cli(*tiny(f"[{roots[0]},{roots[1]}]", "run"))
    is_known = np.isfinite(targets["waypoints"]).all(axis=1)
    assert is_known.tolist() == [True] * 6 * gripper.LENGTH + [False] * 2 * 12
    assert np.isfinite(metrics("run")[-1]["waypoint_loss"])


@pytest.mark.slow
def test_a_policy_closes_its_gripper_on_blocks_in_new_places(cli, tmp_path):
    printed = cli(f"--dataset.root={gripper.write_picks(tmp_path / 'data', 30)}", "--output_dir=run", *arm.QUICK)
    assert "waypoints" in printed
    policy, blocks = Policy.from_pretrained("run", "cpu"), gripper.blocks(20, seed=1)
    policy.reset(seed=0)
    states = [np.tile([0.0, 0, 1, 0], (20, 1))]
    for _ in range(gripper.LENGTH):
        action = policy.select_action({arm.STATE: states[-1], arm.GOAL: blocks})
        states.append(gripper.follow(states[-1], action, states[-1][:, 2] < 0.2))
    states = np.array(states)
    closes_at = ((states[1:, :, 3] < 0.6) & (states[:-1, :, 3] >= 0.6)).argmax(axis=0)
    misses = np.linalg.norm(states[closes_at, np.arange(20), :2] - blocks, axis=1)
    assert np.median(misses) < 0.06  # The blocks lie a median of 0.3 from their middle.


@pytest.fixture(scope="module")
def picks(tmp_path_factory):
    return name_tasks(gripper.write_picks(tmp_path_factory.mktemp("picks"), cameras=CAMERAS), ["a", "b"] * 3)


@pytest.mark.slow
def test_waypoints_from_two_cameras_resume_exactly_export_and_fine_tune(cli, picks):
    cli(*tiny(picks, "run"), MOUNTS, "--save_freq=5")
    before, after = weights("run", 5), weights("run")
    estimators = [name for name in after if name.startswith("model:waypoints.")]
    assert {name.split(".")[1] for name in estimators} == {"of_pose", "of_distance", "embedding"}
    assert [name for name in estimators if before[name].equal(after[name])] == []
    cli("--resume=true", "--checkpoint_path=run/checkpoints/000005", "--output_dir=branch")
    assert_same_weights("run", "branch")

    cli("export", "--policy.path=run", "--format=onnx", "--output_dir=out")
    dataset = load(picks)
    seen = {arm.STATE: dataset.state[0, :4], arm.GOAL: dataset.state[0, 4:], "task": "b"}
    seen |= {key: frames[0] for key, frames in zip(CAMERAS, frames_of(dataset), strict=True)}
    policies = Policy.from_pretrained("run", "cpu", force=True), onnx_policy("out", force=True)
    for policy in policies:
        policy.reset(seed=0)
    np.testing.assert_allclose(*(policy.predict_action_chunk(seen) for policy in policies), atol=1e-3)

    more = name_tasks(gripper.write_picks(Path("more"), 2, cameras=CAMERAS), ["c", "c"])
    cli("--policy.path=run", f"--dataset.root={more}", "--output_dir=tuned", "--steps=2", "--batch_size=4")
    assert load_model("tuned").features.waypoint_joints == {0: 0, 1: 1, 2: 2}
    refusal = cli("--policy.path=run", f"--dataset.root={more}", "--policy.fixed_cameras=true", status=2)
    assert "observation.images.wrist as a moving camera" in refusal


@pytest.mark.slow
def test_ranks_do_not_change_what_waypoints_learn(picks):
    def flags(run, batch_size):
        rates = ["--policy.optimizer_lr=1e-7", "--policy.optimizer_vqvae_lr=1e-7", "--policy.dropout=0"]
        return ["-m", "vqtrain", *tiny(picks, run, 5, "cpu"), MOUNTS, *rates, f"--batch_size={batch_size}"]

    finish([sys.executable, *flags("alone", 8)])
    finish([*torchrun(2), *flags("ranks", 4)])
    for name in ("waypoint_loss", "offset_loss", "grad_norm"):
        assert metrics("ranks")[-1][name] == pytest.approx(metrics("alone")[-1][name], rel=1e-3)


def test_a_gripper_that_chatters_in_a_few_episodes_gives_no_waypoints(tmp_path):
    numbers = itertools.count()

    def change(episode):
        actions = episode["action"].copy()
        actions[:, 3] = np.arange(gripper.LENGTH) > 33  # It closes in passing.
        if next(numbers) == 0:
            actions[gripper.CLOSING, 3] = actions[gripper.OPENING, 3] = [0, 1, 0, 1, 0]
        return episode | {"action": actions}

    assert find_grippers(load(gripper.write_picks(tmp_path, change=change))) == []


def test_a_grasp_is_successful_if_the_object_keeps_the_gripper_from_closing(tmp_path):
    dataset = load(gripper.write_picks(tmp_path / "held"))
    grasps = list(successful_grasps(dataset, [3]))
    assert [grasp.timestep % gripper.LENGTH in gripper.CLOSING for grasp in grasps] == [True] * 6
    assert [grasp.empty_reading for grasp in grasps] == pytest.approx([0] * 6, abs=0.01)
    gentle = load(gripper.write_picks(tmp_path / "gentle", holds_at=gripper.BLOCK_WIDTH))
    assert list(successful_grasps(gentle, [3])) == []


@pytest.mark.slow
def test_a_policy_whose_gripper_closes_on_nothing_tries_again(cli, tmp_path):
    cli(
        f"--dataset.root={gripper.write_picks(tmp_path / 'data', 30, lifts_first=True)}", "--output_dir=run", *arm.QUICK
    )
    policy, blocks = Policy.from_pretrained("run", "cpu"), gripper.blocks(20, seed=1)
    policy.reset(seed=0)
    states = [np.tile([0.0, 0, 1, 0], (20, 1))]
    for _ in range(gripper.LENGTH):
        action = policy.select_action({arm.STATE: states[-1], arm.GOAL: blocks})
        states.append(gripper.follow(states[-1], action, is_over_the_block=False))
    carried_on = np.array(states)[:, :, 1].max(axis=0) > 0.8
    assert carried_on.mean() <= 0.65  # Every grasp misses here, and without `MissedGrasp` all of them carry on.
