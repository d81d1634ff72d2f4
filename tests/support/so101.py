"""Recordings as an SO-101 leaves them: six joints, a front camera, 30 fps. The arm swings to a block that it sees."""

import numpy as np

from support.arm import LAG
from support.datasets import edit_json, write_dataset

JOINTS = [f"{n}.pos" for n in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")]
HOME, GOAL = np.array([0.0, -90, 90, 60, 0, 2]), 25.0
FPS, CAMERA, SIZE = 30, "observation.images.front", (48, 64)


def view(state, goal):
    frame = np.full((*SIZE, 3), [150, 120, 90], np.uint8)
    for row, pan, colour in ((30, goal, [220, 30, 30]), (int(20 + state[1] / 8), state[0], [240, 240, 240])):
        column = int(np.clip(30 + pan / 2, 0, 59))
        frame[max(row, 0) : max(row, 0) + 5, column : column + 5] = colour
    return frame


def write_recordings(root, n_episodes=30, seed=0):
    source, rows, lengths = np.random.default_rng(seed), [], []
    for goal in source.uniform(-40, 40, n_episodes):
        done = np.concatenate([np.zeros(source.integers(5, 20)), np.linspace(0, 1, 60), np.ones(15)])[:, None]
        path = HOME + np.array([goal, 100, -70, -30, goal / 2, 30]) * done**2 * (3 - 2 * done)
        state = HOME
        for action in path + source.normal(0, 0.05, path.shape):
            rows.append((state, action, view(state, goal)))
            state = state + LAG * (action - state)
        lengths.append(len(path))
    states, actions, frames = map(np.array, zip(*rows, strict=True))
    numbers = {"observation.state": states, "action": actions}
    write_dataset(root, lengths, "v2.1", {CAMERA: SIZE}, draw=lambda _, row: frames[row], numbers=numbers, fps=FPS)
    edit_json(root / "meta/info.json", lambda info: [info["features"][key].update(names=JOINTS) for key in numbers])
    return root
