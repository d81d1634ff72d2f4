"""Turns what a runner reports into each robot's episodes. It runs in the recorder's thread."""

from collections import deque
from typing import NamedTuple

import numpy as np

from vqtrain.config.features import Vector
from vqtrain.recorder import layout as columns
from vqtrain.recorder.episode import EpisodeWriter, Images
from vqtrain.recorder.folder import RecordingFolder
from vqtrain.recorder.layout import Layout, Row
from vqtrain.runtime.action_space import ActionSpace
from vqtrain.runtime.guards import Actions
from vqtrain.runtime.inputs import Inputs
from vqtrain.runtime.listener import GuardedPlan
from vqtrain.runtime.prediction import Prediction

# A robot that has finished its task and stood still for this long gets its episode saved, even without a reset.
_IDLE_SECONDS = 10


class Observed(NamedTuple):
    time: float  # in seconds since 1970
    inputs: Inputs  # without images, if the recorder could not keep up


def by_key(vectors: list[Vector], values: Actions) -> Row:
    edges = np.cumsum([vector.width for vector in vectors], dtype=int)
    return dict(zip((vector.key for vector in vectors), np.split(values, edges), strict=False))


def plan_columns(prediction: Prediction, robot: int, space: ActionSpace) -> Row:
    assert prediction.codes is not None and prediction.probabilities is not None and prediction.keypoints is not None
    row = {
        columns.CHUNK: space.decode(prediction.chunk[robot]).ravel(),
        columns.CODES: prediction.codes[robot],
        columns.PROBABILITIES: prediction.probabilities[robot].ravel(),
        columns.PROGRESS: prediction.progress[robot],
        columns.NOVELTY: prediction.novelty[robot],
    }
    if prediction.keypoints.size:
        row[columns.KEYPOINTS] = prediction.keypoints[robot].ravel()
    return row


class Track:
    """One robot of a batch."""

    def __init__(self, robot: int, folder: RecordingFolder, layout: Layout, policy: str) -> None:
        self._robot = robot
        self._folder = folder
        self._layout = layout
        self._policy = policy
        self._episode: EpisodeWriter | None = None
        self._images: Images = {}
        self._plan: GuardedPlan | None = None
        self._plan_row: Row = {}
        self._last_action: Actions | None = None
        self._moved_at = 0.0
        self._has_worked = False  # After a robot is put back, its status stays finished for a moment.

    def add(self, observed: Observed, is_observed: bool, plan: GuardedPlan, step: int, action: Actions) -> None:
        """`action` (A,) is what this robot was sent at the control step `step`."""
        robot = self._robot
        status = plan.statuses[robot]
        is_new_plan = plan is not self._plan
        if is_new_plan:
            was_finished = self._plan and self._plan.statuses[robot].is_finished
            if was_finished and self._has_worked and not status.is_finished:
                self.end()
            self._has_worked |= not status.is_finished
            self._plan = plan
            self._plan_row = self._row_of(plan)
        if not (status.is_finished and self._last_action is not None and (action == self._last_action).all()):
            self._moved_at = observed.time
        self._last_action = action
        if observed.time - self._moved_at > _IDLE_SECONDS:
            self.end()
            return

        features = self._layout.features
        inputs = observed.inputs
        if inputs.images:
            self._images = {c.key: stack[robot] for c, stack in zip(features.cameras, inputs.images, strict=True)}
        index = min(step - plan.first_step, plan.actions.shape[1] - 1)
        changes = {guard: change[robot, index] for guard, change in plan.changes.items()}
        # Actions that a caller is already committed to are moved to stay near the robot.
        changes["speed"] = changes["speed"] + action - plan.actions[robot, index]
        row = by_key(features.states, inputs.state[robot]) | by_key(features.actions, features.space.decode(action))
        row |= self._plan_row | {columns.guard_column(guard): change for guard, change in changes.items()}
        row |= {
            columns.TIME: observed.time,
            columns.IS_OBSERVED: is_observed,
            columns.HAS_IMAGES: is_observed and bool(inputs.images),
            columns.IS_NEW_PLAN: is_new_plan,
            columns.CHUNK_STEP: plan.n_past + index,
            columns.INTERVENTION: False,
        }
        if self._episode is None:
            # The robots of a batch start together, and a start time identifies an episode.
            started = round(observed.time * 1e9) + robot
            self._episode = EpisodeWriter(self._folder, self._layout, self._policy, started)
        only_task = features.tasks[0] if len(features.tasks) == 1 else ""
        self._episode.add(row, inputs.sentences[robot] or only_task, self._images)

    def _row_of(self, plan: GuardedPlan) -> Row:
        status = plan.statuses[self._robot]
        return plan_columns(plan.prediction, self._robot, self._layout.features.space) | {
            columns.PROGRESS: status.progress or 0.0,
            columns.IS_FINISHED: bool(status.is_finished),
            columns.IS_LOST: bool(status.is_lost),
            columns.REASON: status.reason or "",
        }

    def end(self) -> None:
        episode = self._episode
        self._episode = None
        self._has_worked = False
        if episode:
            episode.save()

    def discard(self) -> None:
        if self._episode:
            self._episode.discard()
            self._episode = None


class Tracks:
    """All robots of a batch, from one reset to the next."""

    def __init__(self, folder: RecordingFolder, layout: Layout, policy: str) -> None:
        self._settings = folder, layout, policy
        self.robots: list[Track] = []
        # With planning ahead, an action may still come from the plan before the newest.
        self._plans: deque[GuardedPlan] = deque(maxlen=8)
        self._observed: Observed | None = None

    def add(self, observed: Observed | None, plans: list[GuardedPlan], first_step: int, actions: Actions) -> None:
        """`observed` belongs to the first of `actions` (B, n, A)."""
        self._plans.extend(plans)
        self._observed = observed or self._observed
        assert self._observed
        self.robots = self.robots or [Track(robot, *self._settings) for robot in range(len(actions))]
        for offset in range(actions.shape[1]):
            step = first_step + offset
            plan = next((plan for plan in reversed(self._plans) if plan.first_step <= step), self._plans[0])
            for track, own in zip(self.robots, actions[:, offset], strict=True):
                track.add(self._observed, bool(observed) and not offset, plan, max(step, plan.first_step), own)

    def end_one(self, robot: int) -> None:
        if self.robots:
            self.robots[robot].end()

    def end(self) -> None:
        for track in self.robots:
            track.end()
        self.robots = []
        self._plans.clear()
