"""What the simulated arms share: their cameras, their scene variations, and the form of their observations."""

import atexit
from abc import abstractmethod
from typing import Any, ClassVar

import gymnasium
import mujoco
import numpy as np
from numpy.typing import NDArray

from vqtrain.config.features import Size
from vqtrain.evaluation.arms import MAIN_CAMERA, WRIST_CAMERA, no_opengl
from vqtrain.evaluation.arms.variations import VARIATIONS, Image, SampledScene

# Creating a renderer uploads every mesh, which takes as long as an episode. So the episodes of a task share one.
_renderers: dict[tuple[str, Size, bool], mujoco.Renderer] = {}


class Arm(gymnasium.Env[Any, Any]):
    """`size` and `wrist_size` are each camera's height and width, or None to leave that camera out.

    `effects` are shadows, reflections and smoothing. `room` names a scene variation. Without one, the scene's look
    never changes.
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
        self._sizes = {name: (shape[0], shape[1]) for name, shape in sizes.items() if shape}
        # Rendering takes most of a step's time. While this is false, observations repeat the last images.
        self.is_watched = True
        self._images: dict[str, Image] = {}
        self._sampled_scene: SampledScene | None = None

    @abstractmethod
    def numbers(self) -> dict[str, NDArray[Any]]:
        """`agent_pos`, the simulator's own `environment_state`, and the `objects`' positions."""

    @abstractmethod
    def set_up(self, seed: int | None) -> None:
        """Put the arm and the objects where an episode begins."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.set_up(seed)
        self._sampled_scene = (
            SampledScene(VARIATIONS[self.room], self.np_random, self.free_places) if self.room else None
        )
        return self.observe(), {}

    def observe(self) -> dict[str, Any]:
        if self.is_watched:
            images = {name: self.draw(name, size) for name, size in self._sizes.items()}
            if self._sampled_scene:
                images = {name: self._sampled_scene.add_camera_effects(image) for name, image in images.items()}
            self._images = images
        return {name: values.astype(np.float32) for name, values in self.numbers().items()} | self._images

    def render(self) -> Any:
        return self.draw(MAIN_CAMERA, (240, 320))

    def draw(self, name: str, size: Size) -> Image:
        renderer = self._renderer(size)
        camera = mujoco.MjvCamera()
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = self.model.camera(self.cameras[name]).id
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.data, mujoco.MjvOption(), None, camera, everything, renderer.scene)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            renderer.scene.flags[flag] = self.effects
        if self._sampled_scene:
            self._sampled_scene.apply_to(renderer.scene, self.model, is_fixed_camera=name == MAIN_CAMERA)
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
