"""Recordings of the small arm of `arm.py`, and of a policy with a camera."""

import time
from pathlib import Path

import numpy as np

from vqtrain import Policy
from vqtrain.recorder.folder import RecordingFolder
from vqtrain.recorder.reading import RecordedEpisode

from support import arm
from support.datasets import CAMERA, numbered_frame


def recording(run, folder="robot_runs", **options):
    return Policy.from_pretrained(run, "cpu", record=folder, limit_rate=False, **options)


def episodes_in(folder="robot_runs"):
    folder = RecordingFolder(Path(folder))
    return [RecordedEpisode(folder, index) for index in folder.indices]


def reach(policy, seed=0, n_steps=40, start=arm.HOME, goal=None, lag=arm.LAG, period=0):
    """One episode. Returns the states and the actions."""
    goal = arm.goals(1, seed)[0] if goal is None else goal
    policy.reset(seed=seed)
    states, actions = [start], []
    for _ in range(n_steps):
        actions.append(policy.select_action({arm.STATE: states[-1], arm.GOAL: goal}))
        states.append(states[-1] + lag * (actions[-1] - states[-1]))
        time.sleep(period)
    return np.array(states[:-1]), np.array(actions)


def watch(policy, n_steps=12):
    """One episode of a policy for the toy dataset. The camera reuses its buffer, and shows the step's number."""
    policy.reset(seed=0)
    image = numbered_frame(0)
    for step in range(n_steps):
        image[:] = numbered_frame(step)
        policy.select_action({arm.STATE: np.zeros(3), CAMERA: image})
