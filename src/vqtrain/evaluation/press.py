"""A task that sight cannot solve: press on a soft surface of hidden height until a force is reached, then lift off."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

PRESS_ID = "vqtrain/Press-v0"
FPS = 30
TARGET_FORCE = 10.0  # newtons
HOME = np.array([0.1, 0.0, 0.2])  # metres

_TOLERANCE = 2.0
_HEIGHTS = (0.05, 0.12)
_STIFFNESSES = (240, 360)  # newtons per metre
_PLACES = [0.2, -0.1], [0.3, 0.1]
_RADIUS = 0.015
_LIFTED = 0.16
_SERVO_GAIN = 0.4
_NOISE = np.array([0.05, 0.05, 0.05, 0.003, 0.003, 0.003])

gymnasium.register(PRESS_ID, f"{__name__}:Press", max_episode_steps=450)


class Press(gymnasium.Env[Any, Any]):
    """An action is the tool's target position. `offset` is added to each force reading, with a random sign."""

    action_space = gymnasium.spaces.Box(-1, 1, (3,))

    def __init__(self, offset: float = 0) -> None:
        self._offset = offset

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        random = self.np_random
        self.tool = HOME + random.uniform(-0.01, 0.01, 3)
        self.place = random.uniform(*_PLACES)
        self._height = random.uniform(*_HEIGHTS)
        self._stiffness = random.uniform(*_STIFFNESSES)
        self._zero = np.append(self._offset * random.choice([-1, 1], 3), np.zeros(3))
        self._peak = 0.0
        return self._observe(), {}

    @property
    def force(self) -> float:
        return max(0.0, float(self._stiffness * (self._height - self.tool[2])))

    def _observe(self) -> dict[str, NDArray[np.float32]]:
        wrench = self._zero + self.np_random.normal(0, _NOISE)
        wrench[2] += self.force
        seen = {"agent_pos": self.tool, "environment_state": self.place, "wrench": wrench}
        return {name: values.astype(np.float32) for name, values in seen.items()}

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.tool = self.tool + _SERVO_GAIN * (action - self.tool)
        outcome = None
        if self.force > self._peak and np.linalg.norm(self.tool[:2] - self.place) > _RADIUS:
            outcome = "pressed in the wrong place"
        self._peak = max(self._peak, self.force)
        if self._peak > TARGET_FORCE + _TOLERANCE:
            outcome = "pressed too hard"
        is_success = not outcome and self._peak > TARGET_FORCE - _TOLERANCE and bool(self.tool[2] > _LIFTED)
        info = {"is_success": is_success, "outcome": outcome, "peak_force": self._peak}
        return self._observe(), float(is_success), is_success or bool(outcome), False, info
