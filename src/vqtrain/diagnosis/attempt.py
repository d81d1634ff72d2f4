"""A recorded episode in the policy's terms, and a cause of its failure."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vqtrain.config.features import Features
from vqtrain.pixels import resize
from vqtrain.recorder import layout as columns
from vqtrain.recorder.reading import RecordedEpisode
from vqtrain.runtime.inputs import as_levels


class Cause(NamedTuple):
    kind: Literal["joint", "start", "scene", "slow_loop"]
    text: str  # what was found, and what to do
    step: int = 0  # from which it shows


class Attempt:
    def __init__(self, episode: RecordedEpisode, features: Features) -> None:
        self.episode = episode
        self._features = features
        # After the last observation, nobody knows where the robot was.
        known = slice(np.flatnonzero(episode.column(columns.IS_OBSERVED)).max(initial=0) + 1)
        self.state = features.space.encode_state(episode.joined([vector.key for vector in features.states])[known])
        self.state -= features.space.force_offsets(self.state[0])
        self.actions = features.space.encode(episode.joined([vector.key for vector in features.actions])[known])
        self.times = episode.column(columns.TIME)[known]
        self.is_lost = episode.column(columns.IS_LOST)[known]
        self.is_finished = episode.column(columns.IS_FINISHED)[known]
        self.reasons = episode.column(columns.REASON)[known]

    def images_at(self, steps: list[int]) -> list[NDArray[np.uint8]]:
        """Each camera's images (B, H, W, 3), resized as the policy's are."""
        stacks = []
        for camera in self._features.cameras:
            numbered = zip(range(max(steps) + 1), self.episode.images(camera.key), strict=False)
            found = {step: as_levels(image, camera.depth_range) for step, image in numbered if step in steps}
            stacks.append(resize(torch.from_numpy(np.stack([found[step] for step in steps])), camera.resized).numpy())
        return stacks
