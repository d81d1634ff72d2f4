"""Checks of an episode's images: a camera that is black, frozen, swapped, or out of sync with the joints."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.frames import memo
from vqtrain.data.unusual.comparison import Anomaly, Numbers, excess, isolation, scaled
from vqtrain.data.unusual.lag import agreement_curves, moves, out_of_step
from vqtrain.runtime.thumbnails import BLACK_BELOW

# The upper bound of a codec's noise, in levels from 0 to 255.
_NOISE = 3
_SAME_BELOW = 6
_TIMESTEPS_IN_A_READ = 256
_GRID = 8


def _summarize(
    read: Callable[[NDArray[np.int64]], NDArray[np.uint8]], timesteps: NDArray[np.int64], is_kept: NDArray[np.bool_]
) -> memo.Facts:
    """Per timestep: whether its image is black, whether it is new, how much it changes, and a coarse colour grid."""
    is_black = []
    is_new = []
    change = []
    cells = []
    recent = list[NDArray[np.int16]]()
    anchor = None
    # Over two timesteps or more, as with `moves`.
    kept = timesteps[is_kept]
    n_back = 2 if is_kept.all() else 1
    for part in np.array_split(kept, len(kept) // _TIMESTEPS_IN_A_READ + 1):
        planes = torch.from_numpy(read(part)).permute(0, 3, 1, 2)
        # Halved, which evens out much of a codec's noise.
        halved = F.interpolate(planes, [-(-side // 2) for side in planes.shape[2:]], mode="bilinear")
        cells.append(F.adaptive_avg_pool2d(halved.float(), _GRID).flatten(1).half().numpy())
        for image in halved.permute(0, 2, 3, 1).numpy().astype(np.int16):
            is_black.append(np.count_nonzero(image >= BLACK_BELOW) < image.size / 1000)
            is_new.append(anchor is None or np.abs(image - anchor).max() >= _SAME_BELOW)
            anchor = image if is_new[-1] else anchor
            recent = [*recent[-n_back:], image]
            change.append((np.abs(image - recent[0]) - _NOISE).clip(min=0).mean())
    # A timestep whose image is not kept is between two that are.
    places = np.interp(timesteps, kept, np.arange(len(kept)))
    before = np.floor(places).astype(int)
    after = np.ceil(places).astype(int)
    shares = places[:, None] % 1
    joined = np.concatenate(cells)
    return {
        "is_black": np.array(is_black)[before],
        "is_new": np.array(is_new)[after],
        "change": np.array(change)[after],
        "cells": (joined[before] * (1 - shares) + joined[after] * shares).astype(np.float16),
        "view": np.median(joined.astype(np.float32), axis=0),
        "end": joined[-1].copy(),
    }


class ImageCheck:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.places = {c.key: place for place, c in enumerate(dataset.cameras) if c.key not in dataset.goal_keys}
        # The cells are large, so they are dropped here and read again where they are needed.
        self.facts = {
            key: {e: {n: v for n, v in self._summary(key, e).items() if n != "cells"} for e in dataset.episodes}
            for key in self.places
        }
        self.state = scaled(dataset.present_state)

    def _summary(self, key: str, episode: int) -> memo.Facts:
        return self.dataset.frames.summary(self.places[key], episode, "sight", _summarize)

    def warn_of_dead_cameras(self, findings: Findings) -> None:
        """This needs no comparison with other episodes."""
        for key, facts in self.facts.items():
            for fault in ("black", "frozen"):
                if episodes := [episode for episode, summary in facts.items() if _dead(summary) == fault]:
                    findings.warn(f"{key} is {fault} in {name_episodes(episodes)}.", episodes, severity=5)

    def anomalies(self, episodes: list[int]) -> Iterator[Anomaly]:
        for key, facts in self.facts.items():
            live = [episode for episode in episodes if not _dead(facts[episode])]
            if 2 * len(live) <= len(episodes):
                continue
            checks = [self._blackouts, self._views]
            # What a camera on the robot sees at the end depends on where the object was.
            if self.dataset.cameras[self.places[key]].mount != "moving":
                checks.append(self._endings)
            if self.state.size:
                checks += [self._freezes, self._lags]
            for check in checks:
                for episode, (severity, reason) in zip(live, check(key, live), strict=True):
                    if severity > 1:
                        yield Anomaly(episode, float(severity), f"{key} {reason}.")

    def _blackouts(self, key: str, episodes: list[int]) -> Iterator[tuple[float, str]]:
        shares = np.array([self.facts[key][episode]["is_black"].mean() for episode in episodes])
        for share in shares:
            yield min(5, share / (0.05 + 2 * np.median(shares))), f"is black in {share:.0%} of the timesteps"

    def _views(self, key: str, episodes: list[int]) -> Iterator[tuple[float, str]]:
        views = {other: np.array([facts[e]["view"] for e in episodes]) for other, facts in self.facts.items()}
        gaps = {other: np.abs(views[key] - np.median(views[other], axis=0)).mean(axis=1) for other in views}
        for place, novelty in enumerate(excess(isolation(views[key]) + 2 * _NOISE, 3)):
            nearest = min(gaps, key=lambda other: gaps[other][place])
            if gaps[key][place] > 1.5 * gaps[nearest][place] + 0.5:
                yield 5, f"looks like {nearest} in the other episodes: the cameras seem swapped"
            else:
                yield (
                    novelty,
                    "shows a different scene than in the other episodes: the camera was moved or swapped, or the "
                    "lighting changed",
                )

    def _endings(self, key: str, episodes: list[int]) -> Iterator[tuple[float, str]]:
        ends = np.array([self.facts[key][episode]["end"] for episode in episodes])
        for severity in excess(isolation(ends) + 1, 2.5):
            yield severity, "shows a different ending than in the other episodes"

    def _state(self, episode: int) -> Numbers:
        return self.state[self.dataset.episodes[episode]]

    def _freezes(self, key: str, episodes: list[int]) -> Iterator[tuple[float, str]]:
        shares = []
        spans = []
        for episode in episodes:
            facts = self.facts[key][episode]
            travel = np.abs(moves(self._state(episode))).sum(axis=1)
            image_numbers = np.cumsum(facts["is_new"])
            unseen = np.bincount(image_numbers, travel * ~(facts["is_new"] | facts["is_black"]))
            spans.append(np.flatnonzero(image_numbers == max(1, unseen.argmax())))
            is_long = len(spans[-1]) >= max(4, self.dataset.fps / 2)
            shares.append(is_long * unseen.max() / max(travel.sum(), 1e-12))
        # The arm may be out of sight for a while in every episode.
        for share, timesteps in zip(shares, spans, strict=True):
            severity = share / (0.08 + 2 * np.percentile(shares, 70))
            yield min(5, severity), f"is frozen from timestep {timesteps[0]} to {timesteps[-1]}, while the arm moves"

    def _lags(self, key: str, episodes: list[int]) -> Iterator[tuple[float, str]]:
        changes = [self.facts[key][episode]["change"] for episode in episodes]
        states = list(map(self._state, episodes))
        fps = self.dataset.fps

        def compute() -> memo.Facts:
            return {
                "curves": agreement_curves(changes, lambda n: self._summary(key, episodes[n])["cells"], states, fps)
            }

        # The slowest of the checks, so its result is cached for later runs.
        views = [self.facts[key][episode]["view"] for episode in episodes]
        digests = [xxh3_128_hexdigest(values.tobytes()) for values in (*changes, *views, *states)]
        return out_of_step(memo.remembered(f"lags {fps} {digests}", [], compute)["curves"], fps)


def _dead(facts: memo.Facts) -> str | None:
    if facts["is_black"].all():
        return "black"
    return "frozen" if len(facts["is_new"]) > 1 and not facts["is_new"][1:].any() else None
