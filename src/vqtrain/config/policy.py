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
        "MEAN_STD", "Pixels: ImageNet's mean and standard deviation, or 0 to 1."
    )
    STATE: Scaling = architecture("MEAN_STD", "How state columns are scaled.")
    ACTION: Scaling = architecture("MIN_MAX", "How action columns are scaled.")


@dataclass(repr=False)
class PolicyConfig(Group):
    device: str | None = flag("auto", "auto (CUDA, else MPS, else XPU, else the CPU), cpu, cuda, cuda:1, mps or xpu.")
    path: str | None = flag(None, "Fine-tune this policy: a run, a checkpoint, a policy folder or a Hub id.")
    strict: bool = flag(
        True, "Refuse data from another robot than the fine-tuned policy's. false: load the parts that fit."
    )
    push_to_hub: bool = flag(False, "Upload the finished policy to --policy.repo_id.")
    repo_id: str | None = flag(None, "The Hub repository to upload to.")
    private: bool | None = flag(None, "Whether the Hub repository must be private. Unset: it must.")
    tags: list[str] | None = flag(None, "More tags for the model card.")
    license: str | None = flag(None, "The licence that the model card names.")

    n_obs_steps: int = architecture(
        2,
        "Observed timesteps that the policy sees. Unset: 1, or 2 with state_movement.",
        is_derived=True,
        at_least=1,
        at_most=1000,
    )
    n_action_pred_token: int = architecture(
        1, "Chunks predicted in training, from the newest timestep on.", at_least=1, at_most=1000
    )
    action_chunk_size: int = architecture(
        8,
        "Actions in a chunk. Unset: 8 to 100, depending on the data's rate and episodes.",
        is_derived=True,
        at_least=1,
        at_most=1000,
    )
    n_action_steps: int | None = flag(
        None, "Actions executed from each chunk. Unset: all with per_input tokens, else half.", at_least=1
    )
    n_skipped_actions: int = flag(
        0, "Actions skipped at the start of each chunk, so that the robot runs ahead.", at_least=0
    )
    token_layout: Literal["per_step", "per_input"] = architecture(
        "per_step",
        "per_step: one token per timestep, with the newest images only. per_input: one per input, as in LeRobot.",
    )
    relative_actions: list[int | None] | Literal["auto", "none"] = architecture(
        "auto",
        "Predict an action as its distance from the joint that it commands. auto pairs each action with the state "
        "column that follows it; a list gives each action's state column, or null.",
        at_least=0,
    )
    sum_velocities: bool = architecture(
        False,
        "Learn velocities as the path that they add up to, so that short taps of a key or a stick count. "
        "Unset: if the data has such taps.",
        is_derived=True,
    )
    action_kinds: dict[str, Literal["position", "velocity", "switch", "plain", "angle", "quaternion", "rotvec"]] = flag(
        {},
        "Override the detected kind of a column or a key, as '{NAME: KIND}': position, velocity, switch, plain, or for "
        "actions and states angle, quaternion or rotvec.",
    )
    relative_states: dict[str, str] = architecture(
        {}, "As '{KEY: OTHER}': also give the state vector KEY relative to OTHER."
    )
    state_movement: bool = architecture(False, "Also give each state column's change since the previous timestep.")
    normalization_mapping: NormalizationConfig = field(default_factory=NormalizationConfig)

    vision_backbone: str = architecture(
        "frozen",
        "The camera encoder: frozen (part of an ImageNet ResNet-18), small (from scratch), resnet18, 34 or 50, or one "
        "that a package registers.",
    )
    pretrained_backbone_weights: str | None = flag(
        "auto", "A Hub id or a safetensors file. auto: ImageNet's. null: none, and by default the small encoder."
    )
    use_hues: bool = architecture(True, "Give the default encoder the hue of each part of the image as an extra input.")
    use_group_norm: bool = architecture(False, "GroupNorm in place of BatchNorm. Excludes pretrained weights.")
    spatial_softmax_num_keypoints: int = architecture(32, "Keypoints found in each image.", at_least=1)
    image_size: int | None = architecture(
        None,
        "Shrink images to this longer side. Unset: 192 (128 for other encoders), or none with crop_shape; and the "
        "default encoder enlarges a side of 72 to 143 to 144.",
        at_least=8,
    )
    crop_shape: tuple[int, int] | Literal["auto"] | None = architecture(
        "auto", "[height, width] cut from the resized image. auto: 7/8 of each side. null: no crop.", at_least=1
    )
    crop_is_random: bool = flag(
        True, "Shift the images at random in training. The default encoder shifts only fixed cameras."
    )
    fixed_cameras: dict[str, bool] | bool | None = flag(
        None, "Whether a camera is fixed, as '{KEY: false}', or true or false for all. Unset: detected from its images."
    )

    n_vqvae_training_steps: int | None = flag(
        None,
        "Training steps of the tokenizer (phase 1), out of --steps. Unset: 8% to 25%, or 0 if it is kept.",
        is_derived=True,
        at_least=0,
    )
    vqvae_n_layers: int = architecture(1, "Residual layers, so codes per chunk.", at_least=1, at_most=64)
    vqvae_n_embed: int = architecture(24, "Codes in each layer's codebook.", at_least=1)
    vqvae_embedding_dim: int = architecture(32, "Width of a code's vector.", at_least=1)
    vqvae_enc_hidden_dim: int = architecture(128, "Width of the tokenizer's hidden layers.", at_least=1)

    gpt_block_size: int = architecture(64, "Maximum number of tokens that the transformer takes.", at_least=1)
    gpt_input_dim: int = architecture(128, "Width of a token.", at_least=1)
    gpt_hidden_dim: int = architecture(128, "Width of the transformer.", at_least=1)
    gpt_output_dim: int = architecture(128, "Width of what the heads read.", at_least=1)
    gpt_n_layer: int = architecture(2, "Transformer blocks.", at_least=1, at_most=256)
    gpt_n_head: int = architecture(4, "Attention heads.", at_least=1)
    sequentially_select: bool = architecture(True, "Condition each code on the earlier ones.")
    bet_softmax_temperature: float = flag(0.5, "Temperature at which codes are sampled; 0 is greedy.", at_least=0)

    dropout: float = flag(0.0, "Dropout in the transformer.", at_least=0, below=1)
    state_noise: float = flag(
        0.03, "Noise on states in training, as a share of each column's standard deviation.", at_least=0
    )
    teacher_forcing: bool = flag(True, "Train offsets and later codes on the true codes, not on sampled ones.")
    mask_padding: bool = flag(True, "Leave the padding beyond an episode's ends out of the transformer's loss.")
    primary_code_loss_weight: float = flag(5.0, "Weight of the first code's loss.", at_least=0)
    secondary_code_loss_weight: float = flag(0.5, "Weight of each later code's loss.", at_least=0)
    offset_loss_weight: float = flag(50.0, "Weight of the predicted chunk's absolute error.", at_least=0)
    ema_decay: float = flag(
        0.998, "Decay of the weight average that is saved as the policy; 0: none.", at_least=0, below=1
    )

    optimizer_lr: float = flag(
        3e-3,
        "Peak learning rate of phase 2. Unset: 0.003, or at most 0.001 in a fine-tune that keeps its tokenizer.",
        is_derived=True,
        above=0,
    )
    optimizer_lr_backbone: float | None = flag(
        1e-4, "Peak learning rate of a pretrained encoder, with Adam. null: train it like the rest.", above=0
    )
    optimizer_betas: tuple[float, float] = flag((0.9, 0.99), "Adam's betas.", at_least=0, below=1)
    optimizer_eps: float = flag(1e-8, "Adam's epsilon.", above=0)
    optimizer_weight_decay: float = flag(0.05, "Weight decay of phase 2.", at_least=0)
    optimizer_vqvae_lr: float = flag(1e-3, "Learning rate of phase 1.", above=0)
    optimizer_vqvae_weight_decay: float = flag(1e-4, "Weight decay of phase 1.", at_least=0)
    scheduler_warmup_steps: int | None = flag(
        None, "Warm-up steps of phase 2. Unset: a twentieth of it, 500 at most.", is_derived=True, at_least=0
    )

    state_push: float = flag(
        0.1,
        "Perturb the robot's state in training, by about this share of each column's standard deviation, so that the "
        "policy learns to recover.",
        at_least=0,
    )
    smooth_offsets: bool = architecture(True, "Correct a chunk by a smooth curve that codes largely share.")
    waypoint_loss_weight: float = architecture(
        50.0,
        "Weight of predicting the pose of the next grasp or release, which the policy then steers to. "
        "Unset: 50 if the arm stops for a gripper, else 0.",
        is_derived=True,
        at_least=0,
    )
    outline_loss_weight: float = architecture(
        30.0,
        "Weight of the auxiliary loss that predicts the rest of the episode from one image, which teaches the encoder "
        "where to look. Unset: 30, or 0 with waypoints.",
        is_derived=True,
        at_least=0,
    )
    memory_steps: int = architecture(
        0,
        "Earlier states that the policy remembers; 0: no memory. Unset: a whole episode's, if the data needs a memory.",
        is_derived=True,
        at_least=0,
        at_most=1000,
    )
    memory_stride: int = architecture(
        1, "Timesteps from one remembered state to the next. Unset: half a chunk.", is_derived=True, at_least=1
    )
    stage_loss_weight: float = flag(
        10.0, "With a memory: weight of predicting the task's stage from the history.", at_least=0
    )
    missed_grasp_share: float = flag(
        0.3,
        "With waypoints: share of the approaches that are shown as if a grasp had missed, to teach retrying.",
        at_least=0,
        at_most=1,
    )
    camera_dropout: float = flag(
        0.5, "With waypoints: share of the samples in which the transformer sees no camera.", at_least=0, at_most=1
    )
    joint_blur: float = flag(
        0.2,
        "With waypoints: noise on the joints that a wrist camera's estimator reads, as a share of their standard "
        "deviation.",
        at_least=0,
    )
    action_head: str | None = architecture(None, "An action head that a package registers. Unset: the built-in one.")
    loss_terms: dict[str, float] = flag({}, "Loss terms that a package registers, as '{NAME: WEIGHT}'.")
    transforms: list[str] = flag([], "Data transforms that a package registers. They follow the built-in ones.")
    use_tasks: bool = architecture(
        True,
        "Take observation['task'] if the data has several tasks. Unset: unless there are goal_keys.",
        is_derived=True,
    )
    goal_keys: list[str] = architecture([], "States or cameras whose value at the episode's end is given as goal.KEY.")
    goal_noise: float = flag(
        0.0,
        "Noise on goal states in training, as a share of each column's standard deviation. For demonstrations that end "
        "near their goal rather than on it.",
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
