"""Which topics are the states, the actions and the cameras, and what the policy calls them."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import Features, Topic
from vqtrain.data.findings import as_flag
from vqtrain.data.readers.bags.overview import Overview
from vqtrain.data.readers.selection import is_named_depth
from vqtrain.errors import UsageError
from vqtrain.runtime.ros import messages

NEXT_STATE = "next_state"
# Where the node publishes the commands of a policy that was taught without any.
NODE_TOPIC = "~/command"

_COMMAND = re.compile(r"command|cmd|target|goal|desired|setpoint|leader|master|teleop|reference|action|joint_traj")
_GRIPPER = re.compile("grip|jaw|finger|claw|hand")
_TRANSPORTS = ("compressed", "compressedDepth")
_IMAGE_WORDS = re.compile(r"compressed(Depth)?|image(_\w+)?|colou?r|rgb")


class Roles(NamedTuple):
    """Each by the policy's key."""

    states: dict[str, Topic]
    actions: dict[str, Topic]
    cameras: dict[str, Topic]


def _slug(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")


def _camera_key(topic: str) -> str:
    parts = [part for part in topic.split("/") if part and not _IMAGE_WORDS.fullmatch(part)]
    name = _slug("_".join(dict.fromkeys(parts))) or "camera"
    return f"observation.images.{name}" + ("_depth" if is_named_depth(topic) and not is_named_depth(name) else "")


def _ambiguity(overview: Overview, flag: str, what: str, candidates: list[str], *others: str) -> UsageError:
    flags = [as_flag(f"dataset.{flag}", [topic]) for topic in [*candidates, *others]]
    return UsageError(
        f"In {overview.name}, it is not clear which of {', '.join(candidates)} holds {what}. "
        f"Pass one of these, or list several in one: {'  '.join(flags)}"
    )


def _are_separate_parts(overview: Overview, topics: list[str]) -> bool:
    """Such as an arm and its gripper, or two arms. Two topics for the same part would be a choice to make."""

    def are_separate(first: str, second: str) -> bool:
        if {overview.types[first], overview.types[second]} <= {messages.JOINT_STATE, messages.TRAJECTORY}:
            is_mirrored = first.replace("left", "right") == second.replace("left", "right")
            return is_mirrored or set(overview.source(first).names).isdisjoint(overview.source(second).names)
        is_other_part = bool(_GRIPPER.search(first)) != bool(_GRIPPER.search(second))
        return is_other_part or first.replace("left", "right") == second.replace("left", "right")

    return all(itertools.starmap(are_separate, itertools.combinations(topics, 2)))


def _grippers_last(topics: list[str]) -> list[str]:
    return sorted(topics, key=lambda topic: bool(_GRIPPER.search(topic)))


def _commands(overview: Overview) -> list[str]:
    types = {topic: overview.types[topic] for topic in overview.common}
    commands = [t for t, kind in types.items() if kind == messages.TRAJECTORY or _COMMAND.search(t.lower())]
    commands = [topic for topic in commands if types[topic] not in (*messages.IMAGES, messages.WRENCH)]
    readable = [topic for topic in commands if types[topic] in messages.USUAL_FIELDS]
    # Another message may hold a command too, such as a gripper's. Leaving it out silently would lose that joint.
    unknown = [
        f"{topic}.FIELD" for topic in commands if topic not in readable and (not readable or _GRIPPER.search(topic))
    ]
    unnamed = [] if readable else [t for t, kind in types.items() if kind in (messages.ARRAY, *messages.TWISTS)]
    if unknown or unnamed or not _are_separate_parts(overview, readable):
        raise _ambiguity(overview, "action_keys", "the commands", readable + unknown + unnamed, NEXT_STATE)
    return _grippers_last(readable) or [NEXT_STATE]


def _states(overview: Overview, commands: list[str]) -> list[str]:
    command_topics = {source.partition(".")[0] for source in commands}
    others = [topic for topic in overview.common if topic not in command_topics and not _COMMAND.search(topic.lower())]
    for kind in (messages.JOINT_STATE, messages.POSE):
        if found := [topic for topic in others if overview.types[topic] == kind]:
            if not _are_separate_parts(overview, found):
                raise _ambiguity(overview, "state_keys", "the robot's state", found)
            return _grippers_last(found)
    return []


def _cameras(overview: Overview) -> list[str]:
    images = [t for t in overview.common if overview.types[t] in messages.IMAGES and not is_named_depth(t)]
    # An image and its compressed copy are one camera.
    images = [t for t in images if not (t.rpartition("/")[2] in _TRANSPORTS and t.rpartition("/")[0] in images)]
    for _, same in itertools.groupby(sorted(images, key=_camera_key), _camera_key):
        if len(candidates := list(same)) > 1:
            raise _ambiguity(overview, "camera_keys", "that camera's images", candidates)
    return images


def _keys_for(flag: str, sources: list[str]) -> list[str]:
    """LeRobot's names, so that a policy from bags fits LeRobot's tools and our simulators."""
    if flag == "camera_keys":
        keys = list(map(_camera_key, sources))
        return keys if len(set(keys)) == len(keys) else [f"observation.images.{_slug(source)}" for source in sources]
    first, prefix = ("action", "action") if flag == "action_keys" else ("observation.state", "observation")
    return [f"{prefix}.{_slug(source)}" if index else first for index, source in enumerate(sources)]


def _as_given(topic: Topic) -> str:
    return NEXT_STATE if topic.topic == NODE_TOPIC else f"{topic.topic}.{topic.field}".rstrip(".")


def fields_asked(config: DatasetConfig, policy: Features | None) -> dict[str, list[str]]:
    """By topic, the fields that the flags or the policy name."""
    given = [
        *(config.state_keys or []),
        *(config.action_keys or []),
        *map(_as_given, policy.topics.values() if policy else []),
    ]
    fields: dict[str, list[str]] = {}
    for topic, _, field in (source.partition(".") for source in sorted(set(given))):
        if topic.startswith("/") and field:
            fields.setdefault(topic, []).append(field)
    return fields


def _next_state(states: dict[str, Topic]) -> Topic:
    moved = [state for state in states.values() if state.type != messages.WRENCH]
    if not moved:
        raise UsageError("The bags have no command topic and no state. Name them with the --dataset.*_keys flags.")
    first = moved[0]
    if first.type != messages.JOINT_STATE:
        return replace(first, topic=NODE_TOPIC)
    names = [name for state in moved if (state.type, state.field) == (first.type, first.field) for name in state.names]
    return replace(first, topic=NODE_TOPIC, type=messages.TRAJECTORY, field="positions", names=names)


def choose_roles(overview: Overview, config: DatasetConfig, policy: Features | None) -> Roles:
    """A flag may name topics, or the keys by which a policy knows them."""
    known = policy.topics if policy else {}

    def sources(flag: str, given: list[str] | None, usual: Callable[[], list[str]]) -> dict[str, str]:
        if given is not None and all(key in known for key in given):
            return {key: _as_given(known[key]) for key in given}
        if given is not None and all(key.startswith("/") or key == NEXT_STATE for key in given):
            return dict(zip(_keys_for(flag, given), given, strict=True))
        found = usual()
        by_key = dict(zip(_keys_for(flag, found), found, strict=True))
        return by_key if given is None else {key: by_key.get(key, key) for key in given}

    def read(flag: str, chosen: dict[str, str]) -> dict[str, Topic]:
        topics = {key: overview.source(source, flag) for key, source in chosen.items()}
        # A trained policy keeps its joints and their order.
        return {key: replace(topic, names=known[key].names) if key in known else topic for key, topic in topics.items()}

    commands = sources("action_keys", config.action_keys or None, lambda: _commands(overview))
    states = read(
        "state_keys", sources("state_keys", config.state_keys, lambda: _states(overview, [*commands.values()]))
    )
    cameras = read("camera_keys", sources("camera_keys", config.camera_keys, lambda: _cameras(overview)))
    if not (states or cameras):
        raise UsageError(f"{overview.name} gives the policy no input. Its topics are: {', '.join(overview.topics)}.")
    if list(commands.values()) == [NEXT_STATE]:
        return Roles(states, {"action": _next_state(states)}, cameras)
    return Roles(states, read("action_keys", commands), cameras)


def with_wrenches(overview: Overview, roles: Roles) -> list[str]:
    """The `state_keys` that add the unused force sensors. Empty if there are none."""
    used = list(map(_as_given, roles.states.values()))
    wrenches = [t for t in overview.common if overview.types[t] == messages.WRENCH and not _COMMAND.search(t.lower())]
    return used + wrenches if wrenches and used else []
