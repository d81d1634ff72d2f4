"""A dataset's `ActionSpace`: inferred once, described for the user, and stored in the policy."""

from dataclasses import replace

import numpy as np

from vqtrain.config.features import Features, Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.action_space.columns import Signals
from vqtrain.data.action_space.kinds import JointFinder
from vqtrain.data.action_space.limits import widened, with_limits
from vqtrain.data.action_space.rotations import find_rotations
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings
from vqtrain.errors import UsageError, did_you_mean
from vqtrain.runtime.action_space import ActionSpace, Joint, Position
from vqtrain.runtime.rotations import Rotation

_ROTATIONS = {"angle": "an angle that wraps", "quaternion": "a quaternion", "rotvec": "a rotation vector"}


def _signals(dataset: Dataset, kinds: dict[str, str]) -> tuple[Signals, Signals]:
    """The actions and the state."""
    timesteps = np.flatnonzero(dataset.is_imitated)

    def of(vectors: list[Vector], table: np.ndarray) -> Signals:
        names = [n for v in vectors for n in v.names]
        owners = [v.key for v in vectors for _ in v.names]
        forced = {
            n: kinds[key] for n, pair in enumerate(zip(owners, names, strict=True)) for key in pair if key in kinds
        }
        return Signals(names, owners, table[timesteps].astype(np.float64), dataset.stretch_indices(timesteps), forced)

    both = of(dataset.action_vectors, dataset.actions), of(dataset.state_vectors, dataset.state)
    known = [name for signals in both for name in signals.names + signals.owners]
    for name in kinds.keys() - known:
        raise UsageError(f"--policy.action_kinds names {name}, which is not a column.{did_you_mean(name, known)}")
    return both


def find_representation(dataset: Dataset, kinds: dict[str, str], policy: Features | None) -> ActionSpace:
    """Only the rotations. Those of a trained `policy` are kept, because it has learned their representation."""
    actions, state = _signals(dataset, kinds)
    known = policy.space if policy else ActionSpace()
    kept = [rotation for rotation in known.state_rotations if max(rotation.columns) < len(state.names)]
    state_rotations = find_rotations(state, kept)
    found = find_rotations(actions, known.rotations)
    n_known = len(known.rotations)
    new = [_like_its_state(rotation, state_rotations, actions, state) for rotation in found[n_known:]]
    new = [rotation for rotation in new if not _is_refuted(rotation, state_rotations, actions, state)]
    return ActionSpace([], found[:n_known] + new, state_rotations)


def _is_refuted(rotation: Rotation, state_rotations: list[Rotation], actions: Signals, state: Signals) -> bool:
    """Whether the joint with the same name or index goes the long way, through values that the target skips."""
    column = rotation.columns[0]
    if rotation.kind != "angle" or not rotation.wraps or column in actions.forced:
        return False
    reading = _matching_column(column, actions, state)
    if reading is None or any(reading in other.columns and other.wraps for other in state_rotations):
        return False
    gaps = np.abs(actions.values[:, column] - state.values[:, reading])
    return bool(np.median(gaps) < 0.05 * rotation.turn and np.ptp(state.values[:, reading]) > rotation.turn / 2)


def _like_its_state(rotation: Rotation, state_rotations: list[Rotation], actions: Signals, state: Signals) -> Rotation:
    """A target is learned as its distance from the state that follows it, so both need the same representation."""
    targets = actions.values[:, rotation.columns]
    for other in (other for other in state_rotations if (other.kind, other.turn) == (rotation.kind, rotation.turn)):
        readings = state.values[:, other.columns]
        largest_lag = 0.1 if other.is_endless else 0.02  # A spindle turns fast, so it lags further.
        if np.abs(rotation.nearest(targets, readings) - readings).mean() < largest_lag * rotation.turn:
            return replace(rotation, centre=other.centre, is_endless=rotation.is_endless or other.is_endless)
    return rotation


def find_space(dataset: Dataset, config: PolicyConfig, policy: Features | None, findings: Findings) -> ActionSpace:
    """`dataset` is already in the representation of its `space`, which has no joints yet."""
    actions, state = _signals(dataset, dict(config.action_kinds))
    joints = JointFinder(*_unwound(dataset.space, actions, state)).find()
    if isinstance(config.relative_actions, list):
        for action, column in enumerate(choose_anchors(config.relative_actions, dataset)):
            if column is not None and (joints[action].kind, joints[action].state) != ("position", column):
                joints[action] = Position(state=column)
    known = policy.space.joints if policy else [Joint()] * len(joints)
    joints = [
        new if action in actions.forced else _merged(new, old, actions.values[:, action])
        for action, (new, old) in enumerate(zip(joints, known, strict=True))
    ]
    space = with_limits(replace(dataset.space, joints=joints), actions, state, dataset.fps)
    for name, joint in zip(actions.names, joints, strict=True):
        if joint.state is not None and (joint.scale, joint.offset) != (1, 0):
            findings.warn(
                f"The action {name} and the state {state.names[joint.state]} disagree: the action is about "
                f"{joint.scale:.3g} times the state {joint.offset:+.3g}. The policy corrects for this. Keep the "
                "robot's units and calibration the same as in the recording."
            )
    return replace(space, joints=list(map(widened, space.joints, known)))


def _unwound(space: ActionSpace, actions: Signals, state: Signals) -> tuple[Signals, Signals]:
    """Unwrap the endless angles, so that a joint's values can be compared with its target's."""

    targets = actions.values.copy()
    readings = state.values.copy()
    stretches = np.split(np.arange(len(targets)), np.flatnonzero(np.diff(actions.stretches)) + 1)
    for values, rotations in ((readings, space.state_rotations), (targets, space.rotations)):
        for angle in (rotation for rotation in rotations if rotation.kind == "angle" and rotation.is_endless):
            column = angle.columns[0]
            for timesteps in stretches:
                path = np.unwrap(values[timesteps, column], period=angle.turn)
                if values is targets and (reading := _matching_column(column, actions, state)) is not None:
                    path += angle.turn * np.round((readings[timesteps[0], reading] - path[0]) / angle.turn)
                values[timesteps, column] = path
    return replace(actions, values=targets), replace(state, values=readings)


def _matching_column(action: int, actions: Signals, state: Signals) -> int | None:
    """The state column with the same name, or else with the same index."""
    name = actions.names[action]
    if name in state.names:
        return state.names.index(name)
    return action if action < len(state.names) else None


def _merged(new: Joint, known: Joint, values: np.ndarray) -> Joint:
    """A few short episodes may not show everything that the policy's earlier data did."""
    if known.levels:
        is_still_few = new.levels or not np.ptp(values)
        return replace(known, levels=sorted({*known.levels, *values.tolist()})) if is_still_few else new
    if known.kind == "plain":
        return new
    is_same = (new.kind, new.state) == (known.kind, known.state)
    return replace(known, gain=new.gain) if is_same else known


def describe_space(features: Features) -> list[list[str]]:
    """Rows for the opening summary."""
    space = features.space
    names = features.action_names
    states = features.state_names
    groups: dict[str, list[str]] = {}
    for name, joint in zip(names, space.joints, strict=True):
        label = name if joint.state is None or states[joint.state] == name else f"{name} for {states[joint.state]}"
        levels = f" ({' or '.join(f'{level:g}' for level in joint.levels)})" if joint.levels else ""
        groups.setdefault(joint.kind, []).append(label + levels)
    rows = [[kind, ", ".join(labels)] for kind, labels in groups.items()]
    for title, column_names, rotations in (
        ("action", names, space.rotations),
        ("state", states, space.state_rotations),
    ):
        rows += [
            [
                "rotation",
                f"the {title} {', '.join(column_names[c] for c in rotation.columns)}: {_ROTATIONS[rotation.kind]}",
            ]
            for rotation in rotations
        ]
    return rows


def choose_anchors(asked: list[int | None] | str, dataset: Dataset) -> list[int | None]:
    """Per action, the state column from which it is predicted as a distance."""
    joints = dataset.space.joints
    n_states = dataset.state.shape[1]
    if isinstance(asked, str):
        # An idle joint gets an absolute target: a relative one would hold it wherever it happens to be.
        steps = np.abs(dataset.actions - np.median(dataset.actions, axis=0)).mean(axis=0)
        poses = dataset.space.short_way(dataset.space.pose(dataset.state, dataset.actions), dataset.actions)
        gaps = np.abs(poses - dataset.actions).mean(axis=0)
        is_relative = dataset.space.is_followed & (gaps < 0.7 * steps) & (asked == "auto")
        return [joint.state if relative else None for joint, relative in zip(joints, is_relative, strict=True)]
    if len(asked) != dataset.actions.shape[1] or any(column is not None and column >= n_states for column in asked):
        raise UsageError(
            f"--policy.relative_actions needs {dataset.actions.shape[1]} entries, each null or a state column below "
            f"{n_states}, but is {asked}. Or pass auto or none."
        )
    return asked
