"""The rule for each setting that is declared with `is_derived`. They depend on the data, and never on a task's name."""

import math
from dataclasses import replace

import numpy as np

from vqtrain.config.commands import TrainConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.config.schema import given_settings
from vqtrain.console import count
from vqtrain.data.dataset import Split
from vqtrain.errors import UsageError
from vqtrain.learning.grasps import find_grippers
from vqtrain.learning.memory_need import why_memory_is_needed
from vqtrain.learning.taps import is_tapped

_CHUNK_SECONDS = 0.8
_CHUNKS_PER_EPISODE = 8
_SHORTEST_CHUNK = 8
_LONGEST_CHUNK = 100
_MIN_STEPS = 3500
_MAX_STEPS = 30_000
_TIMESTEPS_PER_TRAINING_STEP = 8
# A robot may be slower than the demonstrations, and must still remember its start.
_EPISODES_REMEMBERED = 1.3
_MAX_MEMORY_STEPS = 256
_MIN_TUNING_STEPS = 1400
# At the learning rate of a new model, a short fine-tune forgets more than it learns from the new data.
_HIGHEST_TUNING_RATE = 1e-3


def tokenizer_length(steps: int) -> int:
    """8% of a run, as in LeRobot's PushT recipe. A short run gives it more: a quarter, up to 1,200 steps."""
    return min(20_000, max(1, steps * 2 // 25, min(steps // 4, 1200)))


def default_steps(split: Split) -> int:
    """Of a run that is not a fine-tune."""
    steps = _MIN_STEPS + len(split.training_timesteps) / _TIMESTEPS_PER_TRAINING_STEP
    return min(_MAX_STEPS, 500 * round(steps / 500))


def fitted(
    config: TrainConfig, split: Split, n_parts: int = 1, start: PolicyConfig | None = None
) -> tuple[TrainConfig, list[str]]:
    """`config` with the missing settings derived from the data, and a reason for each important one.

    A batch is split into `n_parts`. `start` is the config of the weights that the run starts from.
    """
    dataset = split.dataset
    given = given_settings(config)
    reasons = []
    policy = config.policy
    steps = config.steps
    batch_size = config.global_batch_size
    if "policy.n_obs_steps" not in given:
        policy = replace(policy, n_obs_steps=1 + policy.state_movement)
    if "policy.use_tasks" not in given:
        policy = replace(policy, use_tasks=not policy.goal_keys)
    if "policy.waypoint_loss_weight" not in given and not find_grippers(dataset):
        policy = replace(policy, waypoint_loss_weight=0.0)
    if "policy.outline_loss_weight" not in given and policy.waypoint_loss_weight:
        policy = replace(policy, outline_loss_weight=0.0)
    if "policy.action_chunk_size" not in given:
        length = float(np.median([len(dataset.episodes[e]) for e in split.training if e not in split.new]))
        size = round(min(_CHUNK_SECONDS * dataset.fps, length / _CHUNKS_PER_EPISODE, _LONGEST_CHUNK))
        needed = policy.n_skipped_actions + (policy.n_action_steps or policy.n_skipped_actions)
        policy = replace(policy, action_chunk_size=max(size, _SHORTEST_CHUNK, needed))
        reasons.append(
            f"chunks of {policy.action_chunk_size} actions, based on {dataset.fps:g} fps and episodes of {length:.0f} "
            "timesteps"
        )
    if "policy.sum_velocities" not in given:
        policy = replace(policy, sum_velocities=is_tapped(dataset, policy.action_chunk_size))
        if policy.sum_velocities:
            reasons.append("velocity actions are summed into a path, because they come in short taps")
    if "policy.memory_stride" not in given:
        policy = replace(policy, memory_stride=max(1, policy.action_chunk_size // 2))
    if "policy.memory_steps" not in given and (need := why_memory_is_needed(split)):
        length = float(np.quantile([len(dataset.episodes[e]) for e in split.training], 0.9))
        n_steps = math.ceil(_EPISODES_REMEMBERED * length / policy.memory_stride)
        policy = replace(policy, memory_steps=min(n_steps, _MAX_MEMORY_STEPS))
        reasons.append(f"a memory, because {need}")
    elif start and not policy.memory_steps and (need := why_memory_is_needed(split)):
        reasons.append(
            f"no memory, because the starting policy has none, although {need}. To add a memory, train without "
            "--policy.path"
        )
    if not (batch_size or config.batch_size):
        batch_size = next((size for size in (128, 64) if len(split.training) >= size), 32)
        # Without images, a sample costs almost nothing.
        batch_size = max(n_parts, batch_size if dataset.cameras else max(128, 2 * batch_size))
        cameras = count(len(dataset.cameras), "camera")
        reasons.append(f"batches of {batch_size}, based on {count(len(split.training), 'episode')} and {cameras}")
    if "steps" not in given:
        steps = max(default_steps(split), (policy.n_vqvae_training_steps or 0) + _MIN_STEPS)
    if start and policy.n_vqvae_training_steps is None and _relearns_tokenizer(split, steps, start):
        policy = replace(policy, n_vqvae_training_steps=tokenizer_length(steps))
        reasons.append("a new tokenizer, because the corrections contain new movements")
    if start and "policy.optimizer_lr" not in given:
        rate = start.optimizer_lr
        if not policy.n_vqvae_training_steps:
            rate = min(rate, _HIGHEST_TUNING_RATE)
        policy = replace(policy, optimizer_lr=rate)
    if "steps" not in given:
        why = f"{count(len(split.training_timesteps), 'timestep')} of demonstrations"
        if start and split.new and not policy.n_vqvae_training_steps:
            n_new = len(dataset.timesteps_of([episode for episode in split.new if episode in split.training]))
            steps = min(steps, 100 * round((_MIN_TUNING_STEPS + n_new / _TIMESTEPS_PER_TRAINING_STEP) / 100))
            why = f"a fine-tune on {count(n_new, 'new timestep')}"
        reasons.append(f"{steps:,} steps, based on {why}")
    return replace(config, policy=policy, steps=steps, global_batch_size=batch_size), reasons


def _relearns_tokenizer(split: Split, steps: int, start: PolicyConfig) -> bool:
    """Corrections need new codes. New codes invalidate the code head, so the run must be long enough to retrain it."""
    is_long = steps >= _MIN_STEPS and 2 * tokenizer_length(steps) >= (start.n_vqvae_training_steps or 0)
    return is_long and not all(map(split.dataset.is_whole, split.new))


def with_schedule(config: TrainConfig, saved: TrainConfig | None = None) -> TrainConfig:
    """`config` with the lengths that were left unset: the resumed run's, or else derived from `steps`."""
    policy = config.policy
    steps = config.steps
    length = policy.n_vqvae_training_steps
    warmup = policy.scheduler_warmup_steps
    save_freq = config.save_freq
    if saved:
        length = saved.policy.n_vqvae_training_steps
        warmup = saved.policy.scheduler_warmup_steps if warmup is None else warmup
        save_freq = saved.save_freq if save_freq is None else save_freq
    if length is None:
        length = 0 if policy.path else tokenizer_length(steps)
    if length == 0 and not policy.path:
        raise UsageError("--policy.n_vqvae_training_steps=0 needs a trained tokenizer, from --policy.path.")
    if length >= steps:
        raise UsageError(
            f"This run would never train the transformer: --steps={steps} counts both phases, and the tokenizer takes "
            f"{length}. Raise --steps, or start a new run with a lower --policy.n_vqvae_training_steps. To train only "
            "the tokenizer, remove --steps and pass --tokenizer_only=true."
        )
    warmup = min(500, (steps - length) // 20) if warmup is None else warmup
    if save_freq is None:
        # Each save is scored, which takes as long as a few hundred steps.
        save_freq = max(3000, steps // 5)
    return replace(
        config,
        policy=replace(policy, n_vqvae_training_steps=length, scheduler_warmup_steps=warmup),
        save_freq=save_freq,
    )
