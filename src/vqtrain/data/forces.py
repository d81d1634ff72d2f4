"""Force and touch sensors in the state."""

import re
from dataclasses import replace

import numpy as np

from vqtrain.config.features import Features
from vqtrain.data.dataset import Dataset
from vqtrain.runtime.action_space import ForceSensor
from vqtrain.runtime.units import is_force

# A zero drifts by at most this share of the sensor's range in the demonstrations.
_LARGEST_DRIFT = 0.3
# A sensor that never leaves its noise has a range of at most this many of its mean steps.
_NOISE_SPAN = 12
# Not a joint's effort or load, which many recorders add and which a robot's program would then have to supply.
_SENSOR_KEYS = re.compile(r"(?<![a-z])(force|wrench|tactile|touch|ft)s?(?![a-z])")


def is_force_sensor(key: str) -> bool:
    return bool(_SENSOR_KEYS.search(key.lower())) and not re.search("action|command|cmd|target", key.lower())


def force_columns(dataset: Dataset) -> list[bool]:
    return [is_force(vector.key, name) for vector in dataset.state_vectors for name in vector.names]


def _find_sensors(dataset: Dataset) -> list[ForceSensor]:
    """One for each state vector whose forces show contacts."""
    is_measured = np.array(force_columns(dataset), bool)
    is_measured[list(dataset.space.drives.values())] = False
    owners = np.repeat(range(len(dataset.state_vectors)), [vector.width for vector in dataset.state_vectors])
    starts = dataset.state[[span.start for span in dataset.episodes.values()]]
    sensors = []
    for owner in np.unique(owners[is_measured]):
        columns = np.flatnonzero(is_measured & (owners == owner))
        readings = dataset.state[:, columns]
        spans = np.median([np.ptp(readings[span], axis=0) for span in dataset.episodes.values()], axis=0)
        if (spans > _NOISE_SPAN * np.abs(np.diff(readings, axis=0)).mean(axis=0)).any():
            usual = np.median(starts[:, columns], axis=0)
            sensors.append(ForceSensor(columns.tolist(), usual.tolist(), _LARGEST_DRIFT * float(spans.max())))
    return sensors


def with_forces_zeroed(dataset: Dataset, policy: Features | None) -> Dataset:
    """As the runtime does it. A trained policy keeps its own sensors."""
    space = replace(dataset.space, force_sensors=policy.space.force_sensors if policy else _find_sensors(dataset))
    if not space.force_sensors:
        return dataset
    starts = [span.start for span in dataset.episodes.values()]
    offsets = space.force_offsets(dataset.state[starts]).repeat(list(map(len, dataset.episodes.values())), axis=0)
    return replace(dataset, space=space, state=dataset.state - offsets)
