"""Finding videos that run early or late: each episode's images are shifted in time until they best match its joints."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vqtrain.data.unusual.comparison import Numbers, smoothed, spread

_LONGEST_SECONDS = 2.0
_SHORTEST_SECONDS = 0.1

Pair = tuple[Numbers, Numbers]
"""What the images show, and what the joints do, each (timesteps, columns)."""


def moves(values: NDArray[Any]) -> Numbers:
    """The change over two timesteps, which cancels the flicker of a key frame in every other one."""
    return np.asarray(values.astype(np.float64) - values[(np.arange(len(values)) - 2).clip(min=0)])


def _by_speed(changes: list[Numbers], states: list[Numbers]) -> Iterator[Pair]:
    """The images change most when the joints move fastest. This holds for a camera on the wrist too."""

    def speeds(state: Numbers) -> Numbers:
        speed = np.sqrt(np.abs(moves(state)))
        return np.column_stack([speed, np.linalg.norm(speed, axis=1), np.ones(len(speed))])

    rule = np.linalg.lstsq(np.concatenate(list(map(speeds, states))), np.sqrt(np.concatenate(changes)), rcond=1e-6)[0]
    for change, state in zip(changes, states, strict=True):
        yield np.sqrt(change)[:, None], (speeds(state) @ rule)[:, None]


def _by_direction(cells_of: Callable[[int], NDArray[Any]], states: list[Numbers]) -> Iterator[Pair]:
    """Predicts the joints' direction from where the image darkens and brightens, fitted on the other episodes."""

    def products(place: int) -> tuple[Numbers, Numbers, Numbers]:
        seen = moves(cells_of(place))
        return seen, seen.T @ seen, seen.T @ moves(states[place])

    squares = np.zeros(())
    crosses = np.zeros(())
    for _, square, cross in map(products, range(len(states))):
        squares = squares + square
        crosses = crosses + cross
    squares = squares + (0.01 * np.trace(squares) / len(squares) + 1e-9) * np.eye(len(squares))
    for state, (seen, square, cross) in zip(states, map(products, range(len(states))), strict=True):
        yield seen @ np.linalg.solve(squares - square, crosses - cross), moves(state)


def _agreement(pair: Pair, lags: range) -> Numbers:
    """At each lag, Fisher's transform of the correlation, which makes a rise from 0.9 to 0.99 large."""
    seen, done = (smoothed(values, 3)[2:] for values in pair)
    correlations = np.zeros(len(lags))
    for place, lag in enumerate(lags):
        if (n_timesteps := len(seen) - abs(lag)) >= max(6, len(seen) / 2):
            first = seen[max(lag, 0) :][:n_timesteps]
            second = done[max(-lag, 0) :][:n_timesteps]
            first = (first - first.mean(axis=0)).ravel()
            second = (second - second.mean(axis=0)).ravel()
            correlations[place] = first @ second / max(np.sqrt((first @ first) * (second @ second)), 1e-12)
    return np.arctanh(0.98 * correlations)


def agreement_curves(
    changes: list[Numbers], cells_of: Callable[[int], NDArray[Any]], states: list[Numbers], fps: float
) -> Numbers:
    """(episodes, lags). `cells_of` gives an episode's coarse images (timesteps, cells) by its index."""
    longest = round(min(_LONGEST_SECONDS * fps, float(np.median(list(map(len, states)))) / 3))
    lags = range(-longest, longest + 1)
    rules = (_by_speed(changes, states), _by_direction(cells_of, states))
    return np.asarray(np.mean([[_agreement(pair, lags) for pair in rule] for rule in rules], axis=0))


def out_of_step(curves: Numbers, fps: float) -> Iterator[tuple[float, str]]:
    """Each episode's severity and fault."""
    # Every camera lags a little, and the policy can learn a lag that all episodes share.
    usual_lag = int(np.median(curves, axis=0).argmax())
    fits = curves[:, usual_lag]
    gains = curves.max(axis=1) - curves[:, usual_lag]
    usual = np.median(fits)
    scatter = spread(fits)
    for curve, fit, gain in zip(curves, fits, gains, strict=True):
        lag = int(curve.argmax()) - usual_lag
        is_clear = abs(lag) >= max(2, _SHORTEST_SECONDS * fps) and curve.max() > max(0.4, usual - 3 * scatter - 0.3)
        if is_clear and (severity := gain / (0.2 + 3 * np.percentile(gains, 45))) > 1:
            side = "late" if lag > 0 else "early"
            yield min(5, severity), f"is out of sync with the joints: about {abs(lag) / fps:.2g} s {side}"
        else:
            yield (
                (usual - fit) / max(0.6, 0.5 * usual, 4 * scatter),
                "does not match the joints' movements, so the video may be from another episode",
            )
