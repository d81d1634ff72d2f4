"""Groups of episodes that differ from the rest, as after a camera was moved or an arm was recalibrated.

The other checks compare single episodes, so they miss a group whose members resemble each other.
"""

from collections.abc import Iterator

import numpy as np

from vqtrain.data.dataset import Dataset
from vqtrain.data.unusual.comparison import Anomaly, Numbers, spread
from vqtrain.runtime.cameras import is_black
from vqtrain.runtime.scene import Scene, edges_of, lines_of

_SMALLEST_GROUP = 3
_IMAGES_OF_AN_EPISODE = 3
# Another session's images match the first one's scene less than this, or better by the margin when shifted.
_LEAST_MATCH = 0.45
_MARGIN = 0.12
# An offset counts from this many deviations within the groups, and this share of the joint's range.
_LEAST_DEVIATIONS = 4
_LEAST_OFFSET = 0.03
_SEVERITY = 2


def other_sessions(dataset: Dataset, episodes: list[int]) -> Iterator[Anomaly]:
    """The smaller group's episodes."""
    if len(episodes) < 2 * _SMALLEST_GROUP:
        return
    for is_apart, reason in (*_moved_cameras(dataset, episodes), *_new_calibrations(dataset, episodes)):
        is_in_group = is_apart if 2 * is_apart.sum() <= len(is_apart) else ~is_apart
        if (size := is_in_group.sum()) >= _SMALLEST_GROUP:
            for place in np.flatnonzero(is_in_group):
                yield Anomaly(episodes[place], _SEVERITY, f"In a group of {size} episodes, {reason}.")


def _moved_cameras(dataset: Dataset, episodes: list[int]) -> Iterator[tuple[np.ndarray, str]]:
    spans = [dataset.episodes[episode] for episode in episodes]
    fixed = [n for n, c in enumerate(dataset.cameras) if c.mount == "fixed" and c.key not in dataset.goal_keys]
    edges: dict[int, list[np.ndarray]] = {place: [] for place in fixed}
    is_lit: dict[int, list[bool]] = {place: [] for place in fixed}
    if not fixed:
        return
    for timesteps in spans:
        stacks = dataset.images_at(np.linspace(timesteps[0], timesteps[-1], _IMAGES_OF_AN_EPISODE + 2, dtype=int)[1:-1])
        for place in fixed:
            edges[place].append(np.median(list(map(edges_of, stacks[place])), axis=0))
            is_lit[place].append(not any(map(is_black, stacks[place])))
    # The first third defines the scene. In fewer episodes, objects can lie in the same place by chance.
    n_first = max(2 * _SMALLEST_GROUP - 1, len(spans) // 6 * 2 + 1)  # odd, so that the median has a majority
    for place in fixed:
        if (lines := lines_of(edges[place][:n_first])) is not None:
            in_place, shifted = np.transpose(list(map(Scene(lines).match, edges[place])))
            is_apart = ((in_place < _LEAST_MATCH) | (shifted > in_place + _MARGIN)) & is_lit[place]
            yield is_apart, f"{dataset.cameras[place].key} was moved, or shows a different scene"


def _new_calibrations(dataset: Dataset, episodes: list[int]) -> Iterator[tuple[np.ndarray, str]]:
    names = [name for vector in dataset.state_vectors for name in vector.names]
    spans = [dataset.episodes[episode] for episode in episodes]
    gaps = dataset.space.pose(dataset.state, dataset.actions) - dataset.actions
    for action, column in dataset.space.drives.items():
        readings = dataset.state[:, column].astype(np.float64)
        least = _LEAST_OFFSET * np.median([np.ptp(readings[timesteps]) for timesteps in spans])
        # Another home pose shifts only the start. A calibration shifts the whole path, or the gap to the target.
        first, offset = _step_in(readings[[timesteps[0] for timesteps in spans]], least)
        middles = np.array([readings[timesteps].mean() for timesteps in spans])
        if not (offset and 0.6 < (middles[first:].mean() - middles[:first].mean()) / offset < 1.4):
            # The gap that is smallest, since a gripper's usual one depends on what it holds.
            settled = [np.quantile(gaps[timesteps, action], [0.1, 0.9]).mean() for timesteps in spans]
            first, offset = _step_in(np.array(settled) / dataset.space.joints[action].scale, 2 * least)
        if offset:
            reason = f"{names[column]} is offset by about {abs(offset):.3g}, so the calibration may have changed"
            yield np.arange(len(spans)) >= first, reason


def _step_in(values: Numbers, least: float) -> tuple[int, float]:
    """The index at which `values` shift to another level, and the size of the shift: 0 if there is no clear one."""

    def scatter(first: int) -> float:
        return sum(float(np.abs(part - np.median(part)).sum()) for part in np.split(values, [first]))

    first = min(range(_SMALLEST_GROUP, len(values) - _SMALLEST_GROUP + 1), key=scatter)
    before, after = np.split(values, [first])
    offset = float(np.median(after) - np.median(before))
    noise = max(spread(before), spread(after), 1.25 * scatter(first) / len(values))
    return first, offset if abs(offset) > max(least, _LEAST_DEVIATIONS * noise) else 0.0
