"""Offline replay of recorded episodes: the policy's actions move the state that it sees next.

Images, and any state that no action drives, come from the recorded timestep that the robot has reached. So a robot that
stands still sees the same scene again, as a real one would.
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
# As shares of the episode: the time allowed, how far counts as complete, and how long a standstill counts as a stall.
_TIME = 1.25
_COMPLETE = 0.8
_STANDSTILL = 0.25
# A robot stands still while it covers less than this share of the demonstration's distance.
_STILL = 0.05
# In standard deviations. Further off, the robot has taken another route, and the recorded scene no longer applies.
_ON_THE_PATH = 0.1
# It has run away once it is outside the demonstrated range by this share of that range.
_FAR = 0.25
# A joint that only jitters is scaled by this share of the joints' mean size, not by its own size.
_LEAST_SHARE = 0.25
# Among timesteps that are about equally near, prefer the one that keeps the demonstration's pace.
_PACE_WEIGHT = 0.1


class Replay(NamedTuple):
    """The result of one episode."""

    departure: float  # the mean distance from the recorded path, in standard deviations of the state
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
    deviations = _at_least_a_share(recorded.std(axis=0))
    action_deviations = _at_least_a_share(dataset.actions.std(axis=0))
    timesteps = np.array([episode[0] for episode in episodes])
    last = np.array([episode[-1] for episode in episodes])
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
        # The actions count too: a gripper that closes on an object makes progress that hardly shows in the state.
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
    by_episode = zip(episodes, paths, np.transpose(reached), np.transpose(distances), strict=True)
    for episode, poses, visited, gaps in by_episode:
        # Past the recording's end, we do not know what the robot should do.
        n_plans = max(1, int((visited < episode.start + _COMPLETE * len(episode)).sum()))
        poses = poses[: config.n_obs_steps + n_plans * n_executed]
        recent = poses[-int(_STANDSTILL * len(episode)) - 1 :]
        remaining = recorded[visited[-1] : episode.stop]
        least = _STILL * _extent(recorded[episode] / deviations)
        # Resting at the end of the episode is not a stall, so some motion must remain.
        has_stalled = (
            n_plans == len(visited)
            and gaps[-1] < _ON_THE_PATH
            and _extent(recent / deviations) < least < _extent(remaining / deviations)
        )
        excess = np.maximum(low - poses, poses - high)
        has_run_away = bool((excess > _FAR * _at_least_a_share(high - low)).any())
        results.append(Replay(float(gaps[:n_plans].mean()), has_stalled, has_run_away))
    return results


def _extent(path: NDArray[np.float32]) -> float:
    return float(np.ptp(path, axis=0).mean())


def _at_least_a_share(sizes: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.maximum(sizes, _LEAST_SHARE * sizes.mean() + 1e-12))
