"""Detour: reach a goal that only the camera shows, behind an obstacle that can be passed on either side.

The average of going left and going right is a crash, which is why VQ-BeT chooses among codes.
"""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

ENV_ID = "vqtrain/Detour-v0"
FPS = 10
FRAME_SIDE = 48

_OBSTACLE = np.array([0.5, 0.45])
_OBSTACLE_RADIUS = 0.15
_GOAL_RADIUS = 0.07
_AGENT_RADIUS = 0.04
_TOP_SPEED = 0.05

Point = NDArray[np.float64]
Observation = dict[str, NDArray[Any]]


def _towards(position: Point, target: Point, reach: float) -> Point:
    return position + (target - position) * min(1.0, reach / max(float(np.linalg.norm(target - position)), 1e-9))


class Detour(gymnasium.Env[Any, Any]):
    """The action is a target position in the unit square, towards which the agent moves at a limited speed."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = square = gymnasium.spaces.Box(0, 1, (2,))
        pixels = gymnasium.spaces.Box(0, 255, (FRAME_SIDE, FRAME_SIDE, 3), np.uint8)
        self.observation_space = gymnasium.spaces.Dict({"agent_pos": square, "pixels": pixels})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = np.array([self.np_random.uniform(0.47, 0.53), 0.12])
        self.goal = np.array([self.np_random.uniform(0.25, 0.75), 0.85])
        self.side = ""
        return self._observe(), {}

    def step(self, action: NDArray[np.float32]) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self.position = _towards(self.position, np.clip(action.astype(np.float64), 0, 1), _TOP_SPEED)
        if not self.side and self.position[1] > _OBSTACLE[1]:
            self.side = "left" if self.position[0] < _OBSTACLE[0] else "right"
        crashed = bool(np.linalg.norm(self.position - _OBSTACLE) < _OBSTACLE_RADIUS)
        arrived = bool(np.linalg.norm(self.position - self.goal) < _GOAL_RADIUS)
        if crashed:
            outcome = "crashed"
        elif arrived:
            outcome = f"arrived by the {self.side}"
        else:
            outcome = "timed out"
        return self._observe(), float(arrived), crashed or arrived, False, {"is_success": arrived, "outcome": outcome}

    def _observe(self) -> Observation:
        return {"agent_pos": self.position.astype(np.float32), "pixels": self._draw(FRAME_SIDE)}

    def render(self) -> Any:
        return self._draw(192)

    def _draw(self, side: int) -> NDArray[np.uint8]:
        centres = (np.arange(side) + 0.5) / side
        image = np.full((side, side, 3), 245.0)
        for (x, y), radius, colour in (
            (_OBSTACLE, _OBSTACLE_RADIUS, (90, 90, 100)),
            (self.goal, _GOAL_RADIUS, (40, 180, 80)),
            (self.position, _AGENT_RADIUS, (40, 90, 230)),
        ):
            cover = np.clip((radius - np.hypot(centres - x, centres[::-1, None] - y)) * side + 0.5, 0, 1)
            image += cover[..., None] * (colour - image)
        return image.astype(np.uint8)


def demonstrate(seed: int) -> list[tuple[Observation, NDArray[np.float32]]]:
    """One episode of a shaky demonstrator, who goes left on even seeds and right on odd ones."""
    env = Detour()
    observation, _ = env.reset(seed=seed)
    x = _OBSTACLE[0] + (1 if seed % 2 else -1) * env.np_random.uniform(0.25, 0.3)
    waypoints = [np.array([x, 0.3]), np.array([x, 0.6]), env.goal]
    steps = []
    is_over = False
    while not is_over:
        if len(waypoints) > 1 and env.position[1] > waypoints[0][1] - 0.03:
            waypoints.pop(0)
        action = _towards(env.position, waypoints[0], 0.04).astype(np.float32)
        steps.append((observation, action))
        observation, _, is_over, _, _ = env.step(action + env.np_random.normal(0, 0.008, 2).astype(np.float32))
    return steps


gymnasium.register(ENV_ID, entry_point=f"{__name__}:Detour", max_episode_steps=60)
