"""How far from the demonstrated pose a policy grasps and releases."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset, Split
from vqtrain.evaluation.scores import GraspScores, Scores
from vqtrain.learning.grasps import find_grippers, grasps_and_releases
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.column_stats import ColumnStats

Timesteps = NDArray[np.int64]
Values = NDArray[np.float32]

# The plans that are scored are made this long before the event, as shares of a chunk. On a robot, these carry it out.
_LEADS = (0.4, 0.75)
_PLANS_PER_EVENT = 3
_MOST_EVENTS = 40
# In standard deviations of the joints.
_LEAST_SPREAD = 0.25


class _Events:
    """The grasps and releases of a dataset. A pose has the arm's joints, in the units of their readings."""

    def __init__(self, dataset: Dataset, grippers: list[int]) -> None:
        self.dataset = dataset
        self.grippers = grippers
        self.joints = dataset.space.arm_joints(grippers)
        self.timesteps = grasps_and_releases(dataset, grippers)
        self.scales = ColumnStats(dataset.state[:, list(self.joints.values())]).scales(floor=0.25)

    def of(self, episodes: list[int]) -> Timesteps:
        return np.intersect1d(self.timesteps, self.dataset.timesteps_of(episodes))

    def path(self, start: int, actions: Values) -> Values:
        """The poses that `actions` (n, A) lead to from the timestep `start`."""
        columns = [
            self.dataset.space.joints[action].commanded_path(actions[:, action], self.dataset.state[start, column])
            for action, column in self.joints.items()
        ]
        return np.stack(columns, axis=1)

    def gripper_move(self, event: int) -> tuple[int, float]:
        """The gripper's column and its direction."""
        moves = self.dataset.actions[event, self.grippers] - self.dataset.actions[event - 1, self.grippers]
        index = int(np.abs(moves).argmax())
        return self.grippers[index], float(np.sign(moves[index]))

    def miss(self, event: int, start: int, chunk: Values) -> Values:
        """Measured where the chunk moves the gripper. If it does that later, at its closest approach."""
        demonstrated = self.path(start, self.dataset.actions[start : event + 1])[-1]
        misses = self.path(start, chunk) - demonstrated
        gripper, direction = self.gripper_move(event)
        has_moved = direction * (chunk[:, gripper] - self.dataset.actions[event, gripper]) >= 0
        step = has_moved.argmax() if has_moved.any() else np.linalg.norm(misses / self.scales, axis=1).argmin()
        return np.asarray(np.abs(misses[step]))

    def spread(self, events: Timesteps) -> Values:
        """The mean distance of each joint from its usual value at the same kind of event of the same task."""
        poses = self.dataset.state[events][:, list(self.joints.values())]
        kinds = np.array([(self.dataset.task_numbers[event], *self.gripper_move(event)) for event in events])
        for kind in np.unique(kinds, axis=0):
            is_same = (kinds == kind).all(axis=1)
            poses[is_same] -= np.median(poses[is_same], axis=0)
        return np.asarray(np.abs(poses).mean(axis=0))


def _plan_starts(dataset: Dataset, event: int, chunk_size: int) -> list[int]:
    first = dataset.stretch_bounds(np.array([event]))[0][0]
    shortest, longest = (round(share * chunk_size) for share in _LEADS)
    starts = dataset.with_own_images(np.arange(max(first, event - longest), event - shortest + 1))
    return [int(start) for start in starts[:: len(starts) // (_PLANS_PER_EVENT + 1) + 1]]


def grasp_precision(model: VQBeT, split: Split, predict: Callable[[Timesteps], Values]) -> Scores:
    """`predict` returns the chunks at some timesteps. There are no scores unless the arm stops for its gripper."""
    dataset = split.dataset
    if not (grippers := model.features.grippers or find_grippers(dataset)):
        return {}
    events = _Events(dataset, grippers)
    scored = events.of(split.held_out or split.training)
    plans = [
        (event, start)
        for event in scored[:: len(scored) // _MOST_EVENTS + 1].tolist()
        for start in _plan_starts(dataset, event, model.config.action_chunk_size)
    ]
    if not plans:
        return {}
    chunks = predict(np.array([start for _, start in plans]))
    errors = np.mean([events.miss(*plan, chunk) for plan, chunk in zip(plans, chunks, strict=True)], axis=0)
    spreads = events.spread(events.timesteps)
    names = [model.features.state_names[column] for column in events.joints.values()]
    joints = [
        GraspScores(name=name, error=float(error), spread=float(spread))
        for name, error, spread in zip(names, errors, spreads, strict=True)
    ]
    # If the objects never move, the spread is tiny, and even a small error would be a large share of it.
    spread_size = max(float(np.linalg.norm(spreads / events.scales)), _LEAST_SPREAD)
    return {"grasps": joints, "grasp_error": float(np.linalg.norm(errors / events.scales)) / spread_size}
