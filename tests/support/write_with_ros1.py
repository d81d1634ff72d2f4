"""Run by the system's Python: writes the episode of test_bags.py with ROS 1's own library."""

import sys
from pathlib import Path

import genpy
import rosbag
from sensor_msgs.msg import Image, JointState


def write(bag, topic, milliseconds, message):
    message.header.stamp = genpy.Time(1_700_000_000, 10**6 * milliseconds)
    bag.write(topic, message, message.header.stamp)


with rosbag.Bag(sys.argv[1], "w", compression=sys.argv[2]) as bag:
    names = ["pan", "lift", "gripper"]
    for time in range(0, 2000, 20):
        write(bag, "joint_states", time, JointState(name=names, position=[time / 1000 + n for n in (0, 10, 20)]))
    for step in range(20):
        command = JointState(name=names, position=[step / 10 + n for n in (1, 11, 21)])
        write(bag, "/leader/joint_states", 100 * step + 10, command)
        picture = Image(height=32, width=48, encoding="rgb8", step=144, data=Path(f"{step}.rgb").read_bytes())
        write(bag, "/front/color/image_raw", 100 * step, picture)
