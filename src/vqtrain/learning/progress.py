"""How far through its task each demonstrated timestep is."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning.curriculum import Curriculum
from vqtrain.learning.pauses import leading_pauses


def progress_labels(curriculum: Curriculum) -> NDArray[np.float32]:
    """Each timestep's share of its episode's movement that is done. NaN in corrections, which are partial episodes."""
    dataset = curriculum.split.dataset
    labels = np.full(len(dataset.actions), np.nan, np.float32)
    whole = list(filter(dataset.is_whole, dataset.episodes))
    for episode, rest in zip(whole, leading_pauses(dataset, [dataset.episodes[e][::-1] for e in whole]), strict=True):
        timesteps = dataset.episodes[episode]
        first = curriculum.stretches[episode][0].start
        labels[timesteps] = np.interp(timesteps, [first, max(first + 1, timesteps[-1] - rest)], [0, 1])
    return labels
