"""Faults and habits in the recorded numbers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import TrainConfig, check_dataset
from vqtrain.learning.pauses import leading_pauses

from support import arm, followed, load, tiny, write_dataset

TIME = np.linspace(0, 1, 300)


def warnings_about(root, action):
    write_dataset(root, [100] * 3, cameras={}, numbers={"action": np.stack([action, np.sin(9 * TIME)], axis=1)})
    return " ".join(check_dataset(TrainConfig(dataset={"root": root}))["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "action",
    [
        pytest.param(360.0 * (TIME > 0.5), id="a switch"),
        pytest.param(1.0 * (np.arange(300) == 40), id="a rare press"),
        pytest.param(0.01 * np.sin(50 * TIME) + 30 * np.exp(-(((TIME - 0.5) * 80) ** 2)), id="a rare real movement"),
        pytest.param(360 * (np.arange(300) % 100) / 100, id="a return between episodes"),
    ],
)
def test_ordinary_columns_get_no_warning(tmp_path, action):
    assert warnings_about(tmp_path / "sound", action) == ""
    dataset = load(tmp_path / "sound")
    np.testing.assert_array_equal(dataset.actions[:, 0], action.astype("f4"))
    assert "has outliers" in warnings_about(tmp_path / "spoiled", np.where(np.arange(300) == 250, 1e7, action))


def test_training_warns_of_actions_that_never_change(cli, tmp_path):
    root = write_dataset(tmp_path / "data", cameras={}, numbers={"action": np.zeros((21, 2))})
    assert "No action ever changes" in cli(*tiny(root, "run"))


def test_an_outlier_is_replaced_by_its_neighbour_unless_it_is_said_to_be_real(tmp_path):
    action = np.stack([np.sin(9 * TIME), TIME], axis=1).astype("f4")
    spoiled = action.copy()
    spoiled[100, 0] = -900
    root = write_dataset(tmp_path, [100] * 3, cameras={}, numbers={"action": spoiled})
    action[100, 0] = action[101, 0]  # Timestep 99 is in another episode.
    np.testing.assert_array_equal(load(root).actions, action)
    np.testing.assert_array_equal(load(root, mend_wild_values=False).actions, spoiled)


def test_a_sudden_movement_of_an_idle_joint_is_kept_if_a_gradual_one_goes_as_far(tmp_path):
    action = 0.001 * np.sin(np.arange(2000, dtype="f4"))[:, None]
    action[100:107, 0] = [0.005, 0.05, 0.15, 0.25, 0.15, 0.05, 0.005]
    action[1500:1504, 0] = [0.05, 0.11, 0.28, 0.09]
    spoiled = action.copy()
    spoiled[750] = 250
    action[750] = action[749]
    root = write_dataset(tmp_path, [100] * 20, cameras={}, numbers={"action": spoiled})
    np.testing.assert_array_equal(load(root).actions, action)


@pytest.mark.slow
@given(st.integers(0, 60), st.sampled_from([1e-3, 1, 1e3]))
def test_a_pause_is_found_whatever_its_length_and_units(tmp_path_factory, pause, scale):
    dataset = load(arm.write_reaches(tmp_path_factory.mktemp("pause"), 4, (pause, pause + 1), scale=scale))
    assert [(drive.state, drive.gain) for drive in dataset.space.joints] == [
        (n, pytest.approx(arm.LAG, abs=0.01)) for n in range(3)
    ]
    assert all(pause <= found <= pause + 3 for found in leading_pauses(dataset, list(dataset.episodes.values())))


def test_a_velocity_is_found_with_its_gain_and_a_steady_one_is_no_pause(tmp_path):
    action = np.repeat([[1.0], [-2.0], [0.0], [3.0], [2.0], [-1.0]], 10, axis=0) + 1e-4 * np.arange(60)[:, None]
    state = np.hstack([np.cos(np.arange(60))[:, None], 0.1 * (action.cumsum(axis=0) - action)])
    dataset = load(write_dataset(tmp_path, [30, 30], cameras={}, numbers={"action": action, arm.STATE: state}))
    assert [(j.kind, j.state, j.gain) for j in dataset.space.joints] == [("velocity", 1, pytest.approx(0.1))]
    assert leading_pauses(dataset, list(dataset.episodes.values())) == [0, 0]


@pytest.mark.parametrize("creeping", [0, 1], ids=["the arm sags", "a thing settles"])
def test_a_pause_of_velocities_lasts_while_the_state_creeps(tmp_path, creeping):
    action = np.repeat([[0.0], [0], [1], [-2], [3], [-1]], 10, axis=0)
    state = np.hstack([0.1 * (action.cumsum(axis=0) - action), np.zeros((60, 1))])
    state[:, creeping] += 0.02 * np.arange(60).clip(max=15)
    dataset = load(write_dataset(tmp_path, [60], cameras={}, numbers={"action": action, arm.STATE: state}))
    assert leading_pauses(dataset, list(dataset.episodes.values())) == [19]


def test_of_two_joints_that_move_alike_an_action_is_paired_with_its_own(tmp_path):
    action = np.sin(9 * TIME)[:, None] + [0, 0.02]
    numbers = {"action": action, arm.STATE: action - [0.03, 0.01]}
    dataset = load(write_dataset(tmp_path, [300], cameras={}, numbers=numbers))
    assert followed(dataset) == [0, 1]


def test_without_a_state_a_steady_velocity_is_no_pause_but_none_at_all_is(tmp_path):
    action = np.repeat([[1.0, 0], [0, 1], [0, 0], [0, 1]], 10, axis=0)
    dataset = load(write_dataset(tmp_path, [20, 20], numbers={"action": action}), state_keys=[])
    assert leading_pauses(dataset, list(dataset.episodes.values())) == [0, 9]


@pytest.mark.parametrize(
    ("rows", "value", "is_replaced"), [([5], 9, True), ([5, 6], 3e4, True), ([5, 105, 205], 9, False)]
)
def test_glitches_are_replaced_but_a_pulse_in_every_episode_is_intended(tmp_path, capsys, rows, value, is_replaced):
    action = np.sin(9 * TIME)[:, None]
    action[rows] = value
    dataset = load(write_dataset(tmp_path, [100] * 3, cameras={}, numbers={"action": action}))
    assert (dataset.actions.max() <= 1) == is_replaced
    assert "at timestep 5 of episode 0" in capsys.readouterr().err
