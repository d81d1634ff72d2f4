"""The config of each command."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from vqtrain.config import layers
from vqtrain.config.policy import LAUNCH_FIELDS, PolicyConfig
from vqtrain.config.schema import Group, check_bounds, flag
from vqtrain.errors import UsageError

DEMO = "demo"
"""The name of the built-in recipe, dataset and environment."""
_RECORDS = "Save each episode in this folder, as a LeRobot dataset with plans and status."
_DISCOVERS = "A module to import, which registers encoders, heads, loss terms or transforms. It is never saved."


@dataclass
class ImageTransformsConfig(Group):
    enable: bool = flag(False, "Vary the lighting in training. Always on with the frozen encoder.")


@dataclass
class DatasetConfig(Group):
    root: list[Path] | Path | None = flag(None, "A dataset's folder or file, or a list of them. Overrides repo_id.")
    repo_id: list[str] | str | None = flag(None, "A dataset on the Hub, or a list of them.")
    revision: str | None = flag(None, "Its tag, branch or commit. Unset: the newest format's tag, else main.")
    episodes: list[int] | None = flag(None, "Use only these episodes.", at_least=0)
    exclude_episodes: list[int] = flag([], "Leave these episodes out.", at_least=0)
    camera_keys: list[str] | None = flag(None, "Cameras to use; [] for none. Unset: all but depth maps.")
    state_keys: list[str] | None = flag(
        None, "State columns or topics. Unset: observation.state and .environment_state, and forces that help."
    )
    action_keys: list[str] | None = flag(None, "Action columns. Unset: action.")
    exclude_joints: list[str] = flag([], "For ROS bags: joints to leave out of every topic.")
    eval_split: float | None = flag(
        None,
        "Share of episodes held out. Unset: the dataset's own split, or 10% if there are five episodes or more.",
        at_least=0,
        below=1,
    )
    eval_episodes: Literal["spread", "last"] = flag("spread", "Hold out evenly spaced episodes, or the last ones.")
    keep_all_rows: bool = flag(False, "Imitate every timestep, including failures, policy rollouts, waits and gaps.")
    image_transforms: ImageTransformsConfig = field(default_factory=ImageTransformsConfig)
    skip_leading_pauses: bool = flag(True, "Leave out the wait before an episode's first movement.")
    skip_waits: bool = flag(True, "Leave out waits during a task, unless the state or an image changes meanwhile.")
    start_repeats: int = flag(
        3,
        "Times that an epoch repeats each episode's first fifth, where only the scene shows where to go.",
        at_least=1,
        at_most=100,
    )
    tasks: list[str] | None = flag(None, "Use only the episodes of these tasks, given as sentences. Unset: all.")
    mend_wild_values: bool = flag(True, "Replace each outlier with the nearest normal value.")
    trim_end: dict[str, float] | float = flag(
        0.0, "Seconds to leave out at the end of every episode, or of some, as in '{3: 1.5, 7: 2}'.", at_least=0
    )
    fps: float | None = flag(
        None, "Timesteps per second, for bags or data that declares no rate.", above=0, at_most=100_000
    )

    @property
    def is_given(self) -> bool:
        return bool(self.root or self.repo_id)

    def anchored(self) -> Self:
        """A copy with absolute paths."""
        root = self.root
        return replace(
            self, root=list(map(Path.absolute, root)) if isinstance(root, list) else root and root.absolute()
        )

    @property
    def is_demo(self) -> bool:
        return self.repo_id == DEMO and not self.root


@dataclass
class EnvConfig(Group):
    type: str | None = flag(
        None,
        "Roll out in: pusht, aloha, metaworld, so101, press, demo, or a Gymnasium id (module:Id imports the module).",
    )
    episode_length: int | None = flag(None, "Maximum steps per episode. Unset: the environment's.", at_least=1)
    features_map: dict[str, str] = flag({}, "Maps the environment's observation names to the policy's features.")
    kwargs: dict[str, Any] = flag({}, "Arguments for gymnasium.make.")
    seconds_after_success: float = flag(
        0.0, "Seconds that the demonstrations continue after a success. The status should be finished then.", at_least=0
    )
    task: str | None = flag(None, "For a simulated arm, such as AlohaTransferCube-v0 or pick-place-v3.")
    room: Literal["home", "light", "bump", "clutter", "cloth", "tomorrow"] | None = flag(
        None, "A simulated arm's scene variation: home, light, bump, clutter, cloth or tomorrow. Unset: a studio."
    )


@dataclass
class RolloutConfig(Group):
    n_episodes: int = flag(50, "Episodes to roll out.", at_least=1)
    n_videos: int = flag(3, "How many of them to record as videos.", at_least=0)
    task: str | None = flag(None, "The sentence to give the policy, and the task whose episodes supply its goals.")
    planning_delay: int = flag(
        0, "Control steps that each plan takes, while the robot follows the previous one.", at_least=0
    )
    camera_delay: float = flag(0.0, "Seconds by which the policy's images are late.", at_least=0, at_most=5)
    command_delay: float = flag(0.0, "Seconds by which its actions reach the robot late.", at_least=0, at_most=5)


@dataclass
class OptimizerConfig(Group):
    type: Literal["adam", "adamw", "muon"] = flag("muon", "For phase 2. muon: Muon for hidden layers, else AdamW.")
    grad_clip_norm: float = flag(10.0, "Largest gradient norm; 0 turns clipping off.", at_least=0)


@dataclass
class TensorBoardConfig(Group):
    enable: bool = flag(False, "Also log to <output_dir>/tensorboard.")


@dataclass
class WandBConfig(Group):
    enable: bool = flag(False, "Also log to Weights & Biases.")
    project: str = flag("vqtrain", "Its project.")
    entity: str | None = flag(None, "Its user or team.")
    notes: str | None = flag(None, "Notes on the run.")
    run_id: str | None = flag(None, "The run to log to. Unset: a new one, which a resume continues.")
    mode: Literal["online", "offline", "disabled"] | None = flag(None, "Unset: the client's own setting.")


@dataclass
class TrackioConfig(Group):
    enable: bool = flag(False, "Also log to Trackio, on this machine.")
    project: str = flag("vqtrain", "Its project.")
    run_name: str | None = flag(None, "The run to log to. Unset: a new one, which a resume continues.")
    space_id: str | None = flag(None, "Also upload the metrics to this Space on the Hub.")
    private: bool | None = flag(None, "Whether a new Space is private. Unset: it is.")


@dataclass(repr=False)
class TrainConfig(Group):
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    eval: RolloutConfig = field(default_factory=RolloutConfig)
    tensorboard: TensorBoardConfig = field(default_factory=TensorBoardConfig)
    wandb: WandBConfig = field(default_factory=WandBConfig)
    trackio: TrackioConfig = field(default_factory=TrackioConfig)

    output_dir: Path | None = flag(None, "The run's folder. Unset: outputs/train/<date>/<time>_<job_name>.")
    job_name: str = flag("vqbet", "The run's name.")
    resume: bool = flag(False, "Continue the run in output_dir, or start it if it has no checkpoint.")
    checkpoint_path: Path | None = flag(None, "With resume and a new output_dir: the checkpoint to branch from.")
    seed: int = flag(1000, "Seeds the weights, the samples, augmentation and rollouts.", at_least=0)
    steps: int = flag(
        10_000,
        "Training steps of both phases. Unset: up to 30,000, depending on the data.",
        is_derived=True,
        at_least=1,
    )
    tokenizer_only: bool = flag(False, "Stop once the tokenizer is trained. A resume then trains the transformer.")
    global_batch_size: int | None = flag(
        None,
        "Samples per training step, over all processes. Unset: 32 to 256, depending on the data.",
        is_derived=True,
        at_least=1,
    )
    batch_size: int | None = flag(
        None, "Samples per process and micro-batch, instead of global_batch_size.", at_least=1
    )
    gradient_accumulation_steps: int = flag(1, "Micro-batches per training step.", at_least=1)
    mixed_precision: Literal["no", "bf16"] | None = flag(None, "Unset: the launcher's, else no.")
    compile: bool | None = flag(None, "Use torch.compile. Unset: the launcher's dynamo setting, else false.")
    cuda_graph: bool = flag(False, "Replay each training step as a CUDA graph, on one GPU. Has not been run on a GPU.")
    cudnn_deterministic: bool = flag(False, "Deterministic GPU kernels, for an exact resume there. Slower.")
    device_tolerance: float | None = flag(
        0.2, "Refuse a GPU whose results differ from the CPU's by this share. null: do not compare.", above=0
    )
    num_workers: int | None = flag(None, "Threads that build the frame cache. Unset: one per core.", at_least=0)
    rename_map: dict[str, str] = flag({}, "Maps the dataset's feature names to the policy's.")
    log_freq: int = flag(100, "Log every this many steps; 0: only at each phase's start and end.", at_least=0)
    save_checkpoint: bool = flag(True, "Write checkpoints.")
    save_freq: int | None = flag(
        None,
        "Save every this many steps; 0: only at each phase's end. Unset: a fifth of the run, 3000 or more.",
        is_derived=True,
        at_least=0,
    )
    save_minutes: float = flag(10.0, "Also save when this many minutes have passed; 0: never.", at_least=0)
    keep_checkpoints: int = flag(
        10, "Keep the best, this many newest, and this many saved by save_freq; 0: all.", at_least=0
    )
    eval_steps: int | None = flag(
        None, "Measure held-out error every this many steps and at the end; 0: never. Unset: as save_freq.", at_least=0
    )
    env_eval_freq: int = flag(20_000, "Roll out every this many steps and at the end; 0: never.", at_least=0)
    discover_packages_path: str | None = flag(None, _DISCOVERS)
    derived: dict[str, Any] = flag({}, "Written by a run: the values that it derived, which a new run derives again.")

    @classmethod
    def load(cls, source: str | Path | Mapping[str, Any] | None = None, /, **overrides: Any) -> Self:
        """Read a recipe's name, a file or a dict, then `overrides`: the command's flags, with a dict for a group."""
        return layers.load_for_training(cls, source, overrides.items())

    def validate(self, *, needs_dataset: bool = True) -> None:
        check_bounds(self)
        self.policy.validate()
        if needs_dataset and not self.dataset.is_given:
            raise UsageError(
                "No dataset is named. Pass --dataset.root=DIR or --dataset.repo_id=USER/NAME; in Python, a Dataset "
                "goes in train(config, dataset=...), on a resume too."
            )
        if self.batch_size and self.global_batch_size:
            raise UsageError("--batch_size and --global_batch_size both set the size of a batch. Drop one of them.")
        if self.tokenizer_only and not self.save_checkpoint:
            raise UsageError("--tokenizer_only=true would save nothing with --save_checkpoint=false. Drop one of them.")
        if self.checkpoint_path and not self.resume:
            raise UsageError("--checkpoint_path needs --resume=true. To fine-tune, use --policy.path instead.")
        if self.policy.push_to_hub and not self.save_checkpoint:
            raise UsageError("--policy.push_to_hub=true uploads the last checkpoint: drop --save_checkpoint=false.")


@dataclass
class SavedPolicyConfig(Group):
    path: str | None = flag(None, "A run, a checkpoint, a policy folder or a Hub id.")
    device: str | None = flag("auto", "auto, cpu, cuda, cuda:1, mps or xpu. An export is made on the CPU.")
    n_action_steps: int | None = flag(None, "Actions executed from each chunk. Unset: as saved.", at_least=1)
    n_skipped_actions: int | None = flag(
        None, "Actions skipped at the start of each chunk. Unset: as saved.", at_least=0
    )
    bet_softmax_temperature: float | None = flag(None, "0 is greedy. Unset: as saved.", at_least=0)
    limit_range: bool | None = flag(None, "Keep actions near the demonstrated range. Unset: as saved; on in an export.")
    limit_speed: bool | None = flag(
        None, "Keep targets near the demonstrated speed. Unset: as saved; in an export, same as limit_range."
    )
    blend_chunks: bool | None = flag(None, "Blend smoothly from one chunk into the next. Unset: as saved.")
    force: bool = flag(False, "Act on input that would be refused, and load a policy that is untrained.")
    hold_still: bool | None = flag(
        None, "Unset: the robot stops once the task is finished. true: also once the policy is lost. false: neither."
    )

    @property
    def changes(self) -> dict[str, Any]:
        """The arguments of `load_model`: the settings that may change after training, and `force`."""
        return {name: value for name, value in vars(self).items() if name not in (*LAUNCH_FIELDS, "hold_still")}

    @property
    def required_path(self) -> str:
        if not self.path:
            raise UsageError("Name the policy with --policy.path=RUN (or a checkpoint, a policy folder or a Hub id).")
        return self.path


@dataclass
class EvalConfig(Group):
    policy: SavedPolicyConfig = field(default_factory=SavedPolicyConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    eval: RolloutConfig = field(default_factory=RolloutConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)

    output_dir: Path | None = flag(None, "Where eval.json goes. Unset: outputs/eval/<date>/<time>.")
    seed: int = flag(1000, "The first episode's seed; each later one adds 1.", at_least=0)
    rename_map: dict[str, str] = flag({}, "Maps the dataset's feature names to the policy's.")
    num_workers: int | None = flag(None, "Threads that build the frame cache. Unset: one per core.", at_least=0)
    discover_packages_path: str | None = flag(None, _DISCOVERS)


@dataclass
class ExportConfig(Group):
    policy: SavedPolicyConfig = field(default_factory=SavedPolicyConfig)

    format: Literal["lerobot", "onnx"] | None = flag(None, "lerobot or onnx.")
    output_dir: Path | None = flag(None, "A new or empty folder.")
    discover_packages_path: str | None = flag(None, _DISCOVERS)


@dataclass
class ServeConfig(Group):
    policy: SavedPolicyConfig = field(default_factory=SavedPolicyConfig)

    host: str = flag("127.0.0.1", "The address to listen on. Any but loopback needs a key in VQTRAIN_API_KEY.")
    port: int = flag(8000, "The port; 0 takes a free one.", at_least=0, at_most=65535)
    record: Path | None = flag(None, _RECORDS)
    discover_packages_path: str | None = flag(None, _DISCOVERS)


@dataclass
class ViewConfig(Group):
    policy: SavedPolicyConfig = field(default_factory=SavedPolicyConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)

    path: Path | None = flag(None, "A dataset or a recording. It may also stand first, without the flag.")
    episode: int | None = flag(None, "Unset: a dataset's first five, or a recording's last five.", at_least=0)
    save: Path | None = flag(None, "Write this .rrd file instead of opening a window.")
    follow: bool = flag(False, "Show a recording's running episodes as they happen, until Ctrl+C.")
    rename_map: dict[str, str] = flag({}, "Maps the dataset's feature names to the policy's.")
    discover_packages_path: str | None = flag(None, _DISCOVERS)


@dataclass
class RosConfig(Group):
    policy: SavedPolicyConfig = field(default_factory=SavedPolicyConfig)

    record: Path | None = flag(None, _RECORDS)
    discover_packages_path: str | None = flag(None, _DISCOVERS)
