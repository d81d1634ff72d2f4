"""Whether a wait has a reason that a policy can learn: something visible happens, or it always lasts the same time."""

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.data.scenery import as_pictures, difference, relit

# Something happened if a cell of this grid changed by this many levels.
_GRID = (24, 32)
_VISIBLE_CHANGE = 40
# How far a dithering arm moves what a camera sees.
_SHAKE_IN_CELLS = {"fixed": 1, "moving": 12}
# A wait is part of the task if this share of the episodes has it.
_MOST = 0.8
_FEWEST_EPISODES = 3
_SHORTEST_SECONDS = 0.8
# Waits are the same one if their places, as shares of the episodes' paths, and their lengths agree this well.
_SAME_PLACE = 0.15
_SAME_LENGTH = 1.15
# A state column is a cue if its values at the ends of the pauses differ by at most this share of its last move.
_CUE_SCATTER = 0.3


def shows_a_change(dataset: Dataset, timesteps: range, is_arm_still: bool) -> bool:
    """Whether a camera sees something pour, or arrive: a colour where there was none like it nearby."""
    shown = np.linspace(timesteps[0], timesteps[-1], 5, dtype=int)[1:]  # Not the first row, since cameras lag.
    for camera, images in zip(dataset.cameras, dataset.images_at(shown), strict=True):
        if camera.mount == "moving" and not is_arm_still:
            continue  # It would only see its own movement.
        first, *later = F.adaptive_avg_pool2d(as_pictures(images), _GRID)
        reach = _SHAKE_IN_CELLS[camera.mount or "fixed"]
        highest, lowest = (sign * F.max_pool2d(sign * first, 2 * reach + 1, 1, reach) for sign in (1, -1))
        for picture in (relit(picture, first) for picture in later):
            if difference(picture, picture.clamp(lowest, highest)).max() > _VISIBLE_CHANGE:
                return True
    return False


def are_timed(dataset: Dataset, waits: list[range], path: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each wait, whether most episodes of its task wait as long, as far along their scaled `path` (rows, D)."""
    travelled = np.linalg.norm(np.diff(path, axis=0, prepend=path[:1]), axis=1).cumsum()
    starts = np.array([wait.start for wait in waits], int)
    lengths = np.array([len(wait) for wait in waits])
    episodes = dataset.episode_places(starts)
    ends = travelled[[[timesteps[0], timesteps[-1]] for timesteps in dataset.episodes.values()]][episodes]
    places = (travelled[starts] - ends[:, 0]) / (ends[:, 1] - ends[:, 0] + 1e-12)
    tasks = dataset.task_numbers[starts]
    is_timed = np.zeros(len(waits), bool)
    for n in np.flatnonzero(lengths >= _SHORTEST_SECONDS * dataset.fps):
        is_here = (tasks == tasks[n]) & (np.abs(places - places[n]) < _SAME_PLACE)
        # Only each episode's longest counts, or a person who often stops would match by chance.
        longest = np.zeros(len(dataset.episodes), int)
        np.maximum.at(longest, episodes[is_here], lengths[is_here])
        is_same = (
            is_here & (lengths == longest[episodes]) & (np.abs(np.log(lengths / lengths[n])) < np.log(_SAME_LENGTH))
        )
        n_episodes = len(dataset.episodes_by_task.get(int(tasks[n]), dataset.episodes))
        if len(np.unique(episodes[is_same])) >= max(_FEWEST_EPISODES, _MOST * n_episodes):
            is_timed |= is_same
    return is_timed


def end_on_a_cue(dataset: Dataset, pauses: list[range]) -> bool:
    """Whether these pauses, one at the start of each episode of a task, end when something arrives or lights up."""
    long = [pause for pause in pauses if len(pause) >= _SHORTEST_SECONDS * dataset.fps]
    if len(long) < max(_FEWEST_EPISODES, _MOST * len(pauses)):
        return False
    # Only their second halves count: in the first, objects may settle and a person may leave the scene.
    halves = [pause[len(pause) // 2 :] for pause in long]
    objects = np.delete(dataset.present_state, list(dataset.space.drives.values()), axis=1)
    before, after = (objects[[half[end] for half in halves]] for end in (0, -1))
    if dataset.space.drives and (after.std(axis=0) < _CUE_SCATTER * np.median(np.abs(after - before), axis=0)).any():
        return True
    return sum(shows_a_change(dataset, half, is_arm_still=True) for half in halves) >= _MOST * len(pauses)
