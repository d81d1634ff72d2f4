"""People tap a key or flick a stick, so most of their timesteps stand still. The policy must still get there."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import Policy
from vqtrain.learning.taps import is_tapped, velocity_columns
from vqtrain.policy.normalization import ActionTargets

from support import arm, load, make_model, write_episodes

N_STEPS = 90


def tapped(goal, random, size):
    """One timestep in four moves towards the goal."""
    states, actions = [np.zeros(2)], []
    for _ in range(N_STEPS):
        is_tapping = (random.random(2) < 0.25) & (np.abs(goal - states[-1]) > 0.6)
        actions.append(is_tapping * np.sign(goal - states[-1]) * size(random))
        states.append(states[-1] + actions[-1])
    return {"action": np.array(actions), arm.STATE: np.array(states[:-1]), arm.GOAL: np.tile(goal, (N_STEPS, 1))}


def goals(n, seed):
    random = np.random.default_rng(seed)
    return random.choice([-1, 1], (n, 2)) * random.uniform(6, 12, (n, 2))


def write_taps(root, size):
    random = np.random.default_rng(0)
    return write_episodes(root, [tapped(goal, random, size) for goal in goals(40, seed=0)])


def key(random):
    return 1


def stick(random):
    return random.uniform(0.6, 1.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "is_summed", "lowest", "highest"), [(key, True, 0.9, 1), (stick, True, 0.9, 1), (stick, False, 0, 0.5)]
)
def test_a_policy_arrives_from_taps(cli, tmp_path, size, is_summed, lowest, highest):
    flags = [f"--dataset.root={write_taps(tmp_path / 'data', size)}", "--output_dir=run", "--dataset.skip_waits=false"]
    cli(*flags, *arm.QUICK, *([] if is_summed else ["--policy.sum_velocities=false"]))
    policy, goal = Policy.from_pretrained("run", "cpu"), goals(20, seed=1)
    policy.reset(seed=0)
    state, actions = np.zeros_like(goal), []
    for _ in range(60):
        actions.append(policy.select_action({arm.STATE: state, arm.GOAL: goal}))
        state = state + actions[-1]
    assert lowest <= (np.abs(state - goal).max(axis=1) < 2.5).mean() <= highest
    assert size is stick or set(np.unique(actions)) == {-1, 0, 1}


@pytest.mark.parametrize("size", [key, stick])
def test_taps_are_summed_even_if_the_state_is_of_other_joints(tmp_path, size):
    random = np.random.default_rng(0)
    episodes = [tapped(goal, random, size) for goal in goals(10, seed=0)]
    for episode in episodes:
        gripper = np.arange(N_STEPS) > 40
        episode["action"] = np.column_stack([episode["action"], gripper])
        episode[arm.STATE] = random.normal(size=(N_STEPS, 3)).cumsum(axis=0)
    assert velocity_columns(load(write_episodes(tmp_path, episodes))) == [0, 1]


@pytest.mark.parametrize(("fps", "chunk_size"), [(10, 8), (30, 24), (50, 40)])
def test_taps_are_told_from_steady_velocities_at_any_rate(tmp_path, fps, chunk_size):
    random = np.random.default_rng(0)
    steady = np.sin(np.arange(20 * fps)[:, None] / fps * [1, 1.5])
    is_pressed = (random.random((100, 2)) < 0.3).repeat(fps // 5, axis=0)
    for name, actions in (("steady", steady), ("tapped", steady * is_pressed)):
        episode = {"action": actions, arm.STATE: actions.cumsum(axis=0) - actions}
        assert is_tapped(load(write_episodes(tmp_path / name, [episode], fps=fps)), chunk_size) == (name == "tapped")


@pytest.mark.slow
@given(st.integers(0, 1000))
def test_a_summed_chunk_turns_back_into_its_velocities(seed):
    model = make_model(n_cameras=0)
    targets = ActionTargets(model.config, replace(model.features, summed_actions=[1]))
    chunk, state = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(seed)), torch.ones(2, 11)
    encoded = targets.from_actions(chunk, state)
    torch.testing.assert_close(encoded[:, -1, 1] - encoded[:, 0, 1], chunk[:, 1:, 1].sum(dim=1))
    torch.testing.assert_close(targets.to_actions(encoded, state), chunk)
