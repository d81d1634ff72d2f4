"""The flags under `--policy.`."""

from dataclasses import dataclass, field
from typing import Literal

from vqtrain.config.schema import Group, architecture, check_bounds, flag, given_settings
from vqtrain.errors import UsageError

Scaling = Literal["MIN_MAX", "MEAN_STD", "IDENTITY"]

GUARDS = ("limit_range", "limit_speed", "blend_chunks")
# These send something off the machine, so no run inherits them from another.
UPLOADS = ("policy.push_to_hub", "wandb.enable", "trackio.space_id")
# These describe a launch, so a saved policy leaves them out.
LAUNCH_FIELDS = (
    "device",
    "path",
    "strict",
    "push_to_hub",
    "repo_id",
    "private",
    "tags",
    "license",
    "pretrained_backbone_weights",
)


@dataclass
class NormalizationConfig(Group):
    VISUAL: Literal["MEAN_STD", "IDENTITY"] = architecture(
        "MEAN_STD",
        "How pixels are scaled. MEAN_STD: with ImageNet's mean and standard deviation. IDENTITY: from 0 to 1.",
    )
    STATE: Scaling = architecture("MEAN_STD", "How state columns are scaled.")
    ACTION: Scaling = architecture("MIN_MAX", "How action columns are scaled.")


@dataclass(repr=False)
class PolicyConfig(Group):
    device: str | None = flag(
        "auto", "auto, cpu, cuda, cuda:1, mps or xpu. auto picks the first available of CUDA, MPS, XPU and the CPU."
    )
    path: str | None = flag(None, "Fine-tune this policy: a run, a checkpoint, a policy folder or a Hub id.")
    strict: bool = flag(
        True, "In a fine-tune, refuse data from a different robot. false loads the parts of the policy that fit."
    )
    push_to_hub: bool = flag(False, "Upload the finished policy to --policy.repo_id.")
    repo_id: str | None = flag(None, "The Hub repository to upload to.")
    private: bool | None = flag(None, "Whether the Hub repository must be private. Default: true.")
    tags: list[str] | None = flag(None, "More tags for the model card.")
    license: str | None = flag(None, "The licence that the model card names.")

    n_obs_steps: int = architecture(
        2,
        "Observed timesteps that the policy sees. Default: 1, or 2 with state_movement.",
        is_derived=True,
        at_least=1,
        at_most=1000,
    )
    n_action_pred_token: int = architecture(
        1, "How many chunks are predicted in training, starting at the newest timestep.", at_least=1, at_most=1000
    )
    action_chunk_size: int = architecture(
        8,
        "Actions in a chunk. Default: 8 to 100, depending on the data's rate and episodes.",
        is_derived=True,
        at_least=1,
        at_most=1000,
    )
    n_action_steps: int | None = flag(
        None,
        "Actions executed from each chunk. Default: half of the chunk, or all of it with per_input tokens.",
        at_least=1,
    )
    n_skipped_actions: int = flag(
        0, "Actions skipped at the start of each chunk, so that the robot runs ahead.", at_least=0
    )
    token_layout: Literal["per_step", "per_input"] = architecture(
        "per_step",
        "per_step: one token per timestep, with the newest images only. per_input: one token per input, as in LeRobot.",
    )
    relative_actions: list[int | None] | Literal["auto", "none"] = architecture(
        "auto",
        "Predict each action relative to the current position of its joint. auto finds the state column that follows "
        "each action. A list gives the state column of each action, or null.",
        at_least=0,
    )
    sum_velocities: bool = architecture(
        False,
        "Sum velocity actions into a path, so that short taps on a key or joystick are learned. Default: true if the "
        "data has such taps.",
        is_derived=True,
    )
    action_kinds: dict[str, Literal["position", "velocity", "switch", "plain", "angle", "quaternion", "rotvec"]] = flag(
        {},
        "Override the detected kind of a column or key, as '{NAME: KIND}'. Actions can be position, velocity, switch "
        "or plain. Actions and states can be angle, quaternion or rotvec.",
    )
    relative_states: dict[str, str] = architecture(
        {}, "Also give the policy the state vector KEY relative to OTHER. Write it as '{KEY: OTHER}'."
    )
    state_movement: bool = architecture(
        False, "Also give the policy each state column's change since the previous timestep."
    )
    normalization_mapping: NormalizationConfig = field(default_factory=NormalizationConfig)

    vision_backbone: str = architecture(
        "frozen",
        "The camera encoder: frozen (part of an ImageNet ResNet-18), small (trained from scratch), resnet18, resnet34, "
        "resnet50, or one that a package registers.",
    )
    pretrained_backbone_weights: str | None = flag(
        "auto",
        "The encoder's pretrained weights: a Hub id or a safetensors file. auto uses ImageNet weights. null uses none, "
        "and makes small the default encoder.",
    )
    use_hues: bool = architecture(True, "Give the default encoder the hue of each part of the image as an extra input.")
    use_group_norm: bool = architecture(
        False, "Use GroupNorm instead of BatchNorm. This cannot be used with pretrained weights."
    )
    spatial_softmax_num_keypoints: int = architecture(32, "Keypoints found in each image.", at_least=1)
    image_size: int | None = architecture(
        None,
        "Shrink images so that their longer side has this many pixels. Default: 192 (128 for other encoders), or no "
        "resizing with crop_shape. By default, the frozen encoder also enlarges a side of 72 to 143 pixels to 144.",
        at_least=8,
    )
    crop_shape: tuple[int, int] | Literal["auto"] | None = architecture(
        "auto", "[height, width] cut from the resized image. auto: 7/8 of each side. null: no crop.", at_least=1
    )
    crop_is_random: bool = flag(
        True, "Shift the images at random in training. The default encoder shifts only fixed cameras."
    )
    fixed_cameras: dict[str, bool] | bool | None = flag(
        None,
        "Whether a camera is fixed, as '{KEY: false}', or true or false for all. Default: detected from its images.",
    )

    n_vqvae_training_steps: int | None = flag(
        None,
        "How many of --steps train the tokenizer (phase 1). Default: 8% to 25%, or 0 if a fine-tune keeps the "
        "tokenizer.",
        is_derived=True,
        at_least=0,
    )
    vqvae_n_layers: int = architecture(
        1, "Residual layers in the tokenizer. Each layer gives one code per chunk.", at_least=1, at_most=64
    )
    vqvae_n_embed: int = architecture(24, "Codes in each layer's codebook.", at_least=1)
    vqvae_embedding_dim: int = architecture(32, "Width of a code's vector.", at_least=1)
    vqvae_enc_hidden_dim: int = architecture(128, "Width of the tokenizer's hidden layers.", at_least=1)

    gpt_block_size: int = architecture(64, "Maximum number of tokens that the transformer takes.", at_least=1)
    gpt_input_dim: int = architecture(128, "Width of a token.", at_least=1)
    gpt_hidden_dim: int = architecture(128, "Width of the transformer.", at_least=1)
    gpt_output_dim: int = architecture(128, "Width of the transformer's output, which the heads read.", at_least=1)
    gpt_n_layer: int = architecture(2, "Transformer blocks.", at_least=1, at_most=256)
    gpt_n_head: int = architecture(4, "Attention heads.", at_least=1)
    sequentially_select: bool = architecture(True, "Condition each code on the earlier ones.")
    bet_softmax_temperature: float = flag(
        0.5, "The temperature for sampling codes. 0 always picks the most likely code.", at_least=0
    )

    dropout: float = flag(0.0, "Dropout in the transformer.", at_least=0, below=1)
    state_noise: float = flag(
        0.03, "Noise on states in training, as a fraction of each column's standard deviation.", at_least=0
    )
    teacher_forcing: bool = flag(True, "Train offsets and later codes on the true codes, not on sampled ones.")
    mask_padding: bool = flag(True, "Ignore the padding before and after an episode in the transformer's loss.")
    primary_code_loss_weight: float = flag(5.0, "Weight of the first code's loss.", at_least=0)
    secondary_code_loss_weight: float = flag(0.5, "Weight of each later code's loss.", at_least=0)
    offset_loss_weight: float = flag(50.0, "Weight of the predicted chunk's absolute error.", at_least=0)
    ema_decay: float = flag(
        0.998,
        "Decay of the moving average of the weights, which is saved as the policy. 0 turns it off.",
        at_least=0,
        below=1,
    )

    optimizer_lr: float = flag(
        3e-3,
        "Peak learning rate of the transformer (phase 2). Default: 0.003, or at most 0.001 in a fine-tune that keeps "
        "its tokenizer.",
        is_derived=True,
        above=0,
    )
    optimizer_lr_backbone: float | None = flag(
        1e-4, "Peak learning rate of a pretrained encoder, with Adam. null: train it like the rest.", above=0
    )
    optimizer_betas: tuple[float, float] = flag((0.9, 0.99), "Adam's betas.", at_least=0, below=1)
    optimizer_eps: float = flag(1e-8, "Adam's epsilon.", above=0)
    optimizer_weight_decay: float = flag(0.05, "Weight decay of the transformer (phase 2).", at_least=0)
    optimizer_vqvae_lr: float = flag(1e-3, "Learning rate of the tokenizer (phase 1).", above=0)
    optimizer_vqvae_weight_decay: float = flag(1e-4, "Weight decay of the tokenizer (phase 1).", at_least=0)
    scheduler_warmup_steps: int | None = flag(
        None,
        "Warm-up steps of the transformer (phase 2). Default: 5% of that phase, and at most 500.",
        is_derived=True,
        at_least=0,
    )

    state_push: float = flag(
        0.1,
        "Perturb the robot's state in training, by about this fraction of each column's standard deviation, so that "
        "the policy learns to recover.",
        at_least=0,
    )
    smooth_offsets: bool = architecture(
        True, "Predict a chunk's offset as a smooth curve that is mostly the same for all codes."
    )
    waypoint_loss_weight: float = architecture(
        50.0,
        "Weight of the waypoint loss. The policy predicts the pose of the next grasp or release, and aims for it. "
        "Default: 50 if the arm stops to use a gripper, otherwise 0.",
        is_derived=True,
        at_least=0,
    )
    outline_loss_weight: float = architecture(
        30.0,
        "Weight of the auxiliary loss that predicts the rest of the episode from one image. It teaches the encoder "
        "where to look. Default: 30, or 0 with waypoints.",
        is_derived=True,
        at_least=0,
    )
    memory_steps: int = architecture(
        0,
        "How many earlier states the policy remembers. 0 means no memory. Default: enough for a whole episode if the "
        "data needs a memory, otherwise 0.",
        is_derived=True,
        at_least=0,
        at_most=1000,
    )
    memory_stride: int = architecture(
        1, "Timesteps from one remembered state to the next. Default: half a chunk.", is_derived=True, at_least=1
    )
    stage_loss_weight: float = flag(
        10.0, "With a memory: weight of the loss that predicts the task's stage from the history.", at_least=0
    )
    missed_grasp_share: float = flag(
        0.3,
        "With waypoints: fraction of the approaches that simulate a missed grasp, so that the policy learns to retry.",
        at_least=0,
        at_most=1,
    )
    camera_dropout: float = flag(
        0.5, "With waypoints: fraction of the samples in which the transformer sees no camera.", at_least=0, at_most=1
    )
    joint_blur: float = flag(
        0.2,
        "With waypoints: noise on the joint positions that a wrist camera's waypoint estimator reads, as a fraction of "
        "their standard deviation.",
        at_least=0,
    )
    action_head: str | None = architecture(None, "An action head that a package registers. Default: the built-in one.")
    loss_terms: dict[str, float] = flag({}, "Loss terms that a package registers, as '{NAME: WEIGHT}'.")
    transforms: list[str] = flag([], "Data transforms that a package registers. They run after the built-in ones.")
    use_tasks: bool = architecture(
        True,
        "Use observation['task'] as an input if the data has several tasks. Default: true, unless goal_keys is set.",
        is_derived=True,
    )
    goal_keys: list[str] = architecture(
        [], "States or cameras to use as goals. The policy gets their value at the end of the episode as goal.KEY."
    )
    goal_noise: float = flag(
        0.0,
        "Noise on goal states in training, as a fraction of each column's standard deviation. Use it if demonstrations "
        "end near their goal, but not exactly on it.",
        at_least=0,
    )
    limit_range: bool = flag(True, "Keep actions within the demonstrated range, plus 5% on each side.")
    limit_speed: bool = flag(True, "Move position targets at most 25% faster than the fastest demonstration.")
    blend_chunks: bool = flag(True, "Blend position targets smoothly from one chunk into the next.")

    @property
    def n_frames(self) -> int:
        """How many of the newest observed timesteps the cameras contribute to."""
        return self.n_obs_steps if self.token_layout == "per_input" else 1

    @property
    def query_steps(self) -> range:
        """The timestep, counted from the oldest observed one, at which each query's chunk starts."""
        return range(self.n_obs_steps - self.n_frames, self.n_obs_steps + self.n_action_pred_token - 1)

    @property
    def n_window_actions(self) -> int:
        return self.query_steps.stop + self.action_chunk_size - 1

    @property
    def n_executed_actions(self) -> int:
        if self.n_action_steps is not None:
            return self.n_action_steps
        if self.token_layout == "per_input":
            return max(1, self.action_chunk_size - self.n_skipped_actions)
        return max(1, self.action_chunk_size // 2)

    def validate(self) -> None:
        check_bounds(self, "policy.")
        if self.gpt_hidden_dim % self.gpt_n_head:
            raise UsageError(
                f"--policy.gpt_hidden_dim ({self.gpt_hidden_dim}) must be a multiple of "
                f"--policy.gpt_n_head ({self.gpt_n_head})."
            )
        is_fixed = "action_chunk_size" in given_settings(self)  # A derived chunk grows to fit.
        if is_fixed and self.n_skipped_actions + self.n_executed_actions > self.action_chunk_size:
            raise UsageError(
                f"--policy.n_action_steps ({self.n_executed_actions}) plus --policy.n_skipped_actions "
                f"({self.n_skipped_actions}) cannot exceed --policy.action_chunk_size ({self.action_chunk_size}). "
                "Lower one of the first two, or train with a longer chunk."
            )
        if self.pretrained_backbone_weights not in ("auto", None) and not self.takes_pretrained_weights:
            raise UsageError(
                "Pretrained weights need the frozen encoder, or a ResNet with BatchNorm. Pass "
                "--policy.pretrained_backbone_weights=null, or "
                "--policy.vision_backbone=resnet18 --policy.use_group_norm=false."
            )
        if len(set(self.goal_keys)) < len(self.goal_keys):
            raise UsageError(f"--policy.goal_keys names a key twice: {self.goal_keys}. Name each once.")
        if self.push_to_hub and not self.repo_id:
            raise UsageError("--policy.push_to_hub=true needs --policy.repo_id=USER/NAME.")

    @property
    def tells_tasks_apart(self) -> bool:
        return self.use_tasks or bool(self.goal_keys)

    @property
    def has_resnet(self) -> bool:
        return self.vision_backbone in ("resnet18", "resnet34", "resnet50")

    @property
    def takes_pretrained_weights(self) -> bool:
        """An encoder from a package may accept any weights."""
        return not self.use_group_norm if self.has_resnet else self.vision_backbone not in ("small", "foreground")

    @property
    def has_default_encoder(self) -> bool:
        return self.vision_backbone == "frozen"
