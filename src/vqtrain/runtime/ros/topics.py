"""The node's side of each topic that a policy was trained on."""

import importlib
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..inputs import BadInput
from ..spec import Topic
from . import messages

# A topic is stale after this many of its usual periods without a message, and no sooner than these seconds.
_STALE_PERIODS = 3
_STALE_SECONDS = 0.25
# It is also stale if its messages arrive this many times that late.
_LATE_FACTOR = 2
_MOST_FORCE_READINGS = 1000


def longest_silence(rate: float) -> float:
    """In seconds. After that, a topic with this usual rate is stale."""
    return max(_STALE_SECONDS, _STALE_PERIODS / max(rate, 0.1))


def message_class(kind: str) -> Any:
    package, _, name = kind.split("/")
    try:
        return getattr(importlib.import_module(f"{package}.msg"), name)
    except (ImportError, AttributeError) as error:
        raise BadInput(f"ROS does not know the message {kind}. Source the workspace that has {package}.") from error


class Subscribed:
    """The latest values of one input. Times are in seconds on the node's clock."""

    def __init__(self, topic: Topic) -> None:
        self.topic = topic
        self._patience = longest_silence(topic["rate"])
        # Each joint has its own time, because an arm and its gripper may publish separately on one topic.
        self._received = dict.fromkeys(topic["names"] or [""], -np.inf)
        self._values: dict[str, float] = {}
        self._image_message: Any = None
        self._image: NDArray[Any] | None = None
        self._forces: deque[list[float]] = deque(maxlen=_MOST_FORCE_READINGS)
        self._zero: NDArray[Any] | None = None
        self._stamp = np.nan
        self._fault = ""

    def receive(self, message: Any, now: float) -> None:
        topic = self.topic
        self._stamp = messages.stamp_of(message)
        if topic["type"] in messages.IMAGES:
            self._image_message = message
            self._received[""] = now
            return
        try:
            numbers = messages.numbers_of(message, topic["type"], topic["field"])
        except ValueError as error:
            self._fault = f": {error}"
            return
        self._values |= numbers
        self._received |= {name: now for name in numbers if name in self._received}
        if topic["type"] == messages.WRENCH:
            self._forces.append([self._values[name] for name in topic["names"]])

    def staleness(self, now: float) -> str | None:
        # A simulator's clock jumps back when it restarts.
        stale = [name for name, received in self._received.items() if abs(now - received) > self._patience]
        if not stale:
            is_late = (age := self.extra_age(now)) > _LATE_FACTOR * self._patience
            return f"By their stamps, the messages on {self.topic['topic']} are {age:.1f} s late." if is_late else None
        what = f"{', '.join(stale)} on " if len(stale) < len(self._received) else ""
        return f"No new data from {what}{self.topic['topic']}{self._fault}."

    def restart(self) -> None:
        self._forces.clear()
        self._zero = None

    def extra_age(self, now: float) -> float:
        """How much older its message is than in the recordings. 0 if the stamps cannot tell."""
        usual = self.topic["age"]
        if usual is None or not self._stamp > 0:
            return 0
        return max(0, now - self._stamp - usual - 1 / max(self.topic["rate"], 1))

    def value(self, is_needed: bool) -> NDArray[Any]:
        """An image is decoded only if `is_needed`. Otherwise the last one is repeated."""
        if self.topic["type"] in messages.IMAGES:
            if self._image is None or is_needed:
                try:
                    self._image = messages.image_of(self._image_message, self.topic["type"])
                except ValueError as error:
                    raise BadInput(f"Cannot read the image on {self.topic['topic']}: {error}.") from error
            return self._image
        values = np.array([self._values[name] for name in self.topic["names"]])
        self._zero = values if self._zero is None else self._zero
        if self._forces:
            values = messages.strongest(np.array(self._forces), self._zero)
            self._forces.clear()
        return values


def stopping(topic: Topic, last: NDArray[Any], guessed: NDArray[Any]) -> NDArray[Any]:
    """The command that stops the robot. What the topic says outweighs what the policy `guessed` from the numbers."""
    meaning = messages.meaning_of(topic["topic"], topic["type"], topic["field"])
    return {"velocity": np.zeros_like(last), "position": last, None: guessed}[meaning]


def command_message(outputs: list[tuple[Topic, NDArray[Any]]], stamp: Any, fps: float) -> Any:
    """One message, with the values of every action that was recorded from its topic."""
    first = outputs[0][0]
    message = message_class(first["type"])()
    if hasattr(message, "header"):
        message.header.frame_id = first["frame"]
    if first["type"] == messages.TRAJECTORY:
        # Its stamp stays zero, which tells a controller to begin at once.
        point = message_class(f"{messages.TRAJECTORY}Point")()
        point.time_from_start.sec, point.time_from_start.nanosec = divmod(
            round(1e9 * (first["lead"] or 1 / fps)), 10**9
        )
        for topic, values in outputs:
            setattr(point, topic["field"], values.tolist())
        message.joint_names = first["names"]
        message.points = [point]
        return message
    if hasattr(message, "header"):
        message.header.stamp = stamp
    for topic, values in outputs:
        messages.fill(message, topic["type"], topic["field"], dict(zip(topic["names"], values.tolist(), strict=True)))
    return message
