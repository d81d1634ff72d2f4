"""A simulator whose images or commands arrive late, as they do on a real robot."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np


class CommandDelay(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Until the first command arrives, the simulator gets that command: it is where the robot already is."""

    def __init__(self, env: gymnasium.Env[Any, Any], n_steps: int) -> None:
        super().__init__(env)
        self._on_the_way: deque[Any] = deque(maxlen=n_steps + 1)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._on_the_way.clear()
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        self._on_the_way.append(action)
        return self.env.step(self._on_the_way[0])


class CameraDelay:
    def __init__(self, keys: list[str], n_steps: int) -> None:
        self._keys = keys
        self._on_the_way: deque[dict[str, Any]] = deque(maxlen=n_steps + 1)

    def __call__(self, observation: dict[str, Any]) -> dict[str, Any]:
        """Call it once for each control step."""
        if self._on_the_way.maxlen == 1:
            return observation
        self._on_the_way.append({key: np.array(observation[key]) for key in self._keys})
        return observation | self._on_the_way[0]
