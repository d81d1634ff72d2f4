"""The order of samples, and every other random draw, as functions of the seed and the position in the run."""

import functools
import zlib

import numpy as np
from numpy.typing import NDArray


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


class SampleOrder:
    """An endless sequence of epochs over `timesteps`, each shuffled differently."""

    def __init__(self, timesteps: NDArray[np.int64], seed: int) -> None:
        self._n_timesteps = len(timesteps)
        self._epoch = functools.lru_cache(maxsize=2)(
            lambda epoch: generator(seed, "order", epoch).permutation(timesteps)
        )

    def take(self, start: int, count: int) -> NDArray[np.int64]:
        parts = []
        while count:
            epoch, offset = divmod(start, self._n_timesteps)
            parts.append(self._epoch(epoch)[offset : offset + count])
            start += len(parts[-1])
            count -= len(parts[-1])
        return np.concatenate(parts)
