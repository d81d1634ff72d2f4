"""Episodes in a simulator, and their scores."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium
import numpy as np

from vqtrain import console
from vqtrain.control.description import describe as describe_policy
from vqtrain.control.network import TorchNetwork
from vqtrain.control.policy import our_errors
from vqtrain.evaluation import status_scores
from vqtrain.evaluation.chance import wilson_interval
from vqtrain.evaluation.delays import CameraDelay
from vqtrain.evaluation.environments import Environment
from vqtrain.files import json_bytes, replace_file
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.inputs import TASK, read_observation
from vqtrain.runtime.runner import Options, Runner
from vqtrain.runtime.spec import ASSUMED_FPS
from vqtrain.runtime.status import Status
from vqtrain.video_writer import VideoWriter

RESULTS = "eval.json"
VIDEOS = "videos"
# Rounding depends on a batch's size, and contact physics magnifies it. So a seed always runs at the same index in a
# batch of the same size, however many episodes or ranks there are.
_BATCH_SIZE = 10


@dataclass
class Rollout:
    seed: int
    success: bool | None = None  # None where the environment does not say
    rewards: list[float] = field(default_factory=list)
    outcome: str | None = None  # the environment's description of how it ended
    info: dict[str, float] = field(default_factory=dict)  # the last value of each number that the environment gave
    video: bytes | None = None
    status_times: status_scores.StatusTimes | None = None  # None for a policy without a status


def _numbers_in(info: dict[str, Any]) -> dict[str, float]:
    """A flag counts as 0 or 1."""
    numbers = {str(name): value for name, value in info.items() if isinstance(value, Real | np.bool_)}
    return {name: float(value) for name, value in numbers.items() if math.isfinite(value)}


def seed_groups(first_seed: int, n_episodes: int) -> list[range]:
    """The seeds that run together."""
    stop = first_seed + n_episodes
    starts = range(first_seed - first_seed % _BATCH_SIZE, stop, _BATCH_SIZE)
    return [range(max(start, first_seed), min(start + _BATCH_SIZE, stop)) for start in starts]


class _Episode:
    """One episode in progress."""

    def __init__(self, environment: Environment, env: gymnasium.Env[Any, Any], seed: int, fps: float | None) -> None:
        self.environment = environment
        self.env = env
        self.rollout = Rollout(seed)
        self.is_over = False
        self._delayed = CameraDelay([camera.key for camera in environment.features.cameras], environment.camera_delay)
        self.observation = self._delayed(environment.observe(env.reset(seed=seed)[0], seed))
        self._n_steps = 0
        self._n_after = 0  # control steps left to run after a success
        self.video = VideoWriter(fps) if fps and env.render_mode == "rgb_array" else None
        self._record_frame()

    def _record_frame(self) -> None:
        try:
            if self.video:
                self.video.add(np.asarray(self.env.render()))
        except gymnasium.error.Error as error:
            console.warn(f"Rollout videos cannot be recorded: {error}")
            self.video = None

    def step(self, action: np.ndarray, status: Status, is_watched: bool) -> None:
        """`is_watched` is whether the policy will use the next images."""
        if status.progress is not None:
            self.rollout.status_times = self.rollout.status_times or status_scores.StatusTimes(
                self.environment.features.fps or ASSUMED_FPS, self.environment.seconds_after_success
            )
            self.rollout.status_times.note(self._n_steps, status)
        self._n_steps += 1
        if hasattr(arm := self.env.unwrapped, "is_watched"):
            arm.is_watched = is_watched
        space: Any = self.env.action_space
        bounded = action.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)
        observation, reward, terminated, truncated, info = self.env.step(bounded)
        self.observation = self._delayed(self.environment.observe(observation, self.rollout.seed))
        rollout = self.rollout
        if self._n_after:
            self._n_after -= 1
            self.is_over = not self._n_after or bool(status.is_finished)
            return
        rollout.rewards.append(float(reward))
        rollout.info |= _numbers_in(info)
        if (success := info.get("is_success", info.get("success"))) is not None:
            rollout.success = bool(rollout.success or success)
        self._record_frame()
        if terminated or truncated:
            rollout.outcome = info["outcome"] if isinstance(info.get("outcome"), str) else None
            rollout.video = self.video.finish() if self.video else None
            # The simulated arms can continue after a success, which gives the policy time to finish its task.
            goes_on = rollout.success and rollout.status_times and not status.is_finished and hasattr(arm, "is_watched")
            seconds = self.environment.seconds_after_success + 1
            self._n_after = round(seconds * (self.environment.features.fps or ASSUMED_FPS)) + 1 if goes_on else 0
            self.is_over = not self._n_after


def roll_out(
    model: VQBeT,
    environment: Environment,
    groups: list[range],
    filmed: range,
    should_stop: Callable[[], bool] = lambda: False,
    show: Callable[[int], None] = lambda done: None,
    options: Options | None = None,
) -> list[Rollout]:
    spec = describe_policy(model)
    episodes = list[Rollout]()
    runner = Runner(spec, TorchNetwork(model), console.warn, replace(options or Options(), trusts_readings=True))
    for seeds in groups:
        with contextlib.ExitStack() as open_envs:
            by_slot = {}
            for seed in seeds:
                env = open_envs.enter_context(environment.make(seed in filmed))
                video_fps = (model.features.fps or ASSUMED_FPS) if seed in filmed else None
                by_slot[seed % _BATCH_SIZE] = _Episode(environment, env, seed, video_fps)
            runner.reset(seed=seeds.start - seeds.start % _BATCH_SIZE)
            batch: list[dict[str, Any]] = []
            while running := {slot: episode for slot, episode in by_slot.items() if not episode.is_over}:
                if should_stop():
                    return episodes
                # An empty slot keeps its last state. It gets live images, or it would seem to have a frozen camera.
                live = running[min(running)].observation
                images = {camera.key: live[camera.key] for camera in model.features.cameras}
                batch = [
                    running[slot].observation if slot in running else last | images
                    for slot, last in enumerate(batch or [live] * _BATCH_SIZE)
                ]
                stacked: dict[str, Any] = {
                    key: np.stack([seen[key] for seen in batch]) for key in model.features.input_keys
                }
                stacked[TASK] = [seen[TASK] for seen in batch]
                with our_errors():
                    actions = runner.act(read_observation(stacked, spec))
                is_watched = runner.steps_to_prediction < spec["n_frames"] + environment.camera_delay
                for slot, episode in running.items():
                    episode.step(actions[slot], runner.statuses[slot], is_watched)
        episodes += [episode.rollout for episode in by_slot.values()]
        show(len(episodes))
    if runner.n_waits:
        console.warn(
            f"With a delay of {runner.options.delay} control steps, the robot ran out of actions and had to wait. This "
            "score does not include the waiting. Train with a longer --policy.action_chunk_size."
        )
    return episodes


def score(episodes: list[Rollout]) -> dict[str, Any]:
    episodes = sorted(episodes, key=lambda episode: episode.seed)
    successes = sum(bool(episode.success) for episode in episodes)
    n = len(episodes)
    is_success_known = any(episode.success is not None for episode in episodes)
    info_names = sorted({name for episode in episodes for name in episode.info})
    rows = [
        {
            "seed": e.seed,
            "success": e.success,
            "max_reward": max(e.rewards),
            "final_reward": e.rewards[-1],
            "steps": len(e.rewards),
            "info": e.info,
        }
        | ({"outcome": e.outcome} if e.outcome else {})
        for e in episodes
    ]
    return {
        "n_episodes": n,
        "success_rate": successes / n if is_success_known else None,
        "success_interval": wilson_interval(successes, n) if is_success_known else None,
        "mean_max_reward": sum(max(episode.rewards) for episode in episodes) / n,
        "mean_final_reward": sum(episode.rewards[-1] for episode in episodes) / n,
        "mean_info": {name: mean(e.info[name] for e in episodes if name in e.info) for name in info_names},
        "episodes": rows,
    } | status_scores.score(
        [(e.success, len(e.rewards), e.status_times) for e in episodes if e.status_times and is_success_known]
    )


def describe(scores: dict[str, Any]) -> str:
    success = "success unknown (the environment gives no is_success)"
    if scores["success_rate"] is not None:
        low, high = scores["success_interval"]
        success = f"success rate {scores['success_rate']:.1%} (95% interval {low:.1%} to {high:.1%})"
    outcomes = Counter(episode["outcome"] for episode in scores["episodes"] if "outcome" in episode)
    return (
        f"{success} in {console.count(scores['n_episodes'], 'episode')}; "
        f"mean max reward {scores['mean_max_reward']:.3f}, mean final reward {scores['mean_final_reward']:.3f}"
        + "".join(f"; {outcome}: {times}" for outcome, times in outcomes.most_common(5))
        + status_scores.describe(scores)
    )


def write_results(folder: Path, results: dict[str, Any], episodes: list[Rollout]) -> None:
    videos = {f"{VIDEOS}/seed_{episode.seed}.mp4": episode.video for episode in episodes if episode.video}
    for name, video in list(videos.items()):
        (folder / VIDEOS).mkdir(exist_ok=True)
        if not _replace_unless_open(folder / name, video):
            del videos[name]
    _replace_unless_open(folder / RESULTS, json_bytes(results | {"videos": list(videos)}))


def _replace_unless_open(path: Path, content: bytes) -> bool:
    """Windows cannot replace a file that another program has open, such as a video in a player."""
    try:
        replace_file(path, content)
    except PermissionError as error:
        if error.filename2 is None:  # The write failed, not the rename.
            raise
        console.warn(f"{path} is open in another program, so it still shows an earlier evaluation.")
        return False
    return True
