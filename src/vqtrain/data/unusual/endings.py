"""Endings in which something moves after the robot has stopped, such as a person who resets the scene."""

import math

import numpy as np

from vqtrain import shell
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.scenery import as_image_tensors, difference, relit
from vqtrain.runtime.column_stats import with_floor

# The robot has stopped once every state and action stays within this share of its range from its last value.
_STILL = 0.03
# A released object may still fall or roll for this long.
_SETTLING_SECONDS = 0.5
_IMAGES_PER_SECOND = 5
_MOST_IMAGES = 60
# Something has moved if this share of a fixed camera's pixels has changed by this many levels.
_CHANGED_SHARE = 0.02
_CHANGED_LEVELS = 35


def _seconds_to_trim(dataset: Dataset, span: range, rest: int, cameras: list[int]) -> float:
    """`rest` is the timestep from which the scene should stay as it is."""
    stride = max(1, round(dataset.fps / _IMAGES_PER_SECOND), (span.stop - rest) // _MOST_IMAGES)
    timesteps = np.append(np.arange(rest, span.stop - 1, stride), span[-1])
    stacks = dataset.images_at(timesteps)
    for index in range(1, len(timesteps)):
        for camera in cameras:
            first, later = as_image_tensors(stacks[camera][[0, index]])
            if (difference(relit(later, first), first) > _CHANGED_LEVELS).float().mean() > _CHANGED_SHARE:
                # A hand shows a little before it covers that much.
                return math.ceil(10 * (span.stop - int(timesteps[max(0, index - 2)])) / dataset.fps) / 10
    return 0


def warn_of_disturbed_endings(dataset: Dataset, findings: Findings) -> None:
    cameras = [n for n, c in enumerate(dataset.cameras) if c.mount == "fixed" and c.key not in dataset.goal_keys]
    if not (cameras and dataset.space.drives):
        return
    robot = np.hstack([dataset.actions, dataset.state[:, list(dataset.space.drives.values())]])
    tolerance = _STILL * with_floor(np.ptp(robot, axis=0), 0.25)
    trims = {}
    for episode, span in dataset.episodes.items():
        moving = np.flatnonzero((np.abs(robot[span] - robot[span[-1]]) > tolerance).any(axis=1))
        rest = span.start + moving[-1] + round(_SETTLING_SECONDS * dataset.fps) if len(moving) else span.stop
        if rest < span[-1] and (seconds := _seconds_to_trim(dataset, span, rest, cameras)):
            trims[str(episode)] = seconds
    if trims:
        findings.warn(
            f"At the end of {name_episodes(set(map(int, trims)))}, something moves after the robot has stopped. If a "
            "person is resetting the scene, trim that part, so that the policy learns what a finished task looks like: "
            f"--dataset.trim_end={shell.quoted(shell.mapping(trims))}"
        )
