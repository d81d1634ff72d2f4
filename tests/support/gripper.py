"""A hand that picks a block up and puts it down. Its columns are x, y, z and a gripper that opens from 0 to 1."""

import numpy as np

from support.arm import GOAL, STATE
from support.datasets import write_dataset

BLOCK_WIDTH, LAG, LENGTH = 0.4, 0.5, 64
# The timesteps over which the gripper closes on the block, and lets go of it.
CLOSING, OPENING = range(24, 29), range(48, 53)


def blocks(n, seed):
    return np.random.default_rng(seed).uniform([0.5, -1], [1, 0], (n, 2))


def follow(state, action, is_over_the_block):
    state = state + LAG * (action - state)
    state[..., 3] = np.maximum(state[..., 3], BLOCK_WIDTH * is_over_the_block)
    return state


def demonstration(block, holds_at=0.0, lifts_first=False):
    """The gripper starts closed, opens on the way, and is told to hold the block at `holds_at`."""
    times = [0, 10, 16, 24, 28, 40, 48, 52, LENGTH]
    poses = [
        [0, 0, 1, 0],
        [*(0.6 * block), 0.8, 1],
        [*block, 0.5, 1],
        [*block, 0, 1],
        [*block, 0, holds_at],
        [0.5, 1, 0.5, holds_at],
        [0.5, 1, 0, holds_at],
        [0.5, 1, 0, 1],
        [0.5, 1, 1, 1],
    ]
    if lifts_first:
        times[5:6], poses[5:5] = [34, 43], [[*block, 0.6, holds_at]]
    actions = np.stack([np.interp(np.arange(LENGTH), times, column) for column in np.transpose(poses)], axis=1)
    states = [actions[0]]
    for row, action in enumerate(actions[:-1]):
        states.append(follow(states[-1], action, row >= CLOSING.start))
    return {"action": actions, STATE: np.array(states), GOAL: np.tile(block, (LENGTH, 1))}


def write_picks(root, n_episodes=6, change=lambda episode: episode, holds_at=0.0, cameras=None, lifts_first=False):
    episodes = [change(demonstration(block, holds_at, lifts_first)) for block in blocks(n_episodes, seed=0)]
    numbers = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    return write_dataset(root, [len(e["action"]) for e in episodes], cameras=cameras or {}, numbers=numbers)
