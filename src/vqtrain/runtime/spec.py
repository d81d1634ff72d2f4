"""Everything that the runtime needs to know about a policy. An export stores it in policy.json."""

from typing import Any, TypedDict

# For a policy that LeRobot trained, which does not store its rate. A low guess only makes the runner more patient.
ASSUMED_FPS = 10


class VectorSpec(TypedDict):
    key: str
    names: list[str]


class CameraSpec(TypedDict):
    key: str
    recorded: list[int]  # height, then width
    resized: list[int]
    depth_range: list[float] | None
    mount: str | None


class Limits(TypedDict):
    lowest: list[float | None]
    highest: list[float | None]
    limits_range: bool
    limits_speed: bool
    n_blended: int
    summed: list[int]  # the action columns that were predicted as a path


class CameraRecord(TypedDict):
    """What a camera showed in training."""

    lines: str  # of its usual scene, packed; empty if it has too few
    least_match: float  # the lowest match of any training image with those lines
    least_contrast: float
    still_travel: float  # the share of its range that a joint may cross while the image stays the same
    excused: list[str]  # the faults that its training images seem to have, which are therefore ignored


class Motion(TypedDict):
    """Samples of how fast the demonstrations moved, and where."""

    columns: list[int]  # the J position columns
    units: list[float]  # by which each is divided
    tasks: list[int]  # of each episode
    samples: str  # packed (episodes, samples, 2 * J + 1): a pose, a direction and a speed


class Shown(TypedDict):
    """Statistics of the demonstrations' inputs."""

    lowest: list[float]
    highest: list[float]
    sizes: list[list[float]]
    first_views: list[list[int]]
    starts: list[list[float]]
    cameras: list[CameraRecord]
    motion: Motion | None
    final_grips: list[list[float]]  # for each gripper: its column, and its lowest and highest command at the end


class Topic(TypedDict):
    """The source of one input or action, for a policy that was trained on ROS bags."""

    topic: str
    type: str
    field: str
    names: list[str]  # its joints, or paths in the message. Empty for a camera
    rate: float
    age: float | None  # the usual seconds from a message's stamp to its arrival. None if the stamps are unusable
    frame: str
    lead: float  # of a trajectory with one point: its usual time from the start


class Shape(TypedDict):
    shape: list[int]


class Output(Shape):
    names: list[str]


class Spec(TypedDict):
    fps: float | None
    n_obs_steps: int
    n_frames: int
    n_action_steps: int
    memory_steps: int
    memory_stride: int
    states: list[VectorSpec]
    cameras: list[CameraSpec]
    tasks: list[str]
    noise: Shape
    output: Output
    space: dict[str, Any]  # an `ActionSpace`
    limits: Limits
    topics: dict[str, Topic]  # by key, with the actions in their order
    demonstrated: Shown | None
    # The most timesteps that a demonstration went without progress. None for a policy without a status.
    longest_stall: float | None
    end_error: float  # by how much its progress may be too high near the end
