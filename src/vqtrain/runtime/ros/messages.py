"""Between ROS messages and arrays. A message may come from rclpy or from the rosbags library."""

import functools
import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

JOINT_STATE = "sensor_msgs/msg/JointState"
TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
ARRAY = "std_msgs/msg/Float64MultiArray"
TWISTS = ("geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped")
POSE = "geometry_msgs/msg/PoseStamped"
WRENCH = "geometry_msgs/msg/WrenchStamped"
IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
IMAGES = (IMAGE, COMPRESSED_IMAGE)

# The fields that are read when none is named. The first that has values is used.
USUAL_FIELDS = {
    JOINT_STATE: ["position", "velocity"],
    TRAJECTORY: ["positions", "velocities"],
    ARRAY: ["data"],
    TWISTS[0]: [""],
    TWISTS[1]: ["twist"],
    POSE: ["pose"],
    WRENCH: ["wrench"],
}
# The commands of a topic that is slower than this are events, such as "close the gripper".
SLOWEST_STREAM = 4.0

# By encoding: the type of a value, the number of values in a pixel, and which of them are the colours.
_ENCODINGS: dict[str, tuple[str, int, slice]] = {
    "rgb8": ("u1", 3, np.s_[:]),
    "rgba8": ("u1", 4, np.s_[:3]),
    "bgr8": ("u1", 3, np.s_[::-1]),
    "bgra8": ("u1", 4, np.s_[2::-1]),
    "mono8": ("u1", 1, np.s_[:]),
    "8uc1": ("u1", 1, np.s_[:]),
    "mono16": ("u2", 1, np.s_[:]),
    "16uc1": ("u2", 1, np.s_[:]),
    "32fc1": ("f4", 1, np.s_[:]),
}
# The positions of the two brightnesses, U and V in each four bytes.
_YUV_ORDERS = {"yuv422": (1, 3, 0, 2), "uyvy": (1, 3, 0, 2), "yuv422_yuy2": (0, 2, 1, 3), "yuyv": (0, 2, 1, 3)}
_RGB_FROM_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.392, -0.813], [1.164, 2.017, 0]], np.float32)
_DEPTH_HEADER_BYTES = 12
_MOST_PIXELS = 2**26


def seconds_of(time: Any) -> float:
    return float(time.sec + time.nanosec / 1e9)


def stamp_of(message: Any) -> float:
    """NaN for a message without a header."""
    return seconds_of(message.header.stamp) if hasattr(message, "header") else np.nan


def _field_names(value: Any) -> list[str]:
    if hasattr(value, "get_fields_and_field_types"):
        return list(value.get_fields_and_field_types())
    # Constants are in upper case.
    return [name for name in getattr(value, "__dataclass_fields__", ()) if name.islower() and name[0] != "_"]


def _child(value: Any, name: str) -> Any:
    if name.isdecimal() and not _field_names(value):
        return value[int(name)]
    if name not in _field_names(value):
        raise ValueError(f"it has no field {name}. It has: {', '.join(_field_names(value)) or 'none'}")
    return getattr(value, name)


def _leaves(value: Any, path: str) -> dict[str, float]:
    """Every number in or below `value`, by its path."""
    if isinstance(value, bool | int | float | np.number):
        return {path: float(value)}
    if isinstance(value, str | bytes):
        return {}
    names = [name for name in _field_names(value) if name != "header"] or list(map(str, range(len(value))))
    paths = {name: f"{path}.{name}".lstrip(".") for name in names}
    return {key: number for name in names for key, number in _leaves(_child(value, name), paths[name]).items()}


def meaning_of(topic: str, kind: str, field: str) -> str | None:
    """Whether a command is a "velocity" or a "position", if its message or its topic's name says so."""
    words = (f"{topic} {field}" if kind == ARRAY else field).lower()
    if kind in TWISTS or re.search("veloc|twist|speed|_vel(?![a-z])", words):
        return "velocity"
    return "position" if re.search("position|pose", words) else None


def _by_joint(names: list[str], values: Any, field: str) -> dict[str, float]:
    if len(values) not in (0, len(names)):
        raise ValueError(f"it names {len(names)} joints, but has {len(values)} values of {field}")
    return dict(zip(names, map(float, values), strict=False))


def trajectory_points(message: Any, field: str) -> list[tuple[float, dict[str, float]]]:
    """Each point's seconds from the start, and its values by joint."""
    return [
        (seconds_of(point.time_from_start), _by_joint(message.joint_names, _child(point, field), field))
        for point in message.points
    ]


def numbers_of(message: Any, kind: str, field: str) -> dict[str, float]:
    """By joint name, or else by path in the message. Raises ValueError if the field holds no numbers."""
    if kind == JOINT_STATE and field in ("position", "velocity", "effort"):
        return _by_joint(message.name, getattr(message, field), field)
    if kind == TRAJECTORY:
        return next((values for _, values in trajectory_points(message, field)), {})
    try:
        numbers = _leaves(functools.reduce(_child, filter(None, field.split(".")), message), field)
    except (IndexError, TypeError) as error:
        raise ValueError(f"{field} is not one of its numeric fields") from error
    if not numbers and kind != ARRAY:
        raise ValueError(f"{field} holds no numbers")
    return numbers


def fill(message: Any, kind: str, field: str, numbers: dict[str, float]) -> None:
    """The inverse of `numbers_of`, for any rclpy message but a trajectory."""
    if kind == JOINT_STATE:
        message.name = list(numbers)
        setattr(message, field, list(numbers.values()))
        return
    for path, number in numbers.items():
        *above, last = path.split(".")
        holder = functools.reduce(_child, above, message)
        if last.isdecimal() and int(last) == len(holder):
            holder.append(number if getattr(holder, "typecode", "d") in "fd" else round(number))
        elif last.isdecimal():
            holder[int(last)] = number
        else:
            kind_of_number = type(getattr(holder, last))
            setattr(holder, last, number if kind_of_number is float else kind_of_number(round(number)))


def strongest(readings: NDArray[Any], zero: NDArray[Any]) -> NDArray[Any]:
    """Of each column of force `readings` (n, width), the one furthest from `zero`, so that no short contact is lost."""
    return np.asarray(readings[np.abs(readings - zero).argmax(axis=0), np.arange(readings.shape[1])])


def image_of(message: Any, kind: str) -> NDArray[Any]:
    """(H, W, channels): RGB, grey or depths. Raises ValueError if it cannot be read."""
    content = np.frombuffer(message.data, np.uint8)
    return _decompressed(content, message.format.lower()) if kind == COMPRESSED_IMAGE else _raw(content, message)


def _raw(content: NDArray[np.uint8], message: Any) -> NDArray[Any]:
    encoding = message.encoding.lower()
    if encoding not in (*_ENCODINGS, *_YUV_ORDERS):
        known = ", ".join([*_ENCODINGS, *_YUV_ORDERS])
        raise ValueError(f"its encoding is {message.encoding}. Convert it to one of {known}")
    letter, n_channels, colours = _ENCODINGS.get(encoding, ("u1", 2, np.s_[:]))
    dtype = np.dtype(letter).newbyteorder(">" if message.is_bigendian else "<")
    row_bytes = message.width * n_channels * dtype.itemsize
    if not message.height or len(content) % message.height or len(content) < message.height * row_bytes:
        raise ValueError(f"its {len(content)} bytes are not {message.height}x{message.width} pixels of {encoding}")
    rows = np.ascontiguousarray(content.reshape(message.height, -1)[:, :row_bytes])  # A row may be padded.
    if encoding in _YUV_ORDERS:
        first, second, u, v = (rows[:, index::4].astype(np.float32) for index in _YUV_ORDERS[encoding])
        brightness = np.stack([first, second], axis=-1).reshape(message.height, -1)
        yuv = np.stack([brightness - 16, u.repeat(2, axis=1) - 128, v.repeat(2, axis=1) - 128], axis=-1)
        return np.asarray((yuv @ _RGB_FROM_YUV.T).round().clip(0, 255), np.uint8)
    return rows.view(dtype).reshape(message.height, message.width, n_channels)[..., colours].astype(letter)


def _decompressed(content: NDArray[np.uint8], description: str) -> NDArray[Any]:
    from PIL import Image  # A robot without compressed images needs only NumPy.

    header = content[: _DEPTH_HEADER_BYTES if "compresseddepth" in description else 0]
    try:
        with Image.open(io.BytesIO(content[len(header) :].tobytes()), formats=("JPEG", "PNG")) as image:
            if image.height * image.width > _MOST_PIXELS:
                raise ValueError(f"it has {image.height}x{image.width} pixels")
            if not image.mode.startswith("I"):
                return np.array(image.convert("RGB"))
            values = np.array(image, np.uint16)[..., None]
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"it is not a complete JPEG or PNG ({description})") from error
    if not (len(header) and description.startswith("32fc1")):
        return values
    # Depths in metres are stored as quantized inverses.
    scale, shift = header[4:].view("<f4")
    return np.where(values > 0, scale / (values - shift), 0).astype(np.float32)
