"""The safety limits between the network and the motors."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import Policy
from vqtrain.control.description import describe
from vqtrain.errors import UsageError
from vqtrain.policy.weights import load_model
from vqtrain.runtime.inputs import Inputs
from vqtrain.runtime.runner import Options, Prediction, Runner

from support import arm, load, split_of

SEEN = {arm.STATE: arm.HOME, arm.GOAL: arm.goals(1, seed=1)[0]}


@pytest.fixture(scope="module")
def spec(reaching):
    return describe(load_model(reaching[1]))


@pytest.fixture(scope="module")
def shown(reaching):
    """The demonstrations' lowest and highest actions, and their largest steps."""
    training = split_of(dataset := load(reaching[0])).training_timesteps
    steps = np.abs(np.diff(dataset.actions.reshape(30, -1, 3), axis=1)).max(axis=(0, 1))
    return dataset.actions[training].min(axis=0), dataset.actions[training].max(axis=0), steps


class Scripted:
    """Stands in for a network, with chunks (8, 3) made from the state that each plan starts from."""

    def __init__(self, plan):
        self.plan = plan

    def encode(self, frames):
        return frames

    def predict(self, states, steps, tasks, history, noise):
        return Prediction(np.float32(self.plan(states[0, -1]) + np.zeros((1, 8, 3))), np.zeros(1), np.zeros(1))


def inputs_at(state=arm.HOME, clock=0):
    return Inputs(np.float32([[*state, clock, 0, 0]]), [], False, [""])


def runner_of(spec, plan, **options):
    return Runner(spec, Scripted(plan), lambda warning: None, Options(force=True, **options))


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([0.1, 30, 1e6]), st.integers(0, 4))
def test_whatever_the_network_says_actions_keep_to_the_range_and_the_speed(spec, shown, seed, wildness, delay):
    (low, high, steps), source = shown, np.random.default_rng(seed)
    start = source.uniform(low, high)
    runner = runner_of(spec, lambda state: source.normal(start, wildness, (8, 3)), delay=delay)
    actions = np.array([runner.act(inputs_at(start))[0] for _ in range(30)])
    assert (np.abs(actions - (low + high) / 2) <= 0.55 * (high - low) + 1e-4).all()
    assert (np.abs(np.diff([start, *actions], axis=0)) <= 1.25 * steps + 1e-4).all()


@pytest.mark.slow
def test_an_arm_that_starts_out_of_range_is_brought_in_slowly(reaching, shown):
    start = arm.HOME - [40, 0, 0]
    _, actions = arm.drive(Policy.from_pretrained(reaching[1], "cpu"), arm.goals(1, seed=1), start=start)
    assert np.abs(np.diff([start[0], *actions[:, 0, 0]])).max() <= 1.25 * shown[2][0]
    assert actions[-1, 0, 0] > shown[0][0]


@pytest.mark.slow
def test_each_guard_can_be_switched_off(reaching, shown):
    def first_actions(**options):
        policy = Policy.from_pretrained(reaching[1], "cpu", temperature=0, **options)
        policy._model.offset_head.shared.bias.data += 100
        return policy.predict_action_chunk(SEEN)[0]

    low, high, steps = shown
    assert (first_actions() <= arm.HOME + 1.25 * steps).all()
    np.testing.assert_allclose(first_actions(limit_speed=False), high + 0.05 * (high - low), rtol=1e-5)
    assert (first_actions(limit_speed=False, limit_range=False) > high + (high - low)).all()


@pytest.mark.slow
def test_a_change_of_route_is_blended_into_and_never_averaged(spec):
    def route(state):
        return arm.HOME + np.array([2.0 * (state[3] >= 4), 0, 0])

    def pan(runner):
        return [runner.act(inputs_at(clock=clock))[0, 0] for clock in range(12)]

    glided = pan(runner_of(spec, route))
    assert np.diff(glided).max() < 1
    assert glided[6:] == [2] * 6
    assert np.diff(pan(runner_of(spec | {"limits": spec["limits"] | {"n_blended": 0}}, route))).max() == 2


def ramp(state):
    """Each action names the control step that it is meant for."""
    return arm.HOME + (state[3] + np.arange(8))[:, None] * [0.5, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("delay", range(5))
def test_a_late_plan_is_joined_at_the_right_step_and_no_step_waits(spec, delay):
    runner = runner_of(spec, ramp, delay=delay)
    runner.guards.n_blended = 0
    assert [runner.act(inputs_at(clock=clock))[0, 0] for clock in range(30)] == [clock / 2 for clock in range(30)]
    assert runner.n_waits == 0


@pytest.mark.slow
def test_a_plan_that_outlasts_the_chunk_is_counted_as_a_wait(spec):
    runner = runner_of(spec, ramp, delay=6)
    for clock in range(9):
        runner.act(inputs_at(clock=clock))
    assert runner.n_waits == 1


@pytest.mark.slow
def test_control_steps_go_on_while_a_plan_is_made_in_the_background(spec):
    may_finish, threads = threading.Event(), []

    def slow(state):
        threads.append(threading.current_thread())
        assert not state[3] or may_finish.wait(60)
        return ramp(state) + np.array([0, bool(state[3]), 0])

    runner = runner_of(spec, slow, background=True)
    runner.guards.n_blended = 0
    actions = [runner.act(inputs_at(clock=clock))[0] for clock in range(7)]
    may_finish.set()
    runner._pending.result()
    actions.append(runner.act(inputs_at(clock=7))[0])
    assert [(action[0], action[1]) for action in actions] == [(n / 2, 40 + (n == 7)) for n in range(8)]
    assert threading.current_thread() not in threads


@pytest.mark.slow
def test_a_policy_that_plans_in_the_background_gets_there(reaching):
    assert arm.arrivals(Policy.from_pretrained(reaching[1], "cpu", background=True)) >= 0.9


@pytest.mark.slow
def test_chunks_are_what_select_action_would_give(reaching):
    policy = Policy.from_pretrained(reaching[1], "cpu")
    assert (policy.fps, policy.action_names) == (10, arm.JOINTS)
    states, actions = arm.drive(policy, SEEN[arm.GOAL], n_steps=12)
    policy.reset(seed=0)
    chunks = [policy.predict_action_chunk(SEEN | {arm.STATE: state}) for state in states[:12:4]]
    assert chunks[0].shape == (8, 3)
    np.testing.assert_array_equal(np.concatenate([chunk[:4] for chunk in chunks]), actions)
    later = policy.predict_action_chunk(SEEN | {arm.STATE: states[10]}, n_executed=2, n_committed=3)
    np.testing.assert_array_equal(later[:3], chunks[-1][2:5])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_folder_damaged_on_its_way_to_the_robot_is_refused(reaching, name):
    shutil.copytree(reaching[1] / "checkpoints/last/pretrained_model", "copy")
    content = Path("copy", name).read_bytes()
    flipped = content.replace(b'"fps": 10', b'"fps": 30') if name == "config.json" else content[:-2] + b"\0\0"
    Path("copy", name).write_bytes(flipped)
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        Policy.from_pretrained("copy")
    Path("copy/checksums.json").unlink()
    assert Policy.from_pretrained("copy").action_names == arm.JOINTS


@pytest.mark.slow
def test_a_reading_that_can_be_no_pose_is_not_sent_back_as_a_target(spec, shown):
    runner = runner_of(spec, lambda state: arm.HOME)
    assert runner.act(inputs_at([2048, 40, -20]))[0, 0] < 1.05 * shown[1][0]


@pytest.mark.slow
def test_asking_again_after_an_error_skips_nothing(spec):
    runner = runner_of(spec, lambda state: [np.nan if state[3] else 60, 40, -20])
    first = runner.chunk([inputs_at()], 0)[0, :, 0]
    with pytest.raises(FloatingPointError):
        runner.chunk([inputs_at(clock=1)], 2)
    assert runner.chunk([inputs_at()], 2)[0, 0, 0] == pytest.approx(first[2])


def limits_of(root, spoil):
    return load(arm.write_reaches(root, spoil=spoil)).space.joints


def test_a_glitch_within_the_range_does_not_lift_the_speed_limit(tmp_path):
    clean = limits_of(tmp_path / "clean", lambda columns: None)
    spoiled = limits_of(tmp_path / "spoiled", lambda columns: columns["action"].put(3 * 35, 0))
    assert spoiled[0].largest_step == pytest.approx(clean[0].largest_step, rel=0.01)


@pytest.mark.parametrize("tremor", [0, 0.05])
def test_a_joint_that_was_idle_has_a_speed_limit_too(tmp_path, tremor):
    def idle(columns):
        columns["action"][:, 2] = np.random.default_rng(0).normal(0, tremor, len(columns["action"]))
        columns[arm.STATE][:, 2] = 1

    limits = limits_of(tmp_path, idle)
    assert [joint.state for joint in limits] == [0, 1, 2]
    assert 0 < limits[2].largest_step < 3
