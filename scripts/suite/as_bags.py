"""Write a chore's demonstrations as ROS 2 bags, with uneven rates and jitter: `as_bags.py DATASET FOLDER`.

The arm publishes at 100 Hz and its gripper at 50 Hz, on one topic. The cameras are late, and lose some images.
"""

import sys
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from vqtrain.evaluation.arms.so101_scene import FPS, JOINTS
from vqtrain.recorder.feed import jpeg

STORE = get_typestore(Stores.ROS2_JAZZY)
START = 1_700_000_000
JITTER, CAMERA_LATENCY, LOST_IMAGES = 0.004, 0.02, 0.03


def message(kind: str, seconds: float, *fields: object) -> object:
    stamp = STORE.types["builtin_interfaces/msg/Time"](*divmod(round(1e9 * (START + seconds)), 10**9))
    return STORE.types[kind](STORE.types["std_msgs/msg/Header"](stamp, ""), *fields)


def joint_state(seconds: float, names: list[str], positions: np.ndarray) -> object:
    return message("sensor_msgs/msg/JointState", seconds, names, positions.astype(float), np.zeros(0), np.zeros(0))


def messages_of(table: Path, videos: list[Path], random: np.random.Generator) -> list[tuple[float, str, object]]:
    columns = pq.read_table(table).to_pydict()
    states, actions = np.array(columns["observation.state"]), np.array(columns["action"])
    ticks = np.arange(len(states)) / FPS
    found = []
    for rate, joints in ((100, slice(0, 5)), (50, slice(5, 6))):
        for time in np.arange(random.random() / rate, ticks[-1], 1 / rate):
            positions = np.array([np.interp(time, ticks, column) for column in states.T[joints]])
            found.append((time, "/joint_states", joint_state(time, JOINTS[joints], positions)))
    for time, action in zip(ticks, actions, strict=True):
        found.append((time, "/joint_commands", joint_state(time, JOINTS, action)))
    for video in videos:
        topic = f"/{video.parent.name.rpartition('.')[2]}/image_raw/compressed"
        with av.open(video) as container:
            for time, frame in zip(ticks, container.decode(video=0), strict=True):
                content = np.frombuffer(jpeg(frame.to_ndarray(format="rgb24")), np.uint8)
                if random.random() > LOST_IMAGES:
                    image = message("sensor_msgs/msg/CompressedImage", time, "rgb8; jpeg compressed bgr8", content)
                    found.append((time + CAMERA_LATENCY, topic, image))
    return sorted(((time + random.exponential(JITTER), *rest) for time, *rest in found), key=lambda sent: sent[0])


def main(dataset: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    for episode, table in enumerate(sorted(dataset.glob("data/*/*.parquet"))):
        videos = sorted(dataset.glob(f"videos/*/*/{table.stem}.mp4"))
        with Writer(folder / f"episode_{episode}", version=9, storage_plugin=StoragePlugin.MCAP) as writer:
            connections = {}
            for time, topic, sent in messages_of(table, videos, np.random.default_rng(episode)):
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, sent.__msgtype__, typestore=STORE)
                writer.write(
                    connections[topic], round(1e9 * (START + time)), STORE.serialize_cdr(sent, sent.__msgtype__)
                )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
