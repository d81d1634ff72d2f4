"""Statistics of each camera's images, so that a policy can detect a camera fault."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import CameraRecord
from vqtrain.config.parsing import to_plain
from vqtrain.data.dataset import Split
from vqtrain.runtime.cameras import CameraChecks, Image, contrast, is_black
from vqtrain.runtime.monitor import travel
from vqtrain.runtime.packing import pack
from vqtrain.runtime.scene import Scene, edges_of, lines_of
from vqtrain.runtime.thumbnails import thumbnail

Timesteps = NDArray[np.int64]

_MAX_STARTS = 64
_MAX_OTHER_TIMESTEPS = 128
_MIN_SPACING = 5
# A camera's exposure may take this long to settle after a recording begins.
_SETTLING_SECONDS = 0.5
# Fewer black images than this share are a fault in the recording, and not part of the task.
_USUAL_SHARE_OF_BLACK = 0.05
_EPISODES_CHECKED = 10
_CHECKS_PER_SECOND = 4
_MAX_CHECKS = 100
# In levels of 255: a codec's noise stays below this.
_SAME_BELOW = 6
# As a share of its range, a joint may move this far with no change in the image, plus a multiple of what was recorded.
_MIN_STILL_TRAVEL = 0.1
_STILL_MARGIN = 1.5


def describe_cameras(
    split: Split, starts: Timesteps, ranges: NDArray[np.floating]
) -> tuple[list[list[int]], list[CameraRecord]]:
    """Each camera's thumbnail of the start of an episode, and its record. `ranges` are those of the state columns."""
    dataset = split.dataset
    timesteps = split.training_timesteps
    if not dataset.cameras:
        return [], []
    starts = starts[:: len(starts) // _MAX_STARTS + 1]
    settled = np.minimum(starts + round(_SETTLING_SECONDS * dataset.fps), dataset.stretch_bounds(starts)[1])
    stacks = dataset.images_at(
        np.append(starts, timesteps[:: max(_MIN_SPACING, len(timesteps) // _MAX_OTHER_TIMESTEPS + 1)])
    )
    views = [
        _first_view(stack[: len(starts)], later)
        for stack, later in zip(stacks, dataset.images_at(settled), strict=True)
    ]
    records = list(map(_record, stacks, _still_travels(split, ranges)))

    checks = CameraChecks(to_plain(dataset.cameras), views, to_plain(records))
    is_often_black = [np.mean(list(map(is_black, stack[len(starts) :]))) > _USUAL_SHARE_OF_BLACK for stack in stacks]
    indices = {camera.key: index for index, camera in enumerate(dataset.cameras)}

    def faults_to_excuse(images: list[Image]) -> list[tuple[int, str]]:
        """The faults that the checks report in a recorded timestep, as (camera index, text)."""
        faults = []
        for fault in checks.at_the_start(images):
            if fault.is_sure:
                index = indices[fault.key]
                if not is_black(images[index]) or is_often_black[index]:
                    faults.append((index, fault.text))
        return faults

    for images in zip(*stacks, strict=True):
        # Excusing one fault may reveal another.
        while faults := faults_to_excuse(list(images)):
            for index, text in faults:
                checks.records[index]["excused"].append(text)
    return views, [
        replace(record, excused=plain["excused"]) for record, plain in zip(records, checks.records, strict=True)
    ]


def _first_view(first: Image, settled: Image) -> list[int]:
    views = [np.median(list(map(thumbnail, images)), axis=0) for images in (first, settled)]
    is_still_dark = views[0].mean() < 0.7 * views[1].mean()
    return list(views[bool(is_still_dark)].astype(int).ravel().tolist())


def _record(images: Image, still_travel: float) -> CameraRecord:
    lit = [image for image in images if not is_black(image)] or list(images)
    least_contrast = round(min(contrast(thumbnail(image)) for image in lit), 3)
    edges = list(map(edges_of, lit))
    if (lines := lines_of(edges)) is None:
        return CameraRecord("", 0.0, least_contrast, still_travel, [])
    scene = Scene(lines)
    least_match = round(min(scene.match(image_edges).in_place for image_edges in edges), 3)
    return CameraRecord(pack(lines.astype(np.float16)), least_match, least_contrast, still_travel, [])


def _still_travels(split: Split, ranges: NDArray[np.floating]) -> list[float]:
    """Per camera, how far a joint may move while its image stays the same. The arm may be out of its view."""
    dataset = split.dataset
    by_episode = []
    for episode in split.training[:: len(split.training) // _EPISODES_CHECKED + 1]:
        span = dataset.episodes[episode]
        timesteps = np.array(span[:: max(round(dataset.fps / _CHECKS_PER_SECOND), len(span) // _MAX_CHECKS + 1)])
        moves = [
            dataset.state[timesteps] - dataset.state[timesteps[_last_change(images)]]
            for images in dataset.images_at(timesteps)
        ]
        by_episode.append([travel(dataset.space, ranges, move).max() for move in moves])
    # Not the maximum, because one episode with a frozen camera would then raise the limit.
    usual = np.quantile(by_episode, 0.8, axis=0)
    return list((_MIN_STILL_TRAVEL + _STILL_MARGIN * usual).round(3).tolist())


def _last_change(images: Image) -> Timesteps:
    """For each image, the index of the most recent image that differed from the one before it."""
    levels = images[:, ::2, ::2].astype(np.int16)
    is_new = np.append(True, np.abs(np.diff(levels, axis=0)).max(axis=(1, 2, 3)) >= _SAME_BELOW)
    return np.maximum.accumulate(np.arange(len(images)) * is_new)
