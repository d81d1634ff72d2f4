"""Checks of an episode's states and actions: a shaky hand, a stuck arm, an early end, a different path."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.data.unusual.comparison import Anomaly, Numbers, excess, isolation, scaled, smoothed

_TREMOR_SECONDS = 0.3
_POINTS_ON_A_PATH = 16


class MotionCheck:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.drives = dataset.space.drives
        self.state = scaled(dataset.present_state)
        self.actions = scaled(dataset.actions)
        self.action_names = [name for vector in dataset.action_vectors for name in vector.names]
        self.state_names = [name for vector in dataset.state_vectors for name in vector.names]
        self.width = max(3, round(_TREMOR_SECONDS * dataset.fps))
        self.path = self.state if self.state.size else self.actions

    def anomalies(self, episodes: list[int]) -> Iterator[Anomaly]:
        spans = [
            slice(timesteps.start, timesteps.stop) for timesteps in map(self.dataset.episodes.__getitem__, episodes)
        ]
        for check in (
            self._still,
            self._shaky,
            self._saturated,
            self._unfollowed,
            self._short,
            self._other_path,
            self._copied,
        ):
            for place, severity, reason in check(spans, episodes):
                if severity > 1:
                    yield Anomaly(episodes[place], float(severity), reason)

    def _still(self, spans: list[slice], episodes: list[int]) -> Iterator[tuple[int, float, str]]:
        robots = list(self.drives.values()) or slice(None)
        for table, reason in (
            (self.state[:, robots], "The arm moves very little"),
            (self.actions, "The actions change very little"),
        ):
            travels = np.array([np.ptp(smoothed(table[span], self.width), axis=0).sum() for span in spans])
            for place, share in enumerate(travels / np.median(travels) if np.median(travels) else []):
                yield place, 0.15 / max(share, 0.03), f"{reason}: only {share:.0%} of the usual amount."

    def _worst_columns(self, values: Numbers, floor: float) -> Iterator[tuple[int, float, int, float]]:
        """Per episode of `values` (episodes, columns): index, severity, worst column, and its ratio to the median."""
        usual = np.median(values, axis=0)
        # A column in which hardly anything happens gets the allowance of the others.
        ratios = values / (usual + 0.25 * usual.mean() + floor)
        severities = np.minimum(excess(ratios.max(axis=1), 2), np.log(np.maximum(ratios.max(axis=1), 1)) / np.log(2))
        for place, column in enumerate(ratios.argmax(axis=1)):
            yield place, severities[place], column, ratios[place, column]

    def _shaky(self, spans: list[slice], episodes: list[int]) -> Iterator[tuple[int, float, str]]:
        def jitter(actions: Numbers) -> Numbers:
            """How much shorter the path gets when smoothed. Only a tremor shortens it; a quick move does not."""
            raw, smooth = (np.abs(np.diff(a, axis=0)).sum(axis=0) for a in (actions, smoothed(actions, self.width)))
            return np.asarray(np.maximum(raw - smooth, 0) / len(actions))

        shakes = np.array([jitter(self.actions[span]) for span in spans])
        for place, severity, column, ratio in self._worst_columns(shakes, floor=0.01):
            yield (
                place,
                severity,
                f"The actions are shaky: {self.action_names[column]} shakes {ratio:.0f} times as much as usual.",
            )

    def _saturated(self, spans: list[slice], episodes: list[int]) -> Iterator[tuple[int, float, str]]:
        table = self.dataset.actions
        limits = table.min(axis=0), table.max(axis=0)
        is_switch = np.array([bool(joint.levels) for joint in self.dataset.space.joints]) | (limits[0] == limits[1])

        def share_pinned(actions: NDArray[np.float32]) -> Numbers:
            is_pinned = np.zeros(actions.shape, bool)
            for extreme, limit in zip((actions.min(axis=0), actions.max(axis=0)), limits, strict=True):
                # An arm may well rest where it began or ended, and a velocity at zero.
                is_rest = (extreme == 0) | ((extreme != limit) & ((extreme == actions[0]) | (extreme == actions[-1])))
                is_pinned |= (actions == extreme) & ~is_rest
            # If the whole arm rests, for example at its farthest target, no limit is holding it back.
            is_moving = (
                np.diff(actions[:, ~is_switch], axis=0, prepend=np.nan).any(axis=1)
                | ~self.dataset.space.mask("position").any()
            )
            return np.asarray((is_pinned & np.reshape(is_moving, (-1, 1))).mean(axis=0) * ~is_switch)

        shares = np.array([share_pinned(table[span]) for span in spans])
        usual, high = np.percentile(shares, [50, 80], axis=0)
        severities = (shares - high) / np.maximum(0.2, 3 * (high - usual))
        for place, column in enumerate(severities.argmax(axis=1)):
            yield (
                place,
                severities[place, column],
                (
                    f"The actions are saturated: {self.action_names[column]} is at its limit in "
                    f"{shares[place, column]:.0%} of the timesteps (usually {usual[column]:.0%})."
                ),
            )

    def _unfollowed(self, spans: list[slice], episodes: list[int]) -> Iterator[tuple[int, float, str]]:
        def miss(action: int, span: slice) -> float:
            joint = self.dataset.space.joints[action]
            state = self.dataset.state[span, self.drives[action]]
            actions = self.dataset.actions[span, action]
            if len(state) < 2:
                return 0
            error = float(np.abs(smoothed(joint.tracking_errors(actions, state), self.width)).mean())
            return error * self.width if joint.kind == "velocity" else error  # A velocity's errors add up.

        if self.drives:
            deviations = self.dataset.state[:, list(self.drives.values())].std(axis=0) + 1e-12
            misses = np.array([[miss(action, span) for action in self.drives] for span in spans]) / deviations
            for place, severity, column, ratio in self._worst_columns(misses, floor=0.03):
                joint = self.state_names[list(self.drives.values())[column]]
                yield (
                    place,
                    severity,
                    f"The arm does not follow its actions: the tracking error of {joint} is {ratio:.0f} times the "
                    "usual one.",
                )

    def _short(self, spans: list[slice], episodes: list[int]) -> Iterator[tuple[int, float, str]]:
        lengths = np.array([span.stop - span.start for span in spans], np.float64)
        ends = isolation(self.path[[span.stop - 1 for span in spans]]) + 0.05
        # A quick demonstration is not a problem, so one that is only somewhat short must also end in an odd place.
        severities = np.maximum(
            excess(1 / lengths, 1.8, 3.5), np.minimum(excess(1 / lengths, 1.25, 2), excess(ends, 2.5, 3))
        )
        for place, severity in enumerate(severities):
            yield (
                place,
                severity,
                f"It seems cut short: it has {lengths[place]:.0f} timesteps, and a typical episode has "
                f"{np.median(lengths):.0f}.",
            )

    def _other_path(self, spans: list[slice], episodes: list[int]) -> Iterator[tuple[int, float, str]]:
        def path(values: Numbers) -> Numbers:
            """Resampled at even distances, so that speed and pauses do not count."""
            values = smoothed(values, self.width)
            distance = np.linalg.norm(np.diff(values, axis=0, prepend=values[:1]), axis=1).cumsum()
            timesteps = np.searchsorted(distance, np.linspace(0, distance[-1], _POINTS_ON_A_PATH))
            return np.asarray(values[timesteps.clip(max=len(distance) - 1)])

        distances = isolation(np.array([path(self.path[span]) for span in spans])) + 0.05
        for place, severity in enumerate(excess(distances, 2.5)):
            yield (
                place,
                severity,
                (
                    "Its path is different from the other episodes: it is "
                    f"{distances[place] / np.median(distances):.1f} times as far from them as usual."
                ),
            )

    def _copied(self, spans: list[slice], episodes: list[int]) -> Iterator[tuple[int, float, str]]:
        firsts: dict[bytes, int] = {}
        originals = [
            firsts.setdefault(self.state[s].tobytes() + self.actions[s].tobytes(), n) for n, s in enumerate(spans)
        ]
        for place, original in enumerate(originals):
            if original != place and 2 * len(firsts) > len(spans):
                yield place, 2, f"It is a copy of episode {episodes[original]}."
