"""How each LeRobot flag that vqtrain lacks under the same name is handled. None is dropped silently."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from vqtrain.config.schema import Settings
from vqtrain.config.values import coerce
from vqtrain.errors import UsageError

LEROBOT_MODEL: Settings = {
    "policy.token_layout": "per_input",
    "policy.relative_actions": "none",
    "policy.state_movement": False,
    "policy.vqvae_n_layers": 2,
    "policy.state_noise": 0.0,
    "policy.state_push": 0.0,
    "policy.smooth_offsets": False,
    "policy.outline_loss_weight": 0.0,
    "policy.waypoint_loss_weight": 0.0,
    "policy.memory_steps": 0,
    "policy.sum_velocities": False,
    "policy.use_tasks": False,
    "policy.fixed_cameras": False,
    "policy.teacher_forcing": False,
    "policy.mask_padding": False,
    "policy.ema_decay": 0.0,
    "policy.optimizer_lr_backbone": None,
}
"""The fixed properties of LeRobot's model, which its files therefore omit."""
# LeRobot's groups of flags that vqtrain lacks. A file nests them.
GROUPS = ("scheduler", "job", "accelerator", "ema", "parallelism")


@dataclass(frozen=True)
class Rule:
    """With `becomes`, the flag takes effect. Otherwise it is ignored, or refused unless its value is `harmless`."""

    patterns: tuple[str, ...]
    advice: str
    becomes: Callable[[Any], Settings] | None = None
    harmless: tuple[str, ...] | None = None


def _renamed(old: str, new: str) -> Rule:
    return Rule((old,), f"becomes --{new}", becomes=lambda value: {new: value})


def _needless(patterns: str, why: str) -> Rule:
    return Rule(tuple(patterns.split()), why)


def _refused(patterns: str, instead: str, *harmless: str) -> Rule:
    return Rule(tuple(patterns.split()), instead, harmless=("none", "null", *harmless))


def _unless_off(new: str) -> Callable[[Any], Settings]:
    """LeRobot also writes default values, which must not override another of its flags with the same meaning."""
    return lambda value: {} if str(value).lower() in ("no", "false", "none", "null") else {new: value}


def _keys_by_type(**flag_types: tuple[str, ...]) -> Callable[[Any], Settings]:
    def translate(value: Any) -> Settings:
        features = coerce(dict[str, Any] | None, value)
        if not features:
            return {}
        known = [kind for kinds in flag_types.values() for kind in kinds]
        if not all(isinstance(feature, dict) and feature.get("type") in known for feature in features.values()):
            raise ValueError(f"takes a mapping from each feature to its type ({' or '.join(known)}) and shape")
        return {
            f"dataset.{name}": [key for key, feature in features.items() if feature["type"] in kinds]
            for name, kinds in flag_types.items()
        }

    return translate


RULES = [
    _renamed("policy.pretrained_path", "policy.path"),
    _renamed("policy.compile_model", "compile"),
    _renamed("optimizer.lr", "policy.optimizer_lr"),
    _renamed("optimizer.betas", "policy.optimizer_betas"),
    _renamed("optimizer.eps", "policy.optimizer_eps"),
    _renamed("optimizer.weight_decay", "policy.optimizer_weight_decay"),
    _renamed("scheduler.num_warmup_steps", "policy.scheduler_warmup_steps"),
    _renamed("scheduler.num_vqvae_training_steps", "policy.n_vqvae_training_steps"),
    _renamed("accelerator.gradient_accumulation.steps", "gradient_accumulation_steps"),
    _renamed("ema.decay", "policy.ema_decay"),
    Rule(("accelerator.mixed_precision",), "becomes --mixed_precision", _unless_off("mixed_precision")),
    Rule(("accelerator.compile.enabled",), "becomes --compile", _unless_off("compile")),
    Rule(
        ("policy.use_amp",),
        "becomes --mixed_precision=bf16 or no",
        lambda value: {"mixed_precision": "bf16" if coerce(bool, value) else "no"},
    ),
    Rule(
        ("policy.input_features",),
        "becomes --dataset.camera_keys and --dataset.state_keys; shapes come from the data",
        _keys_by_type(camera_keys=("VISUAL",), state_keys=("STATE", "ENV")),
    ),
    Rule(
        ("policy.output_features",),
        "becomes --dataset.action_keys; shapes come from the data",
        _keys_by_type(action_keys=("ACTION",)),
    ),
    _needless(
        "tolerance_s", "images are matched to timesteps by their order if possible, otherwise by the nearest time"
    ),
    _needless(
        "dataset.video_backend dataset.return_uint8 dataset.depth_output_unit prefetch_factor persistent_workers "
        "dataloader_multiprocessing_context",
        "videos are decoded once into a cache, and there are no loader processes",
    ),
    _needless("dataset.use_imagenet_stats", "--policy.normalization_mapping.VISUAL sets how pixels are scaled"),
    _needless("dataset.image_transforms.?*", "the colour jitter of --dataset.image_transforms.enable has no settings"),
    _needless("use_policy_training_preset", "optimizer and scheduler flags always apply"),
    _needless("policy.mlp_hidden_dim", "LeRobot does not use it either"),
    _needless("policy.compile_mode", "the mode is set with accelerate launch --dynamo_mode"),
    _needless(
        "eval.batch_size eval.use_async_envs", "rollouts are always batched the same way, so that scores are repeatable"
    ),
    _needless("max_eval_samples", "held-out error uses at most 2,000 evenly spaced timesteps during training"),
    _needless(
        "env.fps env.features env.obs_type env.render_mode env.visualization_* env.observation_* "
        "env.max_parallel_tasks env.disable_env_checker",
        "vqtrain sets up the environment for the policy (use --env.kwargs for other settings)",
    ),
    _needless("wandb.disable_artifact wandb.add_tags", "only metrics and the config go to Weights & Biases"),
    _needless("job.image job.timeout job.detach job.tags", "a run always starts on this machine"),
    _needless("eval.recording_repo_id eval.recording_private", "rollouts are not recorded as datasets"),
    _refused(
        "accelerator.activation_checkpointing.mode", "the model is small; lower --batch_size if you run out of memory"
    ),
    _needless("accelerator.compile.*", "the backend and mode are set with accelerate launch --dynamo_backend"),
    _needless("accelerator accelerator.*", "vqtrain runs plain DDP, in float32 or bf16"),
    _refused(
        "parallelism.dp_shard parallelism.cfg_parallel parallelism.context_parallel.*", "vqtrain runs plain DDP", "1"
    ),
    _needless("parallelism parallelism.dp_replicate", "each of the launcher's processes holds the whole model"),
    _needless("ema ema.*", "the saved policy is always an average of the weights (see --policy.ema_decay)"),
    _refused("checkpoint_format", "checkpoints are always safetensors", "safetensors"),
    _needless("tf32", "TF32 is always on, except with --cudnn_deterministic"),
    _needless(
        "trackio.disable_artifact trackio.push_to_hub trackio.resume trackio.capture_console",
        "only metrics and the config go to Trackio, and to the Hub only with --trackio.space_id",
    ),
    _needless("dataset.streaming_* dataset.video_decoder_cache_size", "videos are decoded once into a cache"),
    _refused("dataset.storage_options", "download the files, and pass --dataset.root"),
    _refused("policy.type", "vqtrain trains VQ-BeT only, so remove this flag and those of the other policy", "vqbet"),
    _refused("env.discover_packages_path", "use --env.type=module:Id"),
    _refused("scheduler.type scheduler", "phase 2 always uses a warm-up and then a cosine schedule", "vqbet"),
    _refused("scheduler.num_cycles", "the cosine schedule always ends at the last step", "0.5"),
    _refused(
        "dataset.streaming", "choose episodes with --dataset.episodes, and only their files are downloaded", "false"
    ),
    _refused("dataset.subfolder", "download the files, and point --dataset.root at that folder", ""),
    _refused("dataset.repo_type", "download the files, and pass --dataset.root", "dataset"),
    _refused("policy.use_peft peft peft.*", "fine-tune the whole policy with --policy.path", "false"),
    _refused("policy.pretrained_revision", "use --policy.path=USER/NAME@REVISION"),
    _refused("policy.resize_shape policy.crop_ratio", "use --policy.image_size and --policy.crop_shape"),
    _refused(
        "reward_model reward_model.* sample_weighting sample_weighting.*", "choose episodes with --dataset.episodes"
    ),
    _refused("save_checkpoint_to_hub", "--policy.push_to_hub=true uploads the finished policy", "false"),
    _refused("job.target", "start vqtrain on the machine that should train", "local"),
    _refused("eval.recording", "--eval.n_videos records videos of rollouts", "false"),
]


def rule_for(name: str) -> Rule | None:
    return next((rule for rule in RULES if any(fnmatchcase(name, pattern) for pattern in rule.patterns)), None)


def translate(rule: Rule, name: str, value: Any) -> Settings:
    """The settings that replace a LeRobot flag. Empty if the flag is ignored."""
    if rule.becomes:
        return rule.becomes(value)
    if rule.harmless is not None and str(value).lower() not in rule.harmless:
        raise UsageError(f"--{name}={value} is not supported: {rule.advice}.")
    return {}
