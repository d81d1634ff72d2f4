"""What the simulated arms share: their cameras, their room, and the form of their observations."""

import atexit
from abc import abstractmethod
from typing import Any, ClassVar

import gymnasium
import mujoco
import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Size
from vqtrain.evaluation.arms import MAIN_CAMERA, WRIST_CAMERA, no_opengl
from vqtrain.evaluation.arms.variations import ROOMS, Day, Frame

# Making one uploads every mesh, which takes as long as an episode. So episodes of one task share it.
_renderers: dict[tuple[str, Size, bool], mujoco.Renderer] = {}


class Arm(gymnasium.Env[Any, Any]):
    """`size` and `wrist_size` are each camera's height and width, or None to go without it.

    `effects` are shadows, reflections and smoothing. Without a `room`, every episode is drawn in the same studio.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    cameras: ClassVar[dict[str, str]]  # from an observation's name to the scene's camera
    free_places: ClassVar[list[tuple[float, float]]]
    model: mujoco.MjModel
    data: mujoco.MjData

    def __init__(
        self,
        task: str,
        size: Size | None,
        wrist_size: Size | None = None,
        effects: bool = True,
        room: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.task = task
        self.effects = effects
        self.room = room
        self.render_mode = render_mode
        sizes = {MAIN_CAMERA: size, WRIST_CAMERA: wrist_size}
        self._sizes = {name: (own[0], own[1]) for name, own in sizes.items() if own}
        # Drawing is most of a step's time. While this is false, observations repeat the last frames.
        self.is_watched = True
        self._frames: dict[str, Frame] = {}
        self._day: Day | None = None

    @abstractmethod
    def numbers(self) -> dict[str, NDArray[Any]]:
        """`agent_pos`, the simulator's own `environment_state`, and the `objects`' positions."""

    @abstractmethod
    def set_up(self, seed: int | None) -> None:
        """Put the arm and the objects where an episode begins."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.set_up(seed)
        self._day = Day(ROOMS[self.room], self.np_random, self.free_places) if self.room else None
        return self.observe(), {}

    def observe(self) -> dict[str, Any]:
        if self.is_watched:
            frames = {name: self.draw(name, size) for name, size in self._sizes.items()}
            self._frames = {name: self._day.photograph(f) for name, f in frames.items()} if self._day else frames
        return {name: values.astype(np.float32) for name, values in self.numbers().items()} | self._frames

    def render(self) -> Any:
        return self.draw(MAIN_CAMERA, (240, 320))

    def draw(self, name: str, size: Size) -> Frame:
        renderer = self._renderer(size)
        camera = mujoco.MjvCamera()
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = self.model.camera(self.cameras[name]).id
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.data, mujoco.MjvOption(), None, camera, everything, renderer.scene)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            renderer.scene.flags[flag] = self.effects
        if self._day:
            self._day.furnish(renderer.scene, self.model, is_fixed_camera=name == MAIN_CAMERA)
        return np.asarray(renderer.render())

    def _renderer(self, size: Size) -> mujoco.Renderer:
        key = (f"{type(self).__name__} {self.task}", size, self.effects)
        visual = self.model.vis
        if key not in _renderers:
            visual.global_.offheight, visual.global_.offwidth = size
            if not self.effects:
                visual.quality.offsamples = visual.quality.shadowsize = 0
            try:
                _renderers[key] = mujoco.Renderer(self.model, *size)
            except (mujoco.FatalError, ImportError, AttributeError, RuntimeError) as error:
                raise no_opengl(error) from error
            atexit.register(_renderers[key].close)
        return _renderers[key]
