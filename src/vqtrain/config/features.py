"""What a policy reads and writes: found in the data, then saved with the policy."""

from dataclasses import dataclass, field, replace
from typing import Literal

import draccus

from vqtrain.config.policy import PolicyConfig
from vqtrain.errors import UsageError
from vqtrain.runtime.action_space import ActionSpace, Joint, Position, joint_from_json
from vqtrain.runtime.inputs import GOAL

_DEFAULT_CROP_SHARE = 7 / 8
_MAX_ENLARGEMENT = 2

Size = tuple[int, int]
"""Height, then width."""
Mount = Literal["fixed", "moving"]

draccus.decode.register(Joint, joint_from_json)


@dataclass(frozen=True)
class Vector:
    key: str
    names: list[str]

    @classmethod
    def unnamed(cls, key: str, width: int) -> "Vector":
        return cls(key, [f"{key}[{column}]" for column in range(width)])

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def is_named(self) -> bool:
        return self != Vector.unnamed(self.key, self.width)


@dataclass(frozen=True)
class InputSize:
    """The longer side, in pixels, of the images that an encoder wants unless the user gives a size."""

    largest: int = 128
    smallest: int = 0  # A smaller image is enlarged to this, if that at most doubles it.


# The default encoder's map has one cell for every eight pixels, which is too coarse for a small image.
DEFAULT_INPUT_SIZE = InputSize(largest=192, smallest=144)


@dataclass(frozen=True)
class Camera:
    key: str
    recorded: Size
    resized: Size
    cropped: Size
    # For a depth camera, the distances that become levels 1 and 255, in the dataset's units.
    depth_range: tuple[float, float] | None = None
    # None until a run has inspected the images, and in a policy of format 1 or 2.
    mount: Mount | None = None

    @classmethod
    def sized_for(
        cls, key: str, recorded: Size, config: PolicyConfig, wanted: InputSize = DEFAULT_INPUT_SIZE
    ) -> "Camera":
        """Compute the resize and the crop for a camera of the given size."""
        crop = config.crop_shape
        # A crop in pixels means the camera's own pixels, as in LeRobot, unless a size is asked for too.
        longest = config.image_size or (wanted.largest if crop in ("auto", None) else max(recorded))
        resized = _scaled(recorded, min(1, longest / max(recorded)))
        if crop is None or crop == "auto":
            factor = wanted.smallest / max(recorded)
            if not config.image_size and 1 < factor <= _MAX_ENLARGEMENT:
                resized = _scaled(recorded, factor)
            return cls(key, recorded, resized, _scaled(resized, _DEFAULT_CROP_SHARE if crop else 1))
        if crop[0] > resized[0] or crop[1] > resized[1]:
            raise UsageError(
                f"--policy.crop_shape={list(crop)} does not fit in {key}'s {resized[0]}x{resized[1]} images. "
                "Give a smaller crop, or --policy.crop_shape=auto."
            )
        return cls(key, recorded, resized, (crop[0], crop[1]))

    @property
    def visible_share(self) -> float:
        return self.cropped[0] * self.cropped[1] / (self.resized[0] * self.resized[1])

    @property
    def centre_crop(self) -> tuple[slice, slice]:
        top, left = (round((whole - part) / 2) for whole, part in zip(self.resized, self.cropped, strict=True))
        return slice(top, top + self.cropped[0]), slice(left, left + self.cropped[1])


def _scaled(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


@dataclass(frozen=True)
class CameraRecord:
    """What a camera showed in training. `runtime/spec.py` describes the fields, as it does those of `Motion`."""

    lines: str
    least_match: float
    least_contrast: float
    still_travel: float
    excused: list[str]


@dataclass(frozen=True)
class Motion:
    columns: list[int]
    units: list[float]
    tasks: list[int]
    samples: str


@dataclass(frozen=True)
class Demonstrated:
    """What the demonstrations were like, for detecting unfamiliar input."""

    # Per state column:
    lowest: list[float]
    highest: list[float]
    sizes: list[list[float]]  # per state vector, its smallest, usual and largest length
    first_views: list[list[int]]  # per camera, a thumbnail of how episodes begin
    starts: list[list[float]] = field(default_factory=list)  # the lowest and the highest first state
    cameras: list[CameraRecord] = field(default_factory=list)
    motion: Motion | None = None
    final_grips: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class Topic:
    """`runtime/spec.py` describes the fields."""

    topic: str
    type: str
    field: str
    names: list[str]
    rate: float
    age: float | None = None
    frame: str = ""
    lead: float = 0.0


@dataclass(frozen=True)
class Features:
    states: list[Vector]
    cameras: list[Camera]
    actions: list[Vector]
    # Per action column, the column of the joined state that it is predicted relative to.
    anchors: list[int | None]
    fps: float | None
    demonstrated: Demonstrated | None = None
    # The sentences of the tasks. Even a single one is kept, for fine-tunes.
    tasks: list[str] = field(default_factory=list)
    space: ActionSpace = field(default_factory=ActionSpace)
    # Digests of all episodes that the policy has learned from, and of those that its own run added.
    episodes: list[str] = field(default_factory=list)
    new_episodes: list[str] = field(default_factory=list)
    # Those of them that it was never trained on. None if the policy does not record this, as with `left_out`.
    held_out: list[str] | None = None
    # A digest of each episode that the flags of its runs left out.
    left_out: list[str] | None = None
    # The action columns that are learned as the path which they add up to.
    summed_actions: list[int] = field(default_factory=list)
    # The action columns whose grasps and releases mark waypoints. Empty for a policy that predicts none.
    grippers: list[int] = field(default_factory=list)
    # By action column, the state column of each joint in a waypoint.
    waypoint_joints: dict[int, int] = field(default_factory=dict)
    # For a policy that was trained on ROS bags, the source of each input and action.
    topics: dict[str, Topic] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.space.joints:  # Without the data, only the anchors are known.
            joints = [Joint() if anchor is None else Position(state=anchor) for anchor in self.anchors]
            object.__setattr__(self, "space", ActionSpace(joints))

    @property
    def takes_task(self) -> bool:
        return len(self.tasks) > 1

    @property
    def without_goals(self) -> "Features":
        """Goals are ordinary states and cameras, listed after those that show the present."""
        goals = {GOAL + key for key in self.input_keys}
        states = [vector for vector in self.states if vector.key not in goals]
        return replace(self, states=states, cameras=[camera for camera in self.cameras if camera.key not in goals])

    @property
    def state_names(self) -> list[str]:
        return [name for vector in self.states for name in vector.names]

    @property
    def action_names(self) -> list[str]:
        return [name for vector in self.actions for name in vector.names]

    @property
    def input_keys(self) -> list[str]:
        return [vector.key for vector in self.states] + [camera.key for camera in self.cameras]

    @property
    def is_robot_state(self) -> list[bool]:
        """Per state column, whether it belongs to a vector that the actions move, rather than to an object."""
        driven = set(self.space.drives.values())
        vectors = [self.state_columns(vector.key) for vector in self.states]
        return [not driven.isdisjoint(columns) for columns in vectors for _ in columns]

    def state_columns(self, key: str) -> range:
        """The columns of one state vector in the joined state."""
        start = 0
        for vector in self.states:
            if vector.key == key:
                return range(start, start + vector.width)
            start += vector.width
        known = ", ".join(vector.key for vector in self.states) or "none"
        raise UsageError(f"--policy.relative_states names {key}, which is not among the states ({known}).")
