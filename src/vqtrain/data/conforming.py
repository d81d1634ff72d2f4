"""Converts a recording to the joint order and units of a trained policy, or of the other datasets."""

import re

import numpy as np

from vqtrain.config.features import Features, Vector
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.recording import Recording
from vqtrain.errors import UsageError
from vqtrain.runtime.units import misfit

# What each unit is, in radians or in metres.
_UNITS = {"rad": 1, "radians": 1, "deg": np.pi / 180, "degrees": np.pi / 180, "m": 1, "cm": 0.01, "mm": 0.001}
_TIMESTEPS_COMPARED = 50
_ADVICE = "Convert the data. For another robot, pass --policy.strict=false, which loads the parts that fit."


def _joint_and_unit(name: str) -> tuple[str, float | None]:
    """LeRobot has called one joint `main_gripper` and `gripper.pos`."""
    words = [word for word in re.findall(r"[^\W_]+", name.lower()) if word not in ("main", "pos")]
    return " ".join(word for word in words if word not in _UNITS), next((_UNITS[w] for w in words if w in _UNITS), None)


def conform(recording: Recording, wanted: dict[str, Vector], findings: Findings) -> None:
    """Reorder and convert its columns, where their names make that certain. `wanted` is by the recording's keys."""
    for vectors in (recording.states, recording.actions):
        for index, vector in enumerate(vectors):
            expected = wanted.get(vector.key)
            if not (
                expected
                and expected.is_named
                and vector.is_named
                and expected.width == vector.width
                and expected.names != vector.names
            ):
                continue
            ours = dict(map(_joint_and_unit, vector.names))
            theirs = dict(map(_joint_and_unit, expected.names))
            if ours.keys() != theirs.keys() or len(ours) < vector.width:
                raise UsageError(
                    f"The joint names of {vector.key} are {vector.names} in {recording.name}, but {expected.names} are "
                    "needed. If they are the same joints, give them those names in meta/info.json. For a policy of "
                    "another robot, pass --policy.strict=false."
                )
            order = [list(ours).index(joint) for joint in theirs]
            factors = [(ours[joint] or unit) / unit if unit else 1 for joint, unit in theirs.items()]
            for columns in recording.episodes.values():
                columns[vector.key] = columns[vector.key][:, order] * np.array(factors, np.float32)
            vectors[index] = Vector(vector.key, expected.names)
            findings.note(f"{vector.key} of {recording.name} is converted from {vector.names} to {expected.names}.")


def check_terms(dataset: Dataset, policy: Features) -> None:
    """Refuse data whose rate, units or order of joints clearly differ from the policy's."""
    if policy.fps and abs(dataset.fps / policy.fps - 1) > 0.1:
        raise UsageError(
            f"The data has {dataset.fps:g} fps, but the policy runs at {policy.fps:g}. Record at that rate, or pass "
            "--policy.strict=false, which loads the parts that fit."
        )
    if not (known := policy.demonstrated):
        return
    driven = set(policy.space.drives.values())
    for vector, sizes in zip(policy.without_goals.states, known.sizes, strict=False):
        columns = policy.state_columns(vector.key)
        low = np.array(known.lowest)[columns]
        high = np.array(known.highest)[columns]
        # In new data, objects may be anywhere, but the robot's joints must stay in their known range.
        if not driven.intersection(columns):
            continue
        for source in dataset.sources:
            timesteps = dataset.timesteps_of(source)
            states = dataset.state[timesteps[:: len(timesteps) // _TIMESTEPS_COMPARED + 1]][:, columns]
            faults = [misfit(state, vector.names, low, high, sizes) for state in states]
            if faults and all(faults):
                raise UsageError(f"In {name_episodes(source)}, {vector.key} {faults[len(faults) // 2]}. {_ADVICE}")
