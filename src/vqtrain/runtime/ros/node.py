"""A ROS 2 node that runs a policy on the topics that it was trained on."""

import contextlib
import functools
import signal
import time
from collections import defaultdict
from typing import Any

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from numpy.typing import NDArray
from rclpy.qos import qos_profile_sensor_data
from rclpy.signals import SignalHandlerOptions
from std_srvs.srv import Trigger

from ..controller import Controller
from ..inputs import CAPTURED_AT, TASK, BadInput
from ..spec import ASSUMED_FPS
from .messages import SLOWEST_STREAM
from .topics import Subscribed, command_message, message_class, stopping

_DIAGNOSTICS_SECONDS = 0.5
_QUEUE_DEPTH = 10
_LAST_MESSAGE_SECONDS = 0.1


class PolicyNode:
    """It publishes no command until its start service is called."""

    def __init__(self, policy: Controller) -> None:
        self._policy = policy
        spec = policy.spec
        topics = spec.get("topics")
        if not topics:
            raise BadInput(
                "This policy was not trained on bags, so its topics are unknown. Train with --dataset.root=BAGS."
            )
        self._fps = spec["fps"] or ASSUMED_FPS
        self.node = node = rclpy.create_node("vqtrain")
        node.declare_parameter("task", "")
        self._state_keys = [vector["key"] for vector in spec["states"]]
        input_keys = self._state_keys + [camera["key"] for camera in spec["cameras"]]
        if unknown := [key for key in input_keys if key not in topics]:
            raise BadInput(f"No topic gives {unknown[0]}. The node cannot run a policy that takes goals.")
        self._inputs = {key: Subscribed(topics[key]) for key in input_keys}
        self._outputs = [topic for key, topic in topics.items() if key not in input_keys]
        for subscribed in self._inputs.values():
            topic = subscribed.topic
            receive = functools.partial(self._receive, subscribed)
            node.create_subscription(message_class(topic["type"]), topic["topic"], receive, qos_profile_sensor_data)
        kinds = {topic["topic"]: message_class(topic["type"]) for topic in self._outputs}
        self._publishers = {name: node.create_publisher(kind, name, _QUEUE_DEPTH) for name, kind in kinds.items()}
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", _QUEUE_DEPTH)
        node.create_service(Trigger, "~/start", self._on_start)
        node.create_service(Trigger, "~/stop", self._on_stop)
        node.create_timer(1 / self._fps, self._control_step)
        node.create_timer(_DIAGNOSTICS_SECONDS, self._report)
        self._last_events: dict[str, list[float]] = {}
        self._is_started = False
        self._fault = ""
        self._last_action: NDArray[np.float32] | None = None
        node.get_logger().info(
            f"Ready. To begin: ros2 service call {node.get_fully_qualified_name()}/start std_srvs/srv/Trigger"
        )

    def _now(self) -> float:
        return float(self.node.get_clock().now().nanoseconds / 1e9)

    def _receive(self, subscribed: Subscribed, message: Any) -> None:
        subscribed.receive(message, self._now())

    def _staleness(self) -> str:
        return " ".join(filter(None, (subscribed.staleness(self._now()) for subscribed in self._inputs.values())))

    def _on_start(self, request: Any, response: Any) -> Any:
        self.stop()
        response.message = self._staleness()
        response.success = self._is_started = not response.message
        if self._is_started:
            self._policy.reset()
            for subscribed in self._inputs.values():
                subscribed.restart()
        return response

    def _on_stop(self, request: Any, response: Any) -> Any:
        self.stop()
        self._policy.reset()
        response.success = True
        return response

    def stop(self) -> None:
        self._hold()
        self._is_started = False
        self._fault = ""
        self._last_action = None
        self._last_events = {}

    def _hold(self) -> None:
        """Repeats the last positions, and sets every velocity to zero."""
        if self._last_action is not None:
            pairs = zip(self._split(self._last_action), self._split(self._policy.hold(self._last_action)), strict=True)
            self._publish([stopping(topic, *pair) for topic, pair in zip(self._outputs, pairs, strict=True)])

    def _observation(self) -> dict[str, Any]:
        observation: dict[str, Any] = {key: s.value(self._policy.needs_images) for key, s in self._inputs.items()}
        age = self._inputs[self._state_keys[0]].extra_age(self._now()) if self._state_keys else 0
        return observation | {TASK: self.node.get_parameter("task").value, CAPTURED_AT: time.time() - age}

    def _control_step(self) -> None:
        if not self._is_started:
            return
        try:
            if staleness := self._staleness():
                raise BadInput(staleness)
            self._last_action = self._policy.select_action(self._observation())
        except ValueError as error:
            if not self._fault:
                self.node.get_logger().error(f"Holding still. {error}")
            self._fault = str(error)
            self._hold()
            return
        self._fault = ""
        self._publish(self._split(self._last_action))

    def _split(self, action: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        return np.split(action, np.cumsum([len(topic["names"]) for topic in self._outputs])[:-1])

    def _publish(self, commands: list[NDArray[np.float32]]) -> None:
        by_topic = defaultdict(list)
        for topic, values in zip(self._outputs, commands, strict=True):
            by_topic[topic["topic"]].append((topic, values))
        stamp = self.node.get_clock().now().to_msg()
        for name, outputs in by_topic.items():
            numbers = np.concatenate([values for _, values in outputs]).tolist()
            # An event is sent once, as it was recorded. Each repeat would begin its move again.
            if outputs[0][0]["rate"] > SLOWEST_STREAM or numbers != self._last_events.get(name):
                self._publishers[name].publish(command_message(outputs, stamp, self._fps))
            self._last_events[name] = numbers

    def _condition(self) -> tuple[Any, str]:
        status = self._policy.status
        if not self._is_started:
            return DiagnosticStatus.OK, f"Stopped. {self._staleness()}".strip()
        if self._fault:
            return DiagnosticStatus.ERROR, f"Holding still. {self._fault}"
        if status.is_lost:
            return DiagnosticStatus.WARN, f"Lost. {status.reason}"
        return DiagnosticStatus.OK, "Finished." if status.is_finished else "Running."

    def _report(self) -> None:
        level, text = self._condition()
        values = [KeyValue(key=name, value=str(value)) for name, value in vars(self._policy.status).items()]
        report = DiagnosticArray()
        report.header.stamp = self.node.get_clock().now().to_msg()
        report.status = [DiagnosticStatus(level=level, name=self.node.get_name(), message=text, values=values)]
        self._diagnostics.publish(report)


def run_node(policy: Controller, ros_arguments: list[str]) -> None:
    """Until Ctrl+C or SIGTERM. `ros_arguments` begin with --ros-args."""
    # ROS's own handlers would shut it down before the robot is told to stop.
    rclpy.init(args=["vqtrain", *ros_arguments], signal_handler_options=SignalHandlerOptions.NO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        running = PolicyNode(policy)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                while True:  # With a timeout, so that Python sees a signal even while a simulator's clock stands.
                    rclpy.spin_once(running.node, timeout_sec=_DIAGNOSTICS_SECONDS)
        finally:
            running.stop()
            time.sleep(_LAST_MESSAGE_SECONDS)
            running.node.destroy_node()
    finally:
        rclpy.shutdown()
