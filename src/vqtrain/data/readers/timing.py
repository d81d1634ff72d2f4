"""A dataset's rate, and the gaps in its timesteps."""

import math

import numpy as np

from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.readers.arrays.archive import Archive, Episode
from vqtrain.data.recording import Marks, Role
from vqtrain.errors import UsageError

STEPS = ("frame_index", "frame_idx", "step_index", "step_idx", "step_id", "step", "timestep", "frame_id", "t", "index")
# A recorder's loop often runs a little slower than it was told to.
_USUAL_DRIFT = 0.25
_OTHER_RATE = 1.6
# In timesteps per second. A lower value is really a period in seconds; a higher one is in nanoseconds or clock ticks.
_SLOWEST = 0.2
_FASTEST = 100_000


def frame_rate(archive: Archive, episodes: list[Episode], given: float | None, findings: Findings) -> float:
    """Prefers the declared rate, because timestamps come in many units."""
    name = archive.name
    declared = archive.fps
    if declared and not _SLOWEST <= declared <= _FASTEST:
        raise UsageError(
            f"{name} declares {declared:g} fps, which is not a realistic control rate. Correct fps in its metadata: it "
            "is the number of timesteps per second."
        )
    gaps = [np.diff(times) for episode in episodes if (times := episode.clock("timestamp")) is not None]
    period = np.median(np.concatenate(gaps)) if sum(map(len, gaps)) else 0
    # Any other period shows that the timestamps are not in seconds.
    measured = float(f"{1 / period:.3g}") if 0.001 <= period < 1 else None
    if declared and given and not math.isclose(declared, given, rel_tol=0.01):
        raise UsageError(
            f"{name} declares {declared:g} fps, but --dataset.fps={given:g} is only for data that declares no rate. "
            "Remove the flag, or correct the dataset."
        )
    if declared and measured and abs(measured / declared - 1) > _USUAL_DRIFT:
        findings.warn(
            f"{name} declares {declared:g} fps, which the policy will use, but its timestamps say {measured:g}. If the "
            "timestamps are right, correct fps in its metadata."
        )
    if given and not declared and measured and abs(measured / given - 1) > _USUAL_DRIFT:
        raise UsageError(
            f"The timestamps of {name} say {measured:g} fps, and not --dataset.fps={given:g}. Remove the flag. If the "
            "timestamps are not in seconds, remove that column."
        )
    if fps := declared or given:
        return fps
    if not measured:
        raise UsageError(
            f"{name} does not say how many timesteps it has per second. Pass that rate, as in --dataset.fps=30. "
            "ACT and ALOHA record at 50, and PushT at 10."
        )
    findings.note(f"{name} declares no rate. Its timestamps say {measured:g} fps.")
    return measured


def mark_lost_timesteps(episodes: dict[int, Episode], marks: dict[int, Marks], findings: Findings) -> None:
    """Mark the timesteps that follow a gap, and the episodes that ran at another rate than the rest."""
    for names, what in ((STEPS, "step numbers"), (("timestamp",), "timestamps")):
        clocks = {n: clock for n, episode in episodes.items() if (clock := episode.clock(*names)) is not None}
        gaps = {
            n: np.diff(clock[: len(marks[n].roles)])
            for n, clock in clocks.items()
            if len(clock) >= len(marks[n].roles) > 1
        }
        if not gaps or not (period := np.median(joined := np.concatenate(list(gaps.values())))) > 0:
            continue
        # On a clock that jitters, a late timestep does not mean that one was lost.
        longest = period * (1.5 if np.median(np.abs(joined - period)) < 0.005 * period else 2.5)
        if odd := [
            n for n, intervals in gaps.items() if not 1 / _OTHER_RATE < np.median(intervals) / period < _OTHER_RATE
        ]:
            text = (
                f"The {what} of {name_episodes(odd)} show a different rate than the other episodes, so those episodes "
                "are left out."
            )
            findings.warn(text, odd)
        for number, intervals in gaps.items():
            if number in odd:
                marks[number].roles[:] = Role.OTHER_RATE
            else:
                marks[number].follows_a_gap[1:] |= intervals > longest
        if broken := [n for n, intervals in gaps.items() if n not in odd and (intervals > longest).any()]:
            findings.warn(
                f"The {what} show that timesteps are missing from {name_episodes(broken)}. Training does not use "
                "action chunks that cross a gap."
            )
