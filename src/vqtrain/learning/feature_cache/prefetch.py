"""Encodes the next round's images on spare cores, while the training steps use this round's."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor

from torch import Tensor

from vqtrain.learning.feature_cache.cache import FeatureCache, Key


class Prefetch:
    """How far it gets changes no result: the groups that it leaves are encoded later, in the same way."""

    def __init__(
        self,
        groups: list[list[Key]],
        encode: Callable[[list[Key]], list[Tensor]],
        cache: FeatureCache,
        workers: Executor,
        n_workers: int,
    ) -> None:
        self.cache = cache
        self.n_groups_done = 0
        self._waiting = deque(groups)
        self._encode = encode
        self._lock = threading.Lock()
        self._running = [workers.submit(self._work) for _ in range(n_workers)]

    def _next_group(self) -> list[Key] | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def _work(self) -> None:
        while keys := self._next_group():
            features = self._encode(keys)
            with self._lock:
                self.cache.put(keys, features)
                self.n_groups_done += 1

    def stop(self) -> None:
        with self._lock:
            self._waiting.clear()
        for work in self._running:
            work.result()
