"""How far apart in time a dataset's rows lie."""

import numpy as np

from vqtrain.data.findings import name_episodes
from vqtrain.data.readers.lerobot.tables import TableReader
from vqtrain.data.readers.numbers import number
from vqtrain.data.readers.selection import check_rate
from vqtrain.errors import UsageError

# A recorder's loop often runs a little slower than it was told to.
_USUAL_DRIFT = 0.25


def frame_rate(tables: TableReader, given: float | None) -> float:
    """The declared one if there is one, since timestamps come in many units."""
    declared, name = number(tables.metadata.info.get("fps")), tables.source.name
    gaps = [np.diff(episode.clocks.get("timestamp", [])) for episode in tables.episodes.values()]
    period = np.median(np.concatenate(gaps)) if sum(map(len, gaps)) else 0
    measured = float(f"{1 / period:.3g}") if period > 0 else None
    if declared and declared > 0:
        check_rate(name, declared, given)
        if measured and abs(measured / declared - 1) > _USUAL_DRIFT:
            tables.findings.warn(
                f"{name} declares {declared:g} fps, which the policy will carry, but its timestamps say {measured:g}. "
                "If they are right, correct fps in meta/info.json."
            )
        return declared
    if given:
        return given
    if not measured:
        raise UsageError(f"{name} has neither a frame rate nor timestamps. Pass --dataset.fps.")
    tables.findings.note(f"The metadata gives no fps. The timestamps say {measured:g}.")
    return measured


def warn_of_gaps(tables: TableReader) -> None:
    strides = {n: np.diff(episode.clocks.get("frame_index", [])) for n, episode in tables.episodes.items()}
    if uneven := [tables.choice.offset + n for n, steps in strides.items() if len(steps) and np.ptp(steps) > 0]:
        tables.findings.warn(
            f"frame_index has gaps in {name_episodes(uneven)}. The rows on either side are taken as consecutive; "
            "if the robot moved in between, use --dataset.exclude_episodes.",
            uneven,
        )
