"""Bags written with the rosbags library. A message is given as (seconds, topic, type, fields)."""

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from rosbags.typesys.base import Nodetype

from support import arm

START = 1_700_000_000
STORES = {1: get_typestore(Stores.ROS1_NOETIC), 2: get_typestore(Stores.ROS2_JAZZY)}
JOINT_STATE, TRAJECTORY = "sensor_msgs/msg/JointState", "trajectory_msgs/msg/JointTrajectory"


def time_of(seconds):
    return dict(zip(("sec", "nanosec"), divmod(round(1e9 * seconds), 10**9), strict=True))


def build(store, kind, fields):
    """What is not given is zero or empty."""

    def value(node, details, given):
        if node == Nodetype.NAME:
            return build(store, details, given or {})
        if node == Nodetype.BASE:
            return given if given is not None else "" if details[0] == "string" else 0
        (inner, of), length = details
        items = given if given is not None else [None] * (length if node == Nodetype.ARRAY else 0)
        if inner == Nodetype.BASE and of[0] != "string":
            return np.array([item or 0 for item in items] if isinstance(items, list) else items, of[0])
        return [value(inner, of, item) for item in items]

    return store.types[kind](**{name: value(*node, fields.get(name)) for name, node in store.fielddefs[kind][1]})


def write_bag(path, messages, form="mcap", stamps=lambda seconds: START + seconds):
    """`form` is mcap, sqlite3 or ros1, with `+file` or `+message` for compression."""
    storage, _, compression = form.partition("+")
    store = STORES[1 if storage == "ros1" else 2]
    path.parent.mkdir(parents=True, exist_ok=True)
    if storage == "ros1":
        writer, serialize = rosbag1.Writer(path.with_suffix(".bag")), store.serialize_ros1
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
        serialize = store.serialize_cdr
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression.upper()], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for seconds, topic, kind, fields in sorted(messages, key=lambda message: message[0]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=store)
            message = build(store, kind, {"header": {"stamp": time_of(stamps(seconds))}} | fields)
            writer.write(connections[topic], START * 10**9 + round(1e9 * seconds), serialize(message, kind))
    return path.parent


def joints(seconds, topic, **positions):
    return seconds, topic, JOINT_STATE, {"name": list(positions), "position": list(positions.values())}


def trajectory(seconds, topic, names, *points):
    points = [{"time_from_start": time_of(delay), "positions": list(positions)} for delay, positions in points]
    return seconds, topic, TRAJECTORY, {"joint_names": names, "points": points}


def image(seconds, topic, pixels, encoding="rgb8"):
    content = np.frombuffer(pixels.tobytes(), np.uint8)
    fields = {"height": len(pixels), "width": pixels.shape[1], "encoding": encoding, "data": content}
    return seconds, topic, "sensor_msgs/msg/Image", fields | {"step": len(content) // len(pixels)}


def write_reaching_bags(root, n_episodes=10):
    """The arm of `arm.py` always reaches for the same goal, at 10 Hz, and a camera shows a lamp."""
    random = np.random.default_rng(0)
    lamp = np.full((32, 48, 3), 90, np.uint8)
    lamp[8:20, 10:30] = (220, 180, 40)
    for episode in range(n_episodes):
        state = start = arm.HOME + random.uniform(-2, 2, 3)
        done = np.concatenate([np.linspace(0, 1, 30), np.ones(8)])[:, None]
        messages = []
        for step, target in enumerate(start + (arm.goals(1, 0)[0] - start) * done**2 * (3 - 2 * done)):
            messages.append(joints(step / 10, "/joint_states", **dict(zip(arm.JOINTS, state, strict=True))))
            messages.append(image(step / 10, "/front/image_raw", lamp))
            messages.append(trajectory(step / 10 + 0.01, "/arm_controller/joint_trajectory", arm.JOINTS, (0.1, target)))
            state = state + arm.LAG * (target - state)
        write_bag(root / f"episode_{episode}", messages)
    return root
