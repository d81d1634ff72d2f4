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
# The node publishes next states under its own name, since the bags have no topic for them.
_OWN_PREFIX = "~/"
_SLOWEST_CAMERA = 1.0

_COMMAND = re.compile(r"command|cmd|target|goal|desired|setpoint|leader|master|teleop|reference|action|joint_traj")
_NEVER_A_COMMAND = re.compile(r"broadcaster/|/_action/|transition_event|/(controller_)?state$|/status$")
_LEADER = re.compile("leader|master")
_GRIPPER = re.compile("grip|jaw|finger|claw|hand")
_TRANSPORTS = ("compressed", "compressedDepth")
_IMAGE_WORDS = re.compile(r"compressed(Depth)?|image(_\w+)?|colou?r|rgb")


class Roles(NamedTuple):
    """Each by the policy's key."""

    states: dict[str, Topic]
    actions: dict[str, Topic]
    cameras: dict[str, Topic]
    next_state_of: dict[str, str]  # by the topic of an action that is a next state, that state's key


def is_next_state(topic: Topic) -> bool:
    return topic.topic.startswith(_OWN_PREFIX)


def _slug(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")


def _camera_key(topic: str) -> str:
    parts = [part for part in topic.split("/") if part and not _IMAGE_WORDS.fullmatch(part)]
    name = _slug("_".join(dict.fromkeys(parts))) or "camera"
    return f"observation.images.{name}" + ("_depth" if is_named_depth(topic) and not is_named_depth(name) else "")


def _ambiguity(overview: Overview, flag: str, what: str, candidates: list[str], *others: str) -> UsageError:
    flags = [as_flag(f"dataset.{flag}", [topic]) for topic in [*candidates, *others]]
    return UsageError(
        f"In {overview.name}, it is not clear which of {', '.join(candidates)} holds {what}. Pass one of these, or "
        f"list several topics in one flag: {'  '.join(flags)}"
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
    types = {topic: kind for topic, kind in overview.types.items() if kind not in (*messages.IMAGES, messages.WRENCH)}
    named = [t for t, kind in types.items() if kind == messages.TRAJECTORY or _COMMAND.search(t.lower())]
    named = [topic for topic in named if not _NEVER_A_COMMAND.search(topic)]
    if rare := [topic for topic in named if topic not in overview.common]:
        overview.warn(f"{', '.join(rare)} may hold commands, but is not used: half of the bags or more lack it.")
    readable = [topic for topic in named if topic in overview.common and types[topic] in messages.USUAL_FIELDS]
    # Another message may hold a command too, such as a gripper's. Leaving it out silently would lose that joint.
    unknown = [f"{t}.FIELD" for t in named if t not in readable + rare and (not readable or _GRIPPER.search(t))]
    if not readable:
        unknown += [t for t in overview.common if types.get(t) in (messages.ARRAY, *messages.TWISTS)]
        unknown += [f"{t}.reference.positions" for t in overview.common if t.endswith("/controller_state")]
    leaders = [topic for topic in readable if _LEADER.search(topic)]
    # A pose that is called a target may just as well be a detected object's.
    poses = [topic for topic in overview.common if types.get(topic) == messages.POSE]
    is_doubtful = 0 < len(leaders) < len(readable) or (poses and set(poses) <= set(readable))
    if unknown or is_doubtful or not _are_separate_parts(overview, readable):
        raise _ambiguity(overview, "action_keys", "the commands", readable + unknown, NEXT_STATE)
    if readable and all(map(_GRIPPER.search, readable)):
        raise UsageError(
            f"The only commands in {overview.name} seem to be a gripper's. If the arm was guided by hand, pass "
            f"{as_flag('dataset.action_keys', [NEXT_STATE, *readable])}. If there is no arm, pass "
            f"{as_flag('dataset.action_keys', readable)}."
        )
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
    images = [topic for topic in images if overview.rate(topic) >= _SLOWEST_CAMERA]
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
    return topic.topic if is_next_state(topic) else f"{topic.topic}.{topic.field}".rstrip(".")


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


def _next_states(states: dict[str, Topic]) -> dict[str, tuple[str, Topic]]:
    """By the topic that the node would publish on: the state's key and the action. A gripper has its own topic."""
    moved = {key: state for key, state in states.items() if state.field in ("position", "pose")}
    found = {}
    for key, state in moved.items():
        for part, is_gripper in (("command", False), ("gripper_command", True)):
            topic = _OWN_PREFIX + part + (state.topic if len(moved) > 1 else "")
            action = replace(
                state, topic=topic, names=[n for n in state.names if bool(_GRIPPER.search(n)) == is_gripper]
            )
            if state.type == messages.JOINT_STATE:
                action = replace(action, type=messages.TRAJECTORY, field="positions")
            if action.names:
                found[topic] = key, action
    return found


def _with_next_states(commands: list[str], next_states: list[str]) -> list[str]:
    """`commands`, with the topics of the next states in place of that word."""
    others = [source for source in commands if source != NEXT_STATE]
    if not next_states:
        raise UsageError("The next state needs joint positions or a pose. Name them with --dataset.state_keys.")
    if any(map(_GRIPPER.search, others)):
        next_states = [topic for topic in next_states if not topic.startswith(f"{_OWN_PREFIX}gripper")]
    return next_states + others


def choose_roles(overview: Overview, config: DatasetConfig, policy: Features | None) -> Roles:
    """A flag may name topics, or the keys by which a policy knows them."""
    known = policy.topics if policy else {}
    made: dict[str, Topic] = {}

    def sources(flag: str, given: list[str] | None, usual: Callable[[], list[str]]) -> dict[str, str]:
        if given is not None and all(key in known for key in given):
            return {key: _as_given(known[key]) for key in given}
        if given is not None and all(key.startswith("/") or key == NEXT_STATE for key in given):
            return dict(zip(_keys_for(flag, given), given, strict=True))
        found = usual()
        by_key = dict(zip(_keys_for(flag, found), found, strict=True))
        return by_key if given is None else {key: by_key.get(key, key) for key in given}

    def read(flag: str, chosen: dict[str, str]) -> dict[str, Topic]:
        topics = {key: made.get(source) or overview.source(source, flag) for key, source in chosen.items()}
        # A trained policy keeps its joints and their order.
        return {key: replace(topic, names=known[key].names) if key in known else topic for key, topic in topics.items()}

    commands = sources("action_keys", config.action_keys or None, lambda: _commands(overview))
    states = read(
        "state_keys", sources("state_keys", config.state_keys, lambda: _states(overview, [*commands.values()]))
    )
    cameras = read("camera_keys", sources("camera_keys", config.camera_keys, lambda: _cameras(overview)))
    if not (states or cameras):
        raise UsageError(f"{overview.name} gives the policy no input. Its topics are: {', '.join(overview.topics)}.")
    next_states = _next_states(states)
    made |= {topic: action for topic, (_, action) in next_states.items()}
    if NEXT_STATE in commands.values():
        expanded = _with_next_states([*commands.values()], list(made))
        commands = dict(zip(_keys_for("action_keys", expanded), expanded, strict=True))
    return Roles(states, read("action_keys", commands), cameras, {t: key for t, (key, _) in next_states.items()})


def with_wrenches(overview: Overview, roles: Roles) -> list[str]:
    """The `state_keys` that add the unused force sensors. Empty if there are none."""
    used = list(map(_as_given, roles.states.values()))
    wrenches = [t for t in overview.common if overview.types[t] == messages.WRENCH and not _COMMAND.search(t.lower())]
    return used + wrenches if wrenches and used else []
