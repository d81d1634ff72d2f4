"""Whether a wait has a reason that a policy can learn: something visible happens, or it always lasts the same time."""

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.data.scenery import as_image_tensors, difference, relit

# Something happened if a cell of this grid changed by this many levels.
_GRID = (24, 32)
_VISIBLE_CHANGE = 40
# How far a small motion of the arm shifts a camera's image.
_SHAKE_IN_CELLS = {"fixed": 1, "moving": 12}
# A wait is part of the task if this share of the episodes has it.
_MAJORITY = 0.8
_MIN_EPISODES = 3
_SHORTEST_SECONDS = 0.8
# Two waits match if their positions (as fractions of the episodes' paths) and their lengths agree this closely.
_SAME_POSITION = 0.15
_SAME_LENGTH = 1.15
# A state column is a cue if its values at the ends of the pauses differ by at most this share of its last move.
_CUE_SCATTER = 0.3


def shows_a_change(dataset: Dataset, timesteps: range, is_arm_still: bool) -> bool:
    """Whether a camera sees something appear, as in pouring: a colour where there was no similar one nearby."""
    shown = np.linspace(timesteps[0], timesteps[-1], 5, dtype=int)[1:]  # Skips the first, because cameras lag.
    for camera, images in zip(dataset.cameras, dataset.images_at(shown), strict=True):
        if camera.mount == "moving" and not is_arm_still:
            continue  # It would only see its own movement.
        first, *later = F.adaptive_avg_pool2d(as_image_tensors(images), _GRID)
        reach = _SHAKE_IN_CELLS[camera.mount or "fixed"]
        highest = F.max_pool2d(first, 2 * reach + 1, 1, reach)
        lowest = -F.max_pool2d(-first, 2 * reach + 1, 1, reach)
        for image in later:
            adjusted = relit(image, first)
            if difference(adjusted, adjusted.clamp(lowest, highest)).max() > _VISIBLE_CHANGE:
                return True
    return False


def are_timed(dataset: Dataset, waits: list[range], path: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each wait, whether most episodes of its task wait equally long at that point of `path` (timesteps, D)."""
    travelled = np.linalg.norm(np.diff(path, axis=0, prepend=path[:1]), axis=1).cumsum()
    starts = np.array([wait.start for wait in waits], int)
    lengths = np.array([len(wait) for wait in waits])
    episodes = dataset.episode_indices(starts)
    ends = travelled[[[timesteps[0], timesteps[-1]] for timesteps in dataset.episodes.values()]][episodes]
    positions = (travelled[starts] - ends[:, 0]) / (ends[:, 1] - ends[:, 0] + 1e-12)
    tasks = dataset.task_numbers[starts]
    is_timed = np.zeros(len(waits), bool)
    for n in np.flatnonzero(lengths >= _SHORTEST_SECONDS * dataset.fps):
        is_here = (tasks == tasks[n]) & (np.abs(positions - positions[n]) < _SAME_POSITION)
        # Only each episode's longest wait counts. Otherwise a person who often stops would match by chance.
        longest = np.zeros(len(dataset.episodes), int)
        np.maximum.at(longest, episodes[is_here], lengths[is_here])
        is_same = (
            is_here & (lengths == longest[episodes]) & (np.abs(np.log(lengths / lengths[n])) < np.log(_SAME_LENGTH))
        )
        n_episodes = len(dataset.episodes_by_task.get(int(tasks[n]), dataset.episodes))
        if len(np.unique(episodes[is_same])) >= max(_MIN_EPISODES, _MAJORITY * n_episodes):
            is_timed |= is_same
    return is_timed


def end_on_a_cue(dataset: Dataset, pauses: list[range]) -> bool:
    """Whether these pauses, one at the start of each episode of a task, end when something arrives or lights up."""
    long = [pause for pause in pauses if len(pause) >= _SHORTEST_SECONDS * dataset.fps]
    if len(long) < max(_MIN_EPISODES, _MAJORITY * len(pauses)):
        return False
    # Only their second halves count: in the first, objects may settle and a person may leave the scene.
    halves = [pause[len(pause) // 2 :] for pause in long]
    objects = np.delete(dataset.present_state, list(dataset.space.drives.values()), axis=1)
    before = objects[[half[0] for half in halves]]
    after = objects[[half[-1] for half in halves]]
    if dataset.space.drives and (after.std(axis=0) < _CUE_SCATTER * np.median(np.abs(after - before), axis=0)).any():
        return True
    return sum(shows_a_change(dataset, half, is_arm_still=True) for half in halves) >= _MAJORITY * len(pauses)
