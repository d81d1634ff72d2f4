"""Where each episode lies in a video that several share. No one piece of evidence is taken as proof."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vqtrain.data.frames.video import Index

# A recorder may drop or add this many frames at an episode's end.
_USUAL_SURPLUS = 3


class Claim(NamedTuple):
    """What the table of episodes says, in seconds, beside the rows that the episode has."""

    episode: int
    start: float | None
    stop: float | None
    n_rows: int


def overlapping(claims: list[Claim], fps: float) -> set[int]:
    """The episodes whose times would give them each other's frames. `claims` are in the order of their starts."""
    found, farthest = set[int](), claims[0]
    for earlier, later in itertools.pairwise(claims):
        farthest = earlier if (earlier.stop or 0) > (farthest.stop or 0) else farthest
        if later.start is not None and earlier.start == later.start:
            found |= {earlier.episode, later.episode}
        if later.start is not None and (farthest.stop or 0) > later.start + 1 / fps:
            found |= {farthest.episode, later.episode}
    return found


def _last_time(claims: list[Claim]) -> float:
    return max(time or 0 for claim in claims for time in (claim.start, claim.stop))


@dataclass
class SharedVideo:
    index: Index
    claims: list[Claim]  # in the order of their starts
    fps: float

    def __post_init__(self) -> None:
        index, claims = self.index, self.claims
        self.period = index.period or 1 / self.fps
        self.overlaps = overlapping(claims, self.fps)
        self.overruns = bool(not index.is_cut and _last_time(claims) > index.times[-1] + 2.5 * self.period)
        starts = [claims[0].start or 0, *(claim.start for claim in claims[1:]), np.inf]
        self.declared: dict[int, range] = {}
        for claim, (start, following) in zip(claims, itertools.pairwise(starts), strict=True):
            if start is not None and (stop := claim.stop or following) is not None:
                edges = np.searchsorted(index.times, np.array([start, stop]) - index.period / 2)
                self.declared[claim.episode] = range(*edges)
        spans = list(self.declared.values())
        ends = [0, *itertools.accumulate((span.stop for span in spans), max)]
        self.n_spare = len(index.times) - ends[-1]
        self._n_uncovered = max([self.n_spare, *(span.start - end for span, end in zip(spans, ends, strict=False))])
        self._is_in_order = claims == sorted(claims, key=lambda claim: claim.episode)
        self.n_surplus = len(index.times) - sum(claim.n_rows for claim in claims)
        self.adds_up = not self.n_surplus
        self.is_tiled = len(spans) == len(claims) and not (self.overlaps or self.overruns or self._n_uncovered)

    def fits(self, claims: list[Claim]) -> bool:
        """Whether it is just as long as these episodes, by their rows or by their times."""
        ends_with_them = abs(self.index.times[-1] + self.period - _last_time(claims)) < 1.5 * self.period
        return bool(ends_with_them) or sum(claim.n_rows for claim in claims) == len(self.index.times)

    def _surplus(self, claim: Claim) -> int:
        """By how many rows its frames last longer than it does."""
        n_frames = len(self.declared[claim.episode])
        return 0 if n_frames == claim.n_rows else round(n_frames * self.period * self.fps) - claim.n_rows

    def spans(self) -> dict[int, range]:
        """The frames of each episode about which the evidence agrees."""
        return self._counted() if self.adds_up else self._trusted()

    def _counted(self) -> dict[int, range]:
        ends = np.cumsum([claim.n_rows for claim in self.claims])
        counted = {c.episode: range(end - c.n_rows, end) for c, end in zip(self.claims, ends.tolist(), strict=True)}
        # Equal totals prove nothing against times that account for every frame, or that give another order.
        if self.is_tiled:
            return {episode: span for episode, span in counted.items() if span == self.declared[episode]}
        return counted if self._is_in_order else {}

    def _trusted(self) -> dict[int, range]:
        end = len(self.index.times) if self.overruns or self.index.is_cut else np.inf
        surpluses = {c.episode: self._surplus(c) for c in self.claims if c.episode in self.declared}
        uneven = {surplus for episode, surplus in surpluses.items() if self.declared[episode].stop < end or surplus > 0}
        n_rows_held = len(self.index.times) * self.period * self.fps
        is_overfull = bool(self.overlaps) and sum(claim.n_rows for claim in self.claims) > 1.1 * n_rows_held
        oddities = (
            self._n_uncovered > 1,  # an episode was deleted
            bool(self.overlaps) or len(self.declared) < len(self.claims),  # a time is wrong
            self.overruns or is_overfull,  # the video ends early
            bool(uneven - {0}),  # the recorder added or dropped frames
            len(uneven) > 1 and not (self._is_in_order and all(claim.stop is not None for claim in self.claims)),
        )
        # Each alone has an innocent cause. Two together are more likely the times of another video.
        return {} if sum(oddities) > 1 else {e: span for e, span in self.declared.items() if e not in self.overlaps}


def renumbered(frames: dict[int, int], rows: dict[int, int]) -> list[int]:
    """The episodes that have as many frames as others have rows, but for a surplus that all share.

    Or all of them, if most are far too long or far too short: a recorder errs in one direction.
    """
    surpluses = np.sort(list(frames.values())) - np.sort([rows[episode] for episode in frames])
    differences = np.array([frames[episode] - rows[episode] for episode in frames])
    is_mostly_exact = 2 * (differences == 0).sum() > len(frames)
    for surplus in {0, *(common for common, _ in Counter(surpluses.tolist()).most_common(1) if not is_mostly_exact)}:
        off = [episode for episode in frames if frames[episode] - surplus != rows[episode]]
        n_fitting = (Counter(frames[e] - surplus for e in off) & Counter(rows[e] for e in off)).total()
        is_one_surplus = len({frames[episode] - rows[episode] for episode in off}) == 1
        if n_fitting and n_fitting >= 0.7 * (len(off) - 1) and not is_one_surplus:
            return off
    n_long, n_short = (differences > _USUAL_SURPLUS).sum(), (differences < -_USUAL_SURPLUS).sum()
    return (
        list(frames) if min(n_long, n_short) >= max(1, len(frames) / 5) and 2 * (n_long + n_short) > len(frames) else []
    )
