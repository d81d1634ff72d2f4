"""Recorded episodes replayed with the policy at the controls: its own actions move the state that it sees next.

Frames, and any state that no action drives, are those of the recorded row that the robot has got to. So a robot that
stands still sees the same scene again, as it would on a table.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vqtrain.data.dataset import Dataset
from vqtrain.evaluation.drives import Drives
from vqtrain.evaluation.prediction import greedy_chunks
from vqtrain.policy.model import VQBeT

_MOST_PLANS = 200
# As shares of the episode: the time allowed, how far counts as through, and how long a standstill counts as a stall.
_TIME = 1.25
_THROUGH = 0.8
_STANDSTILL = 0.25
# A robot stands still while it covers less than this share of the ground that the demonstration did.
_STILL = 0.05
# In deviations. Further off, it has taken another route, and the recorded scene no longer answers it.
_ON_THE_PATH = 0.1
# It has run away once it is outside the demonstrated range by this share of that range.
_FAR = 0.25
# A joint that only trembles is measured by this share of the joints' mean size, not by its own.
_LEAST_SHARE = 0.25
# Among rows that are about as near, the one that keeps the demonstration's pace is taken.
_PACE_WEIGHT = 0.1


class Replay(NamedTuple):
    """One episode's."""

    departure: float  # the mean distance from the recorded path, in deviations of the state
    has_stalled: bool
    has_run_away: bool


def replays(
    model: VQBeT, dataset: Dataset, episodes: list[range], should_stop: Callable[[], bool]
) -> list[Replay] | None:
    config = model.config
    n_executed = model.config.n_executed_actions
    drives = Drives.of(dataset.space)
    columns = drives.columns
    gain = drives.gains
    is_position = drives.is_position
    recorded = dataset.state[:, columns]
    commands = drives.commands(dataset.actions)
    deviations, action_deviations = (_at_least_a_share(table.std(axis=0)) for table in (recorded, dataset.actions))
    timesteps, last = (np.array([episode[end] for episode in episodes]) for end in (0, -1))
    path = [recorded[timesteps]] * config.n_obs_steps
    reached = []
    distances = []
    advances = np.arange(2 * n_executed + 1)
    for _ in range(min(_MOST_PLANS, int(_TIME * max(map(len, episodes)) / n_executed) + 1)):
        if should_stop():
            return None
        observation = dataset.windows(timesteps, config).observation
        observation.state[..., columns] = torch.from_numpy(np.stack(path[-config.n_obs_steps :], axis=1)).float()
        executed = greedy_chunks(model, observation)[:, config.n_skipped_actions :][:, :n_executed]
        chunks = drives.commands(executed)
        for step in range(n_executed):
            # Only the departure from the recording is simulated, so the recorded actions repeat the recorded path.
            now = np.minimum(timesteps + step, last)
            then = np.minimum(timesteps + step + 1, last)
            miss = chunks[:, step] - commands[now] - is_position * (path[-1] - recorded[now])
            moved = path[-1] + recorded[then] - recorded[now] + gain * miss
            # A gripper that an object held open in the recording must not overshoot its target by that much.
            bounds = np.sort([path[-1], chunks[:, step], recorded[then]], axis=0)
            path.append(np.where(is_position, moved.clip(bounds[0], bounds[-1]), moved))
        ahead = np.minimum(timesteps[:, None] + advances, last[:, None])
        gaps = (np.abs(recorded[ahead] - path[-1][:, None]) / deviations).mean(axis=-1)
        # The actions count too: a gripper that closes on something makes progress that hardly shows in the state.
        sent = dataset.actions[np.maximum(ahead - 1, timesteps[:, None])]
        difference = gaps + (np.abs(sent - executed[:, -1:]) / action_deviations).mean(axis=-1)
        nearest = ((difference + 1e-3) * (1 + _PACE_WEIGHT * np.abs(advances / n_executed - 1))).argmin(axis=1)
        reached.append(timesteps)
        timesteps = ahead[np.arange(len(timesteps)), nearest]
        distances.append(gaps[np.arange(len(timesteps)), nearest])

    paths = np.stack(path, axis=1)
    low = recorded.min(axis=0)
    high = recorded.max(axis=0)
    results = []
    for episode, own, places, gaps in zip(episodes, paths, np.transpose(reached), np.transpose(distances), strict=True):
        # Past the recording's end, nothing is known of what the robot should do.
        n_plans = max(1, int((places < episode.start + _THROUGH * len(episode)).sum()))
        own = own[: config.n_obs_steps + n_plans * n_executed]
        lately = own[-int(_STANDSTILL * len(episode)) - 1 :]
        left = recorded[places[-1] : episode.stop]
        least = _STILL * _extent(recorded[episode] / deviations)
        results.append(
            Replay(
                departure=float(gaps[:n_plans].mean()),
                has_stalled=n_plans == len(places)
                and gaps[-1] < _ON_THE_PATH
                and _extent(lately / deviations)
                < least
                < _extent(left / deviations),  # To rest at the end is no stall.
                has_run_away=bool((np.maximum(low - own, own - high) > _FAR * _at_least_a_share(high - low)).any()),
            )
        )
    return results


def _extent(path: NDArray[np.float32]) -> float:
    return float(np.ptp(path, axis=0).mean())


def _at_least_a_share(sizes: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.maximum(sizes, _LEAST_SHARE * sizes.mean() + 1e-12))
