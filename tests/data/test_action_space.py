"""Each column's kind is found, undone after learning, and enforced by the guards."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import Policy
from vqtrain.config.policy import PolicyConfig
from vqtrain.control.description import describe
from vqtrain.policy.weights import load_model
from vqtrain.runtime.inputs import Inputs
from vqtrain.runtime.runner import Options, Prediction, Runner

from support import arm, load, write_episodes
from support.exports import onnx_policy

STATE, TIME = arm.STATE, np.linspace(0, 1, 60)[:, None]
AXIS = np.array([0.8, 0.6, 0])


def wrap(angles, turn=2 * np.pi, start=-0.5):
    return (angles / (2 * np.pi) - start) % 1 * turn + start * turn


def quaternion(roll):
    return np.hstack([np.sin(wrap(roll) / 2) * AXIS, np.cos(wrap(roll) / 2)])


SPELLINGS = {
    "radians": (wrap, "angle"),
    "degrees": (lambda roll: wrap(roll, 360), "angle"),
    "ticks from 0": (lambda roll: wrap(roll + np.pi, 4096, 0), "angle"),
    "quaternion": (quaternion, "quaternion"),
    "rotation vector": (lambda roll: wrap(roll) * AXIS, "rotvec"),
}


def lagging(targets):
    states = [targets[0]]
    for target in targets[:-1]:
        states.append(states[-1] + arm.LAG * (target - states[-1]))
    return np.array(states)


def paths(n=8, width=3):
    ends = np.random.default_rng(0).uniform(-1, 1, (n, 3, width))
    return [a + (b - a) * np.sin(np.pi * TIME) + (c - a) * TIME for a, b, c in ends]


def rolling(root, spell, reach=0.1):
    """A hand near half a turn, beside two places."""

    def columns(path):
        return np.hstack([path[:, :2], spell(np.pi + reach * path[:, 2:])])

    return write_episodes(root, [{"action": columns(path), STATE: columns(lagging(path))} for path in paths()])


@pytest.mark.parametrize("representation", SPELLINGS)
def test_a_rotation_is_smooth_once_encoded_and_decoding_undoes_that(tmp_path, representation):
    spell, kind = SPELLINGS[representation]
    dataset = load(rolling(tmp_path, spell))
    recorded, space = np.concatenate([spell(np.pi + 0.1 * path[:, 2:]) for path in paths()]), dataset.space
    assert [(own.kind, own.columns[0]) for own in space.rotations + space.state_rotations] == [(kind, 2)] * 2
    assert np.ptp(dataset.actions[:, 2:], axis=0).max() < 0.15 * np.ptp(recorded, axis=0).max()
    np.testing.assert_allclose(space.decode(dataset.actions)[:, 2:], recorded, atol=2e-3)
    assert space.joints[2].state == 2


def test_a_joint_that_goes_all_the_way_round_is_learned_the_short_way(tmp_path):
    dataset = load(rolling(tmp_path, wrap, reach=4))
    windows = dataset.windows(np.arange(len(dataset.actions)), PolicyConfig(n_obs_steps=1), with_images=False)
    assert dataset.space.rotations[0].is_endless
    assert (windows.actions[..., 2] - windows.observation.state[..., 2]).abs().max() < np.pi + 1e-3
    assert dataset.space.joints[2].largest_step < 0.6


@pytest.mark.parametrize(("scale", "offset"), [(1, 0.7), (-1, 0), (57.29578, 0), (1, 3)])
def test_a_joint_that_disagrees_with_its_action_is_named_and_allowed_for(tmp_path, capsys, scale, offset):
    episodes = [{"action": path, STATE: (lagging(path) - [0, offset, 0]) / [1, scale, 1]} for path in paths()]
    dataset = load(write_episodes(tmp_path, episodes, arm.JOINTS))
    assert "The action lift and the state lift disagree" in capsys.readouterr().err
    np.testing.assert_allclose(dataset.space.pose(dataset.state, 0)[:60], lagging(paths()[0]), atol=0.03)


def test_a_record_of_the_last_action_is_no_joint_and_a_flag_overrides(tmp_path):
    steps = [np.diff(path, axis=0, append=path[-1:]) for path in paths()]
    episodes = [
        {"action": a, STATE: np.hstack([np.roll(a, 1, axis=0), p])} for a, p in zip(steps, paths(), strict=True)
    ]
    root = write_episodes(tmp_path, episodes)
    assert [(joint.kind, joint.state) for joint in load(root).space.joints] == [("velocity", n) for n in (3, 4, 5)]
    assert load(root, PolicyConfig(action_kinds={"action[1]": "plain"})).space.joints[1].state is None
    with pytest.raises(ValueError, match="which is not a column"):
        load(root, PolicyConfig(action_kinds={"elbow": "plain"}))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A position, a velocity, an angle that wraps, a switch, a position that no state shows, and an idle joint."""
    from vqtrain.cli.main import main

    folder, jitter = tmp_path_factory.mktemp("mixed"), np.random.default_rng(1).normal(0, 1e-3, (2, 60, 1))

    def episode(p):
        speed = np.diff(p[:, 1:2], axis=0, append=p[-1:, 1:2])
        action = [p[:, :1], speed, wrap(np.pi + 0.2 * p[:, 2:3]), 850.0 * (TIME > 0.6), 5 + p[:, 3:], jitter[0]]
        state = [lagging(p)[:, :1], p[:, 1:2], wrap(np.pi + 0.2 * lagging(p)[:, 2:3]), jitter[1]]
        return {"action": np.hstack(action), STATE: np.hstack(state)}

    root = write_episodes(folder / "data", list(map(episode, paths(width=4))))
    kinds = "--policy.action_kinds={'action[4]': position}"
    assert main([f"--dataset.root={root}", f"--output_dir={folder / 'run'}", *arm.QUICK, "--steps=20", kinds]) == 0
    return root, folder / "run"


class Wild:
    def __init__(self, seed, size):
        self.source, self.size = np.random.default_rng(seed), size

    def encode(self, frames):
        return frames

    def predict(self, *inputs):
        return Prediction(np.float32(self.source.normal(0, self.size, (1, 8, 6))), np.zeros(1), np.zeros(1))


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([0.1, 3, 1e4]), st.sampled_from([0, 0.5, 1e3]))
def test_no_network_and_no_reading_gets_past_the_guards(mixed, seed, size, misreading):
    model, source = load_model(mixed[1]), np.random.default_rng(seed)
    runner, joints = (
        Runner(describe(model), Wild(seed, size), lambda text: None, Options(force=True)),
        model.features.space.joints,
    )
    actions, readings, place = [], [], 0.0
    for tick in range(40):
        glitch = source.normal(0, misreading, 4) * [1, 0, 1, 1] * (tick > 0)
        readings.append(np.add([0, place, 3.13, 0], glitch))
        actions.append(runner.act(Inputs(np.float32([readings[-1]]), [], False, [""]))[0])
        place += actions[-1][1]
        assert abs(place) < 1.2 * np.abs(joints[1].poses).max() + joints[1].overrun
    steps = np.abs(np.diff(actions, axis=0))
    steps[:, 2] = np.abs(wrap(steps[:, 2]))
    # A reading that is believed, such as one at a start pose, moves the targets to there.
    is_believed = np.abs(np.subtract(actions, np.pad(readings, [(0, 0), (0, 2)]))[1:, 0]) <= runner.follower.slack[0]
    for column, is_excused in ((0, is_believed), (2, is_believed), (4, False)):
        assert (
            (steps[:, column] <= 1.25 * joints[column].largest_step + 1e-5) | (is_excused & (misreading == 0.5))
        ).all()
    assert {action[3] for action in actions} <= {0, 850}
    assert all(2.7 * (misreading != 0.5) < abs(action[2]) <= np.pi + 1e-5 for action in actions)


@pytest.mark.slow
def test_an_idle_joints_jitter_does_not_saturate_the_input(mixed):
    scaler = load_model(mixed[1]).state.scaler
    assert scaler.spread[3] > 0.2


@pytest.mark.slow
def test_onnx_acts_and_says_the_same(cli, mixed):
    cli("export", f"--policy.path={mixed[1]}", "--format=onnx", "--output_dir=out")
    policies = [Policy.from_pretrained(mixed[1], "cpu"), onnx_policy("out", threads=1)]
    for policy in policies:
        policy.reset(seed=0)
    for roll in np.linspace(3, 3.3, 12):
        ours, theirs = (policy.select_action({STATE: [0, 0, wrap(roll), 0]}) for policy in policies)
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert policies[0].status.progress == pytest.approx(policies[1].status.progress, abs=1e-3)


@pytest.mark.slow
def test_a_few_fast_moves_are_kept_and_do_not_squeeze_the_rest(cli, tmp_path):
    steps = [np.diff(path, axis=0, append=path[-1:]) for path in paths()]
    steps[0][20:24, 0] = 3
    root = write_episodes(tmp_path / "data", [{"action": a, STATE: a.cumsum(axis=0) - a} for a in steps])
    cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK, "--steps=4")
    targets = load_model("run").targets
    assert (targets.highest[0], targets.scaler.spread[0] < 0.3) == (3, True)


@pytest.mark.slow
def test_a_fine_tune_converts_what_names_make_certain_and_refuses_the_rest(cli, reaching, tmp_path):
    def tune(name, change, names=arm.JOINTS, fps=10, status=0):
        recorded = load(reaching[0], episodes=[0, 1])
        columns = {
            "action": change(recorded.actions),
            STATE: change(recorded.state[:, :3]),
            arm.GOAL: recorded.state[:, 3:],
        }
        root = write_episodes(tmp_path / name, [columns], names, fps)
        return cli(
            f"--policy.path={reaching[1]}",
            f"--dataset.root={root}",
            f"--output_dir={name}-run",
            "--steps=2",
            status=status,
        )

    assert "is converted" in tune("reversed", lambda values: values[:, ::-1], ["wrist.pos", "lift.pos", "pan.pos"])
    before, after = load_model(reaching[1]), load_model("reversed-run")
    assert (after.targets.highest.tolist(), after.features.action_names) == (
        before.targets.highest.tolist(),
        arm.JOINTS,
    )
    assert after.features.demonstrated.lowest == before.features.demonstrated.lowest
    assert "radians in place of degrees" in tune("radians", np.radians, status=2)
    assert "joint names" in tune("renamed", np.copy, ["a", "b", "c"], status=2)
    assert "runs at 10" in tune("faster", np.copy, fps=30, status=2)
