"""The ways in which a scene differs from one day to the next. None of them affects the physics."""

from dataclasses import dataclass

import mujoco
import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]
_SENSOR_NOISE = 1.5  # in levels of 255


@dataclass(frozen=True)
class SceneVariation:
    """The sizes of the changes. Each episode samples its changes from them."""

    exposure: float = 0.04  # the largest share by which images are brighter or darker
    tint: float = 0.015  # the same, for each colour channel
    lamp_degrees: float = 0
    bump_degrees: float = 0  # a fixed camera also shifts by 5 mm for each degree
    n_objects: int = 0
    has_cloth: bool = False


VARIATIONS = {
    "home": SceneVariation(),
    "light": SceneVariation(exposure=0.3, tint=0.08, lamp_degrees=25),
    "bump": SceneVariation(bump_degrees=1.5),
    "clutter": SceneVariation(n_objects=3),
    "cloth": SceneVariation(has_cloth=True),
    "tomorrow": SceneVariation(exposure=0.15, tint=0.04, lamp_degrees=10, bump_degrees=0.5, n_objects=1),
}


class SampledScene:
    """One episode's sample of a scene variation. `free_places` are (x, y) on the table that the task does not use."""

    def __init__(
        self, variation: SceneVariation, random: np.random.Generator, free_places: list[tuple[float, float]]
    ) -> None:
        self._random = random
        # At least half of the variation's change, so that no episode looks like the unchanged scene.
        shares = random.uniform(0.5, 1, 4) * random.choice([-1, 1], 4)
        self._gains = ((1 + variation.exposure * shares[0]) * (1 + variation.tint * shares[1:])).astype(np.float32)
        axes = random.normal(size=(3, 3))
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        self._lamp_turn = _turn(axes[0], variation.lamp_degrees)
        self._camera_turn = _turn(axes[1], variation.bump_degrees)
        self._camera_slide = 0.005 * variation.bump_degrees * axes[2]
        self._cloth = (*random.uniform(0.15, 0.55, 3), 1) if variation.has_cloth else None
        self._objects = [self._object(place) for place in random.permutation(free_places)[: variation.n_objects]]

    def _object(self, place: NDArray[np.float64]) -> dict[str, object]:
        random = self._random
        return {
            "type": mujoco.mjtGeom.mjGEOM_BOX if random.random() < 0.5 else mujoco.mjtGeom.mjGEOM_CYLINDER,
            "size": random.uniform(0.02, 0.045, 3),
            "pos": np.append(place + random.uniform(-0.03, 0.03, 2), 0.02),
            "mat": np.eye(3).ravel(),
            "rgba": np.append(random.random(3), 1).astype(np.float32),
        }

    def apply_to(self, scene: mujoco.MjvScene, model: mujoco.MjModel, is_fixed_camera: bool) -> None:
        for lamp in scene.lights[: scene.nlight]:
            lamp.dir = self._lamp_turn @ lamp.dir
        if is_fixed_camera:
            for eye in scene.camera:
                eye.pos = eye.pos + self._camera_slide
                eye.forward = self._camera_turn @ eye.forward
                eye.up = self._camera_turn @ eye.up
        if self._cloth:
            for geom in scene.geoms[: scene.ngeom]:
                is_solid = geom.objtype == mujoco.mjtObj.mjOBJ_GEOM
                if is_solid and "table" in model.body(model.geom_bodyid[geom.objid]).name:
                    geom.matid = -1
                    geom.rgba = self._cloth
        for geom_settings in self._objects:
            mujoco.mjv_initGeom(scene.geoms[scene.ngeom], **geom_settings)
            scene.ngeom += 1

    def add_camera_effects(self, image: Image) -> Image:
        levels = image * self._gains + _SENSOR_NOISE * self._random.standard_normal(image.shape, np.float32)
        return np.asarray(np.rint(levels).clip(0, 255), np.uint8)


def _turn(axis: NDArray[np.float64], degrees: float) -> NDArray[np.float64]:
    quaternion = np.zeros(4)
    matrix = np.zeros(9)
    mujoco.mju_axisAngle2Quat(quaternion, axis, np.radians(degrees))
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix.reshape(3, 3)
