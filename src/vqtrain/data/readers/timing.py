"""How far apart in time a dataset's rows lie."""

import math

import numpy as np

from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.readers.arrays.archive import Archive, Episode
from vqtrain.errors import UsageError

STEPS = ("frame_index", "frame_idx", "step_index", "step_idx", "step_id", "step", "timestep", "frame_id", "t", "index")
# A recorder's loop often runs a little slower than it was told to.
_USUAL_DRIFT = 0.25


def frame_rate(archive: Archive, episodes: list[Episode], given: float | None, findings: Findings) -> float:
    """The declared one if there is one, since timestamps come in many units."""
    name, declared = archive.name, archive.fps
    gaps = [np.diff(times) for episode in episodes if (times := episode.clock("timestamp")) is not None]
    period = np.median(np.concatenate(gaps)) if sum(map(len, gaps)) else 0
    # Any other period shows that the timestamps are not in seconds.
    measured = float(f"{1 / period:.3g}") if 0.001 <= period < 1 else None
    if declared and given and not math.isclose(declared, given, rel_tol=0.01):
        raise UsageError(
            f"{name} declares {declared:g} fps, and --dataset.fps={given:g} is for data that declares none. "
            "Drop the flag, or correct the dataset."
        )
    if declared and measured and abs(measured / declared - 1) > _USUAL_DRIFT:
        findings.warn(
            f"{name} declares {declared:g} fps, which the policy will carry, but its timestamps say {measured:g}. "
            "If they are right, correct fps in its metadata."
        )
    if fps := declared or given:
        return fps
    if not measured:
        raise UsageError(
            f"{name} does not say how many rows it has a second. Pass that rate, as in --dataset.fps=30. "
            "ACT and ALOHA record at 50, and PushT at 10."
        )
    findings.note(f"{name} declares no rate. Its timestamps say {measured:g} fps.")
    return measured


def warn_of_gaps(episodes: dict[int, Episode], findings: Findings) -> None:
    steps = {number: episode.clock(*STEPS) for number, episode in episodes.items()}
    if uneven := [number for number, own in steps.items() if own is not None and len(set(np.diff(own))) > 1]:
        findings.warn(
            f"Steps are missing from {name_episodes(uneven)}. The rows on either side count as consecutive.", uneven
        )
