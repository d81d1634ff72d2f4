"""Run with ROS: a simulated arm with its own clock, which starts a policy's node, and prints what it got as JSON.

Its topics are under /robot, so the node must be remapped. Each phase waits for a result, and never for a time.
"""

import json
import time

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import qos_profile_sensor_data
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory

rclpy.init()
node = rclpy.create_node("arm")
pose = {"wrist": -20.0, "pan": 0.0, "lift": 40.0}
commands, reports, seconds = [], [], 0.0
lamp = np.full((32, 48, 3), 90, np.uint8)
lamp[8:20, 10:30] = (220, 180, 40)
clock = node.create_publisher(Clock, "/clock", 10)
joints = node.create_publisher(JointState, "/robot/joint_states", qos_profile_sensor_data)
camera = node.create_publisher(Image, "/front/image_raw", qos_profile_sensor_data)
node.create_subscription(JointTrajectory, "/arm_controller/joint_trajectory", commands.append, 100)
node.create_subscription(DiagnosticArray, "/diagnostics", lambda report: reports.append(report.status[0].message), 100)
services = {name: node.create_client(Trigger, f"/vqtrain/{name}") for name in ("start", "stop")}
deadline = time.monotonic() + 200


def run_until(is_done, has_camera=True):
    """Half a control step at a time."""
    global seconds
    while not is_done():
        assert time.monotonic() < deadline, (reports[-3:], pose)
        seconds += 0.05
        stamp = Time(seconds=seconds).to_msg()
        clock.publish(Clock(clock=stamp))
        if commands:
            for name, target in zip(commands[-1].joint_names, commands[-1].points[0].positions, strict=True):
                pose[name] += 0.225 * (target - pose[name])
        for name, position in pose.items():  # Each joint publishes alone.
            state = JointState(name=[name], position=[position])
            state.header.stamp = stamp
            joints.publish(state)
        if has_camera:
            lamp[0, 0] += 1
            camera.publish(Image(height=32, width=48, encoding="rgb8", step=144, data=lamp.tobytes()))
        until = time.monotonic() + 0.04
        while time.monotonic() < until:
            rclpy.spin_once(node, timeout_sec=0.01)


def wait_for_report(is_wanted, n=1, has_camera=True):
    reports.clear()
    run_until(lambda: sum(map(is_wanted, reports)) >= n, has_camera)
    return reports[-1]


def call(name, has_camera=True):
    run_until(services[name].service_is_ready, has_camera)
    answer = services[name].call_async(Trigger.Request())
    run_until(answer.done, has_camera)
    return [answer.result().success, answer.result().message]


found = {"start without a camera": call("start", has_camera=False)}
wait_for_report("Stopped.".__eq__, n=2)
found["commands before the start"] = len(commands)
run_until(lambda: call("start")[0])
run_until(lambda: pose["pan"] > 10)
found["without the camera"] = wait_for_report(lambda text: "Holding" in text, has_camera=False)
n_before = len(commands)
run_until(lambda: len(commands) > n_before + 5, has_camera=False)
found["targets while stale"] = len({tuple(command.points[0].positions) for command in commands[n_before:]})
wait_for_report("Finished.".__eq__)
found["pose"] = pose
found["lead"] = commands[-1].points[0].time_from_start.nanosec
call("stop")
wait_for_report(lambda text: text.startswith("Stopped"))
n_before = len(commands)
wait_for_report(lambda text: text.startswith("Stopped"), n=2)
found["commands after the stop"] = len(commands) - n_before
print(json.dumps(found))
