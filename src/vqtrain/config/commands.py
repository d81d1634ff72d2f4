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
_RECORDS = "Save each episode in this folder, as a LeRobot dataset that includes the policy's plans and status."
_DISCOVERS = (
    "A Python module to import, which registers encoders, heads, loss terms or transforms. This flag is never saved."
)


@dataclass
class ImageTransformsConfig(Group):
    enable: bool = flag(False, "Vary the lighting in training. Always on with the frozen encoder.")


@dataclass
class DatasetConfig(Group):
    root: list[Path] | Path | None = flag(None, "A dataset's folder or file, or a list of them. Overrides repo_id.")
    repo_id: list[str] | str | None = flag(None, "A dataset on the Hub, or a list of them.")
    revision: str | None = flag(
        None,
        "The Hub dataset's tag, branch or commit. Default: the tag of the newest format, or main if there is none.",
    )
    episodes: list[int] | None = flag(None, "Use only these episodes.", at_least=0)
    exclude_episodes: list[int] = flag([], "Leave these episodes out.", at_least=0)
    camera_keys: list[str] | None = flag(None, "The cameras to use, or [] for none. Default: all except depth maps.")
    state_keys: list[str] | None = flag(
        None,
        "The state columns or topics. Default: observation.state, observation.environment_state, and forces if they "
        "help.",
    )
    action_keys: list[str] | None = flag(None, "Action columns. Default: action.")
    exclude_joints: list[str] = flag([], "For ROS bags: joints to leave out of every topic.")
    eval_split: float | None = flag(
        None,
        "Fraction of the episodes to hold out for scoring. Default: the dataset's own split, or 10% if there are at "
        "least five episodes.",
        at_least=0,
        below=1,
    )
    eval_episodes: Literal["spread", "last"] = flag("spread", "Hold out evenly spaced episodes, or the last ones.")
    keep_all_rows: bool = flag(False, "Imitate every timestep, including failures, policy rollouts, waits and gaps.")
    image_transforms: ImageTransformsConfig = field(default_factory=ImageTransformsConfig)
    skip_leading_pauses: bool = flag(True, "Leave out the wait before an episode's first movement.")
    skip_waits: bool = flag(
        True, "Leave out waits during a task, unless the state or an image changes during the wait."
    )
    start_repeats: int = flag(
        3,
        "How many times each epoch repeats the first fifth of each episode. In that part, only the scene shows where "
        "to go.",
        at_least=1,
        at_most=100,
    )
    tasks: list[str] | None = flag(None, "Use only the episodes of these tasks, given as sentences. Default: all.")
    mend_wild_values: bool = flag(True, "Replace each outlier with the nearest normal value.")
    trim_end: dict[str, float] | float = flag(
        0.0,
        "Seconds to cut from the end of each episode. To cut only some, give a mapping such as '{3: 1.5, 7: 2}'.",
        at_least=0,
    )
    fps: float | None = flag(
        None, "Timesteps per second, for ROS bags or for data that does not declare a rate.", above=0, at_most=100_000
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
        "The simulator for rollouts: pusht, aloha, metaworld, so101, press, demo, or a Gymnasium id. module:Id imports "
        "the module first.",
    )
    episode_length: int | None = flag(
        None, "Maximum control steps per episode. Default: the environment's limit.", at_least=1
    )
    features_map: dict[str, str] = flag({}, "Maps the environment's observation names to the policy's features.")
    kwargs: dict[str, Any] = flag({}, "Arguments for gymnasium.make.")
    seconds_after_success: float | None = flag(
        None,
        "How many seconds the demonstrations continue after a success. The policy should report 'finished' after that "
        "time. Default: 2 for the SO-101's chores, otherwise 0.",
        at_least=0,
    )
    task: str | None = flag(None, "The task of a simulated arm, such as AlohaTransferCube-v0 or pick-place-v3.")
    room: Literal["home", "light", "bump", "clutter", "cloth", "tomorrow"] | None = flag(
        None,
        "A simulated arm's scene variation: home, light, bump, clutter, cloth or tomorrow. Default: a plain studio "
        "scene.",
    )


@dataclass
class RolloutConfig(Group):
    n_episodes: int = flag(50, "Episodes to roll out.", at_least=1)
    n_videos: int = flag(3, "How many rollouts to record as videos.", at_least=0)
    task: str | None = flag(
        None, "The task sentence to give the policy. Goals are taken from the episodes of this task."
    )
    planning_delay: int = flag(
        0,
        "Simulated planning time, in control steps. The robot follows the previous plan during this time.",
        at_least=0,
    )
    camera_delay: float = flag(0.0, "Simulated delay of the camera images, in seconds.", at_least=0, at_most=5)
    command_delay: float = flag(
        0.0, "Simulated delay of the actions on their way to the robot, in seconds.", at_least=0, at_most=5
    )


@dataclass
class OptimizerConfig(Group):
    type: Literal["adam", "adamw", "muon"] = flag(
        "muon", "The transformer's optimizer. muon uses Muon for hidden layers and AdamW for the rest."
    )
    grad_clip_norm: float = flag(10.0, "Largest gradient norm; 0 turns clipping off.", at_least=0)


@dataclass
class TensorBoardConfig(Group):
    enable: bool = flag(False, "Also log to <output_dir>/tensorboard.")


@dataclass
class WandBConfig(Group):
    enable: bool = flag(False, "Also log to Weights & Biases.")
    project: str = flag("vqtrain", "The project's name.")
    entity: str | None = flag(None, "The W&B user or team.")
    notes: str | None = flag(None, "Notes on the run.")
    run_id: str | None = flag(None, "The W&B run to log to. Default: a new run, which a resume continues.")
    mode: Literal["online", "offline", "disabled"] | None = flag(
        None, "The W&B mode. Default: the wandb client's own setting."
    )


@dataclass
class TrackioConfig(Group):
    enable: bool = flag(False, "Also log to Trackio, on this machine.")
    project: str = flag("vqtrain", "The project's name.")
    run_name: str | None = flag(None, "The Trackio run to log to. Default: a new run, which a resume continues.")
    space_id: str | None = flag(None, "Also upload the metrics to this Space on the Hub.")
    private: bool | None = flag(None, "Whether a new Space is private. Default: true.")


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

    output_dir: Path | None = flag(None, "The run's folder. Default: outputs/train/<date>/<time>_<job_name>.")
    job_name: str = flag("vqbet", "The run's name.")
    resume: bool = flag(False, "Continue the run in output_dir, or start it if it has no checkpoint.")
    checkpoint_path: Path | None = flag(
        None, "Start a new run from this checkpoint. Needs --resume=true and a new --output_dir."
    )
    seed: int = flag(1000, "The random seed for weights, sampling, augmentation and rollouts.", at_least=0)
    steps: int = flag(
        10_000,
        "Total training steps, for the tokenizer and the transformer. Default: up to 30,000, depending on the data.",
        is_derived=True,
        at_least=1,
    )
    tokenizer_only: bool = flag(False, "Stop once the tokenizer is trained. A resume then trains the transformer.")
    global_batch_size: int | None = flag(
        None,
        "Samples per training step, over all processes. Default: 32 to 256, depending on the data.",
        is_derived=True,
        at_least=1,
    )
    batch_size: int | None = flag(
        None, "Samples per micro-batch in each process. Use this or --global_batch_size, not both.", at_least=1
    )
    gradient_accumulation_steps: int = flag(1, "Micro-batches per training step.", at_least=1)
    mixed_precision: Literal["no", "bf16"] | None = flag(
        None, "Train in mixed precision. Default: the launcher's setting, otherwise no."
    )
    compile: bool | None = flag(None, "Use torch.compile. Default: the launcher's dynamo setting, otherwise false.")
    cuda_graph: bool = flag(False, "Replay each training step as a CUDA graph, on one GPU. Not yet tested on a GPU.")
    cudnn_deterministic: bool = flag(
        False, "Use deterministic GPU kernels, so that a resume on a GPU is exact. This is slower."
    )
    device_tolerance: float | None = flag(
        0.2,
        "Refuse a GPU whose results differ from the CPU's by more than this fraction. null skips the check.",
        above=0,
    )
    num_workers: int | None = flag(None, "Threads that build the frame cache. Default: one per core.", at_least=0)
    rename_map: dict[str, str] = flag({}, "Maps the dataset's feature names to the policy's.")
    log_freq: int = flag(100, "Steps between log lines. 0 logs only at the start and end of each phase.", at_least=0)
    save_checkpoint: bool = flag(True, "Write checkpoints.")
    save_freq: int | None = flag(
        None,
        "Steps between checkpoints. 0 saves only at the end of each phase. Default: a fifth of the run, and at least "
        "3000.",
        is_derived=True,
        at_least=0,
    )
    save_minutes: float = flag(10.0, "Also save a checkpoint after this many minutes. 0 turns this off.", at_least=0)
    keep_checkpoints: int = flag(
        10, "Keep the best checkpoint, the newest N, and N of those saved by --save_freq. 0 keeps all.", at_least=0
    )
    eval_steps: int | None = flag(
        None,
        "Steps between scores on held-out episodes. The last step is also scored. 0 turns this off. Default: same as "
        "--save_freq.",
        at_least=0,
    )
    env_eval_freq: int = flag(
        20_000, "Steps between rollouts in the simulator. They also run at the last step. 0 turns this off.", at_least=0
    )
    discover_packages_path: str | None = flag(None, _DISCOVERS)
    derived: dict[str, Any] = flag(
        {}, "The values that a run chose from the data. The run writes this itself, and a new run chooses them again."
    )

    @classmethod
    def load(cls, source: str | Path | Mapping[str, Any] | None = None, /, **overrides: Any) -> Self:
        """Read a recipe's name, a file or a dict, then `overrides`: the command's flags, with a dict for a group."""
        return layers.load_for_training(cls, source, overrides.items())

    def validate(self, *, needs_dataset: bool = True) -> None:
        check_bounds(self)
        self.policy.validate()
        if needs_dataset and not self.dataset.is_given:
            raise UsageError(
                "No dataset is named. Pass --dataset.root=DIR or --dataset.repo_id=USER/NAME. In Python, you can pass "
                "a Dataset with train(config, dataset=...), and must pass it again to resume."
            )
        if self.batch_size and self.global_batch_size:
            raise UsageError("--batch_size and --global_batch_size both set the size of a batch. Remove one of them.")
        if self.tokenizer_only and not self.save_checkpoint:
            raise UsageError(
                "--tokenizer_only=true would save nothing with --save_checkpoint=false. Remove one of them."
            )
        if self.checkpoint_path and not self.resume:
            raise UsageError("--checkpoint_path needs --resume=true. To fine-tune, use --policy.path instead.")
        if self.policy.push_to_hub and not self.save_checkpoint:
            raise UsageError("--policy.push_to_hub=true uploads the last checkpoint: remove --save_checkpoint=false.")


@dataclass
class SavedPolicyConfig(Group):
    path: str | None = flag(None, "A run, a checkpoint, a policy folder or a Hub id.")
    device: str | None = flag("auto", "auto, cpu, cuda, cuda:1, mps or xpu. An export is made on the CPU.")
    n_action_steps: int | None = flag(None, "Actions executed from each chunk. Default: as saved.", at_least=1)
    n_skipped_actions: int | None = flag(
        None, "Actions skipped at the start of each chunk. Default: as saved.", at_least=0
    )
    bet_softmax_temperature: float | None = flag(
        None, "The temperature for sampling codes. 0 always picks the most likely code. Default: as saved.", at_least=0
    )
    limit_range: bool | None = flag(
        None, "Keep actions near the demonstrated range. Default: as saved, or true in an export."
    )
    limit_speed: bool | None = flag(
        None, "Keep targets near the demonstrated speed. Default: as saved, or the same as limit_range in an export."
    )
    blend_chunks: bool | None = flag(None, "Blend smoothly from one chunk into the next. Default: as saved.")
    force: bool = flag(
        False, "Accept inputs that the policy would normally refuse, and allow loading an untrained policy."
    )
    hold_still: bool | None = flag(
        None,
        "When the robot holds still. true: when the task is finished or the policy is lost. false: never. Default: "
        "only when the task is finished.",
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

    output_dir: Path | None = flag(None, "The folder for eval.json. Default: outputs/eval/<date>/<time>.")
    seed: int = flag(1000, "The seed of the first episode. Each later episode adds 1.", at_least=0)
    rename_map: dict[str, str] = flag({}, "Maps the dataset's feature names to the policy's.")
    num_workers: int | None = flag(None, "Threads that build the frame cache. Default: one per core.", at_least=0)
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

    host: str = flag(
        "127.0.0.1", "The address to listen on. Any address other than loopback needs a key in VQTRAIN_API_KEY."
    )
    port: int = flag(8000, "The port to listen on. 0 picks a free port.", at_least=0, at_most=65535)
    record: Path | None = flag(None, _RECORDS)
    discover_packages_path: str | None = flag(None, _DISCOVERS)


@dataclass
class ViewConfig(Group):
    policy: SavedPolicyConfig = field(default_factory=SavedPolicyConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)

    path: Path | None = flag(
        None, "A dataset or a recording. You can also give it as the first argument, without the flag."
    )
    episode: int | None = flag(
        None, "The episode to show. Default: the first five of a dataset, or the last five of a recording.", at_least=0
    )
    save: Path | None = flag(None, "Write this .rrd file instead of opening a window.")
    follow: bool = flag(False, "Show a recording's episodes live, until you press Ctrl+C.")
    rename_map: dict[str, str] = flag({}, "Maps the dataset's feature names to the policy's.")
    discover_packages_path: str | None = flag(None, _DISCOVERS)


@dataclass
class RosConfig(Group):
    policy: SavedPolicyConfig = field(default_factory=SavedPolicyConfig)

    record: Path | None = flag(None, _RECORDS)
    discover_packages_path: str | None = flag(None, _DISCOVERS)
