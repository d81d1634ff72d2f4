"""What a dataset says about its timesteps: who was in control, and whether the episode failed or was discarded."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.readers.arrays.archive import Episode
from vqtrain.data.readers.numbers import mark
from vqtrain.data.recording import Recording, Role
from vqtrain.errors import UsageError

SUCCESS = ("next.success", "success", "is_success", "is_episode_successful", "episode_success", "next.is_success")
INTERVENTION = ("intervention", "is_intervention", "complementary_info.is_intervention")


def read_roles(
    name: str, episodes: dict[int, Episode], lengths: dict[int, int], findings: Findings
) -> dict[int, NDArray[np.int8]]:
    successes = {number: _has_succeeded(episode) for number, episode in episodes.items()}
    if False in successes.values() and not any(successes.values()):
        findings.note(f"No episode of {name} is marked as a success, so that mark is assumed to be unused.")
        successes = {}
    takeovers = {n: _marks(episode, INTERVENTION) for n, episode in episodes.items()}
    roles = {}
    for number, episode in episodes.items():
        length = lengths[number]
        roles[number] = np.full(length, Role.POLICY if _is_rollout(name) else Role.DEMONSTRATION, np.int8)
        takeover = takeovers[number]
        if takeover is not None and len(takeover) >= length:
            roles[number][:] = np.where(takeover[:length] > 0, Role.CORRECTION, Role.POLICY)
        if episode.is_discarded or successes.get(number) is False:
            roles[number][:] = Role.DISCARDED if episode.is_discarded else Role.FAILURE
    return roles


def _is_rollout(name: str) -> bool:
    """LeRobot gives this prefix to every dataset that a policy records, and marks takeovers only under DAgger."""
    folder = Path(os.path.abspath(name))
    # In the Hub's cache, a dataset is in datasets--USER--NAME/snapshots/COMMIT.
    dataset_name = folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
    return dataset_name.startswith("rollout_")


def _marks(episode: Episode, names: tuple[str, ...]) -> NDArray[np.float64] | None:
    """Per timestep, above 0 for yes. A column of words counts too."""
    if (numbers := episode.clock(*names)) is not None:
        return numbers
    for name in (name for name in names if name in episode.columns):
        column = episode.columns[name]
        try:
            cells = np.ravel(column.read(slice(0, column.shape[0]))).tolist()
        except ValueError as error:
            raise UsageError(f"Cannot read the column {name} in {episode.path}: {error}. Restore the file.") from error
        found = [mark(cell, f"the column {name} in {episode.path}") for cell in cells]
        if len(found) == column.shape[0] and any(value is not None for value in found):
            return np.array([bool(value) for value in found], np.float64)
    return None


def _has_succeeded(episode: Episode) -> bool | None:
    column = _marks(episode, SUCCESS)
    return episode.is_success if episode.is_success is not None or column is None else bool((column > 0).any())


def mark_unwritten(recording: Recording, findings: Findings) -> None:
    """A preallocated file ends in zeros, which look the same as zeros that were written."""
    padded = set()
    for number, columns in recording.episodes.items():
        # A tracker writes zeros while its object is hidden, and the episode goes on. So check only the robot's columns.
        robot_columns = [columns[vector.key] for vector in (*recording.actions, *recording.states[:1])]
        for values in robot_columns:
            n_written = int(np.flatnonzero(values.any(axis=1)).max(initial=-1)) + 1
            is_still = not any(
                np.ptp(other[n_written:], axis=0).any() for other in robot_columns if n_written < len(other)
            )
            if 1 < n_written < len(values) and values.shape[1] > 1 and is_still:
                sizes = np.linalg.norm(values[:n_written], axis=1)
                steps = np.linalg.norm(np.diff(values[:n_written], axis=0), axis=1)
                is_all_zeros = not any(other[n_written:].any() for other in columns.values())
                # A velocity or a switch reaches zero with a step of its usual size.
                if sizes[-1] > 3 * steps.max() > 0 and (sizes.min() > 0 or is_all_zeros):
                    recording.marks[number].roles[n_written:] = Role.UNWRITTEN
                    padded.add(number)
    if padded:
        findings.warn(
            f"The last timesteps of {name_episodes(padded)} are all zeros, so they were probably never written. They "
            "are left out."
        )
