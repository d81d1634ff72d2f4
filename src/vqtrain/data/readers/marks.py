"""What a dataset says of its own rows: who drove them, and whether their episode failed or was discarded."""

import os

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.readers.arrays.archive import Episode
from vqtrain.data.recording import Recording, Role

SUCCESS = ("next.success", "success", "is_success", "is_episode_successful", "episode_success", "next.is_success")
INTERVENTION = ("intervention", "is_intervention", "complementary_info.is_intervention")


def read_roles(
    name: str, episodes: dict[int, Episode], lengths: dict[int, int], findings: Findings
) -> dict[int, NDArray[np.int8]]:
    successes = {number: _has_succeeded(episode) for number, episode in episodes.items()}
    if False in successes.values() and not any(successes.values()):
        findings.note(f"No episode of {name} is marked as a success, so that mark is taken to be unused.")
        successes = {}
    takeovers = {n: episode.clock(*INTERVENTION) for n, episode in episodes.items()}
    has_corrections = any(own is not None and (own > 0).any() for own in takeovers.values())
    # LeRobot gives this name to all that a policy drives, and marks a person's rows in it only under DAgger.
    is_rollout = os.path.basename(os.path.abspath(name)).startswith("rollout_")
    roles = {}
    for number, episode in episodes.items():
        roles[number] = own = np.full(lengths[number], Role.POLICY if is_rollout else Role.DEMONSTRATION, np.int8)
        if has_corrections and (takeover := takeovers[number]) is not None and len(takeover) >= len(own):
            own[:] = np.where(takeover[: len(own)] > 0, Role.CORRECTION, Role.POLICY)
        if episode.is_discarded or successes.get(number) is False:
            own[:] = Role.DISCARDED if episode.is_discarded else Role.FAILURE
    return roles


def _has_succeeded(episode: Episode) -> bool | None:
    column = episode.clock(*SUCCESS)
    return episode.is_success if episode.is_success is not None or column is None else bool((column > 0).any())


def mark_unwritten(recording: Recording, findings: Findings) -> None:
    """A file that was made with room to spare ends in zeros, which no reader can tell from written ones."""
    padded = set()
    for number, columns in recording.episodes.items():
        for values in columns.values():
            n_written = int(np.flatnonzero(values.any(axis=1)).max(initial=-1)) + 1
            if 1 < n_written < len(values):
                sizes, steps = (
                    np.linalg.norm(own, axis=1) for own in (values[:n_written], np.diff(values[:n_written], axis=0))
                )
                # A velocity or a switch comes to zero in steps like its others.
                if (
                    values.shape[1] > 1
                    and sizes[-1] > 3 * steps.max() > 0
                    and (sizes.min() > 0 or not any(own[n_written:].any() for own in columns.values()))
                ):
                    recording.marks[number].roles[n_written:] = Role.UNWRITTEN
                    padded.add(number)
    if padded:
        findings.warn(f"The last rows of {name_episodes(padded)} are zeros, as if never written, and are left out.")
