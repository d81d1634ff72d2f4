"""How far through its task each demonstrated timestep is."""

import numpy as np
from numpy.typing import NDArray

from vqtrain.learning.curriculum import Curriculum
from vqtrain.learning.pauses import leading_pauses


def progress_labels(curriculum: Curriculum) -> NDArray[np.float32]:
    """Per row, the share of its episode's movement that lies behind it; NaN in corrections, which are parts of one."""
    dataset = curriculum.split.dataset
    labels, whole = np.full(len(dataset.actions), np.nan, np.float32), list(filter(dataset.is_whole, dataset.episodes))
    for episode, rest in zip(whole, leading_pauses(dataset, [dataset.episodes[e][::-1] for e in whole]), strict=True):
        rows, first = dataset.episodes[episode], curriculum.stretches[episode][0].start
        labels[rows] = np.interp(rows, [first, max(first + 1, rows[-1] - rest)], [0, 1])
    return labels
