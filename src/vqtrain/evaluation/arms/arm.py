"""What the simulated arms share: one camera, and the form of their observations."""

import atexit
from abc import abstractmethod
from typing import Any

import gymnasium
import mujoco
import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Size
from vqtrain.evaluation.arms import no_opengl

Frame = NDArray[np.uint8]

# Making one uploads every mesh, which takes as long as an episode. So episodes of one task share it.
_renderers: dict[tuple[str, Size, bool], mujoco.Renderer] = {}


class Arm(gymnasium.Env[Any, Any]):
    """`size` is the frames' height and width, or None for no camera. `effects` are shadows, reflections, smoothing."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    camera: str
    model: mujoco.MjModel
    data: mujoco.MjData

    def __init__(self, task: str, size: Size | None, effects: bool, render_mode: str | None) -> None:
        self.task, self.size, self.effects, self.render_mode = task, size and (size[0], size[1]), effects, render_mode
        # Drawing is most of a step's time. While this is false, observations repeat the last frame.
        self.is_watched = True
        self._frame: Frame | None = None

    @abstractmethod
    def numbers(self) -> dict[str, NDArray[Any]]:
        """`agent_pos`, the simulator's own `environment_state`, and the `objects`' positions."""

    def observe(self) -> dict[str, Any]:
        observation: dict[str, Any] = {name: values.astype(np.float32) for name, values in self.numbers().items()}
        if self.size and self.is_watched:
            self._frame = self.draw(self.size)
        return observation | ({"pixels": self._frame} if self.size else {})

    def render(self) -> Any:
        return self.draw((240, 320))

    def draw(self, size: Size) -> Frame:
        renderer, camera = self._renderer(size), mujoco.MjvCamera()
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self.model.camera(self.camera).id
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.data, mujoco.MjvOption(), None, camera, everything, renderer.scene)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            renderer.scene.flags[flag] = self.effects
        return np.asarray(renderer.render())

    def _renderer(self, size: Size) -> mujoco.Renderer:
        key, visual = (self.task, size, self.effects), self.model.vis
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
