"""Puts the findings about one episode together."""

from typing import Any, NamedTuple

import numpy as np

from vqtrain.config.features import Features
from vqtrain.data.dataset import Dataset
from vqtrain.diagnosis.attempt import Attempt, Cause
from vqtrain.diagnosis.first_images import FirstImages
from vqtrain.diagnosis.motion import JointFollowing, slow_loop
from vqtrain.diagnosis.paths import DemonstratedPaths, Departure
from vqtrain.runtime.cameras import is_black
from vqtrain.runtime.sentences import TaskNumbers

_MOST_FIRST_IMAGES = 100
# A joint that is blocked later than this after the departure has probably hit something because of it.
_BLOCKED_SECONDS = 1.5
_NO_CAUSE = (
    "The start, the scene, the control loop and the joints look normal, so the policy itself made the mistake. Record "
    "corrections where it goes wrong."
)


class Diagnosis(NamedTuple):
    attempt: Attempt
    paths: DemonstratedPaths
    departure: Departure
    causes: list[Cause]  # the likeliest first

    @property
    def left_at(self) -> float | None:
        return None if self.departure.step is None else float(self.attempt.times[self.departure.step])

    @property
    def sentences(self) -> list[str]:
        when = "It stayed near the demonstrations."
        if self.left_at is not None:
            when = f"It left the demonstrations at {self.left_at:.1f} s (step {self.departure.step})."
        lines = [f"{when} The nearest one is episode {self.departure.nearest}."]
        lines.append(f"Likely cause: {self.causes[0].text}" if self.causes else _NO_CAUSE)
        return lines + [f"Also: {cause.text}" for cause in self.causes[1:]]

    def as_json(self) -> dict[str, Any]:
        return {
            "episode": self.attempt.episode.index,
            "success": self.attempt.episode.success,
            "left_at": self.left_at,
            "left_at_step": self.departure.step,
            "nearest_demonstration": self.departure.nearest,
            "cause": self.causes[0].kind if self.causes else None,
            "causes": [{"kind": cause.kind, "text": cause.text} for cause in self.causes],
        }


class Diagnoser:
    def __init__(self, dataset: Dataset, features: Features) -> None:
        """`dataset` holds the policy's demonstrations."""
        self._dataset = dataset
        self._features = features
        self._whole = list(filter(dataset.is_whole, dataset.episodes)) or list(dataset.episodes)
        self._following = JointFollowing(dataset, features)
        self._paths: dict[int | None, DemonstratedPaths] = {}
        starts = np.array([dataset.episodes[episode].start for episode in self._whole])
        stacks = dataset.images_at(starts[:: len(starts) // _MOST_FIRST_IMAGES + 1])
        self._first_images = {}
        for index, camera in enumerate(features.without_goals.cameras):
            lit = [image for image in stacks[index] if not is_black(image)]
            if camera.mount != "moving" and len(lit) > 1:
                self._first_images[index] = FirstImages(camera, np.stack(lit))

    def _paths_of(self, task: str) -> DemonstratedPaths:
        number = TaskNumbers(self._dataset.tasks).find(task)
        if number not in self._paths:
            of_task = [
                episode for episode in self._dataset.episodes_by_task.get(number or -1, []) if episode in self._whole
            ]
            self._paths[number] = DemonstratedPaths(self._dataset, of_task or self._whole)
        return self._paths[number]

    def _at_the_start(self, attempt: Attempt, paths: DemonstratedPaths) -> list[Cause]:
        # An arm in another pose looks like a change in the image too, so that is not reported twice.
        if cause := paths.uncovered_start(attempt, self._features.state_names):
            return [cause]
        first = attempt.images_at([0])
        return [cause for index, known in self._first_images.items() if (cause := known.cause(first[index][0]))]

    def _camera_faults(self, attempt: Attempt) -> list[Cause]:
        """The status begins a camera's fault with the camera's key."""
        keys = tuple(camera.key for camera in self._features.cameras)
        return [Cause("scene", text, step) for step, text in enumerate(attempt.reasons) if text.startswith(keys)][:1]

    def diagnose(self, attempt: Attempt) -> Diagnosis:
        paths = self._paths_of(attempt.episode.task)
        causes = self._at_the_start(attempt, paths) + self._camera_faults(attempt)
        left = paths.departure(attempt, None).step
        if joint := self._following.first_fault(attempt):
            is_a_result = left is not None and joint.step > left + _BLOCKED_SECONDS * self._dataset.fps
            if not is_a_result:  # It comes second, because a bad start may have led the arm into an obstacle.
                causes.append(joint)
        departure = paths.departure(attempt, min((c.step for c in causes if c.kind != "scene"), default=None))
        if slow := slow_loop(attempt, self._dataset.fps):
            causes.append(slow)
        return Diagnosis(attempt, paths, departure, causes)
