"""With default options, the robot stops when it should, and never jumps."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import Policy
from vqtrain.control import wire
from vqtrain.control.description import describe
from vqtrain.control.session import Session
from vqtrain.policy.weights import load_model
from vqtrain.runtime import pacing
from vqtrain.runtime.action_space import ActionSpace, Joint, Position, Switch, Velocity
from vqtrain.runtime.guards import Guards
from vqtrain.runtime.inputs import Inputs
from vqtrain.runtime.runner import Options, Prediction, Runner

from support import arm, write_episodes

pytestmark = pytest.mark.slow

GOAL = np.array([40.0, 12, 10])


@pytest.fixture
def policy(reaching):
    return Policy.from_pretrained(reaching[1], "cpu", limit_rate=False)


def act(policy, state):
    return policy.select_action({arm.STATE: state, arm.GOAL: GOAL})


def go_on(policy, state, n_steps):
    actions = []
    for _ in range(n_steps):
        actions.append(act(policy, state))
        state = state + arm.LAG * (actions[-1] - state)
    return state, np.array(actions)


def test_a_finished_arm_holds_and_starts_again_when_it_is_put_back(policy, reaching):
    state, actions = go_on(policy, arm.HOME, 80)
    assert policy.status.is_finished
    assert np.abs(state - GOAL).max() < 3
    assert not np.ptp(actions[60:], axis=0).any()
    state, actions = go_on(policy, arm.HOME, 60)
    assert np.abs(actions[0] - arm.HOME).max() < 1
    assert np.abs(state - GOAL).max() < 3
    running_on = Policy.from_pretrained(reaching[1], "cpu", hold_still=False, limit_rate=False)
    assert np.ptp(go_on(running_on, arm.HOME, 80)[1][60:], axis=0).any()


def test_a_stalled_network_does_not_release_a_hold(reaching, monkeypatch):
    model, state = load_model(reaching[1]), arm.HOME
    session = Session(model, describe(model))

    def ask():
        return wire.unpack(session.answer(wire.pack({arm.STATE: state, arm.GOAL: GOAL})))

    for _ in range(20):
        for action in ask()["actions"]:
            state = state + arm.LAG * (action - state)
    monkeypatch.setattr("vqtrain.runtime.runner.time", SimpleNamespace(monotonic=lambda: np.inf))
    reply = ask()
    assert reply["status"]["is_finished"]
    assert (reply["actions"] == action).all()


def test_an_arm_that_was_moved_is_refused_once_and_then_starts_from_there(policy):
    state, _ = go_on(policy, arm.HOME, 10)
    moved = state + np.array([35, 0, 0])
    with pytest.raises(ValueError, match=r"pan reads .* far from where it was sent"):
        act(policy, moved)
    assert (np.abs(act(policy, moved) - moved) <= policy._runner.follower.slack).all()


def test_one_bad_reading_changes_nothing(policy):
    policy.reset(seed=0)
    expected = go_on(policy, arm.HOME, 20)[1]
    policy.reset(seed=0)
    state, _ = go_on(policy, arm.HOME, 10)
    with pytest.raises(ValueError, match="lift reads 0"):
        act(policy, state * [1, 0, 1])
    np.testing.assert_array_equal(go_on(policy, state, 10)[1], expected[10:])


def test_a_held_arm_that_is_led_away_is_not_pulled_back(policy):
    state, _ = go_on(policy, arm.HOME, 80)
    for _ in range(40):
        state = state + np.array([0, 0, 0.8])
        action = act(policy, state)
    assert state[2] - action[2] < policy._runner.follower.slack[2] + 4


@given(st.lists(st.integers(0, 8), min_size=2, max_size=8))
def test_however_early_or_late_a_chunk_is_asked_for_it_starts_near_the_arm(reaching, counts):
    policy, state = Policy.from_pretrained(reaching[1], "cpu"), arm.HOME
    guards = policy._runner.guards
    policy.reset(seed=0)
    for count in counts:
        chunk = policy.predict_action_chunk({arm.STATE: state, arm.GOAL: GOAL})
        assert (np.abs(chunk[0] - state) <= guards.largest_step + guards.largest_lag + 1e-3).all()
        for action in chunk[:count]:
            state = state + arm.LAG * (action - state)


class Racing:
    """Stands in for a network that wants to be at the far end at once, and says that it has `progress`."""

    def __init__(self, target, progress=0.5):
        self.target, self.progress = np.float32(target), progress

    def encode(self, frames):
        return frames

    def predict(self, states, steps, tasks, history, noise):
        return Prediction(np.tile(self.target, (1, 8, 1)), np.array([self.progress]), np.array([0.1]))


def test_a_new_task_resets_the_status(reaching):
    spec = describe(load_model(reaching[1])) | {"tasks": ["pick", "place"]}
    runner, state = Runner(spec, network := Racing(GOAL), print), arm.HOME
    for task, progress, is_finished in (("pick", 0.5, False), ("pick", 1, True), ("place", 0.5, False)):
        network.progress = progress
        for _ in range(8):
            state = runner.act(Inputs(np.float32([[*state, *GOAL]]), [], False, [task]))[0]
        assert runner.statuses[0].is_finished == is_finished


def test_a_task_that_ends_with_a_release_is_not_finished_before_it(reaching):
    spec = describe(load_model(reaching[1]))
    spec["demonstrated"]["final_grips"] = [[2, 5, 15]]
    runner, state = Runner(spec, network := Racing(GOAL), print), arm.HOME
    for grip, progress, is_finished in ((-15, 0.5, False), (-15, 1, False), (10, 1, True)):
        network.target[2], network.progress = grip, progress
        for _ in range(30):
            state = runner.act(Inputs(np.float32([[*state, *GOAL]]), [], False, [""]))[0]
        assert runner.statuses[0].is_finished == is_finished


def test_where_every_demonstration_is_slow_so_is_the_policy(cli, tmp_path):
    def episode(side):
        heights = np.r_[np.linspace(200, 20, 19), np.linspace(19, 0, 20), np.linspace(10, 200, 20)]
        actions = np.c_[side + 0 * heights, heights]
        return {"action": actions, arm.STATE: np.r_[actions[:1], actions[:-1]]}

    root = write_episodes(tmp_path / "data", list(map(episode, np.linspace(0, 5, 8))), ["x.pos", "z.pos"])
    cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK, "--steps=4")
    runner = Runner(describe(load_model("run")), network := Racing([2, 0]), print, Options(hold_still=False))
    heights = [200.0]
    for n in range(50):
        network.target[1] = 0 if n < 40 else 200
        heights.append(runner.act(Inputs(np.float32([[2, heights[-1]]]), [], False, [""]))[0, 1])
    steps, heights = np.diff(heights), np.array(heights[:-1])
    inserting = steps[(heights > 5) & (heights < 14) & (steps < 0)]
    assert len(inserting) and inserting.min() > -2
    assert (steps.min(), steps.max()) == pytest.approx((-12.5, 12.5))


@pytest.mark.parametrize(
    ("joint", "name", "held"),
    [
        (Velocity(), "a", 0),
        (Switch(levels=[0, 1]), "x.vel", 0),
        (Switch(levels=[-1, 0, 1]), "a", 0),
        (Joint(), "a", 0),
        (Switch(levels=[0, 1]), "a", 1),
        (Joint(), "gripper", 1),
        (Position(), "a", 1),
    ],
)
def test_holding_stops_a_motion_and_keeps_a_pose_or_a_grip(reaching, joint, name, held):
    spec = describe(load_model(reaching[1]))
    limits = spec["limits"] | {"lowest": [min(joint.levels, default=-1)], "highest": [1]}
    guards = Guards(ActionSpace([joint]), spec | {"limits": limits, "output": {"names": [name]}, "demonstrated": None})
    assert guards.holding(np.ones((1, 1), np.float32)) == held


@pytest.mark.parametrize(
    ("rate", "seed", "is_computing", "expected", "n_warnings"),
    [
        (10, None, False, 10, 0),
        (4, None, False, 4, 1),
        (100, None, False, 10, 1),
        (100, 0, False, 10, 1),
        (100, None, True, 10, 1),
        (100, 0, True, 100, 0),
    ],
)
def test_only_a_simulator_runs_faster_than_the_recordings(
    reaching, monkeypatch, capsys, rate, seed, is_computing, expected, n_warnings
):
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    monkeypatch.setattr(pacing, "perf_counter", lambda: clock.wall)
    monkeypatch.setattr(pacing, "thread_time", lambda: clock.cpu)
    monkeypatch.setattr(pacing, "sleep", lambda seconds: setattr(clock, "wall", clock.wall + seconds))
    policy = Policy.from_pretrained(reaching[1], "cpu")
    policy.reset(seed)
    for _ in range(100):
        act(policy, arm.HOME)
        clock.wall += 1 / rate
        clock.cpu += is_computing / rate
    assert 100 / clock.wall == pytest.approx(expected, rel=0.08)
    assert capsys.readouterr().err.count(f"runs at {rate} control steps per second") == n_warnings
