"""The plan of a run: every setting, given or derived, fixed before step 1. Nothing else changes a config."""

from dataclasses import dataclass, replace
from typing import Any

from vqtrain.config import layers
from vqtrain.config.commands import TrainConfig
from vqtrain.config.features import Features
from vqtrain.config.parsing import to_plain
from vqtrain.config.policy import PolicyConfig
from vqtrain.config.schema import flags_of, given_settings, settings_of
from vqtrain.data.action_space.space import choose_anchors
from vqtrain.data.dataset import Split
from vqtrain.errors import UsageError
from vqtrain.learning.curriculum import Curriculum, imitated, with_new_episodes
from vqtrain.learning.defaults import fitted, tokenizer_length, with_schedule
from vqtrain.learning.demonstrated import demonstrated
from vqtrain.learning.grasps import find_grippers
from vqtrain.learning.method import check_names
from vqtrain.learning.setup import Setup
from vqtrain.learning.taps import velocity_columns
from vqtrain.policy.encoders import encoder_named
from vqtrain.policy_io.lookup import find_policy, read_folder
from vqtrain.policy_io.native import SavedPolicy
from vqtrain.registry import discover
from vqtrain.training.launch import Launch
from vqtrain.training.own_data import derived_by_its_run, with_settings_kept
from vqtrain.training.reuse import tokenizer_fits


@dataclass(frozen=True)
class RunPlan:
    config: TrainConfig  # with the derived settings filled in
    features: Features
    curriculum: Curriculum
    data_identity: dict[str, Any]
    tokenizer_steps: range
    transformer_steps: range
    global_batch_size: int
    derivations: list[str]  # what was derived from the data, and why

    @property
    def split(self) -> Split:
        return self.curriculum.split

    @property
    def setup(self) -> Setup:
        config = self.config
        return Setup(
            config.policy,
            self.features,
            self.curriculum,
            config.seed,
            self.tokenizer_steps,
            self.transformer_steps,
            self.global_batch_size,
            n_micro_batches=config.gradient_accumulation_steps,
            optimizer=config.optimizer.type,
            varies_colours=config.dataset.image_transforms.enable,
        )

    @property
    def repeatable(self) -> dict[str, Any]:
        """The config as it is saved: without what belongs to one launch."""
        plain: dict[str, Any] = to_plain(self.config) | {"resume": False, "tokenizer_only": False}
        plain |= dict.fromkeys(["checkpoint_path", "output_dir", "discover_packages_path"])
        plain["policy"]["device"] = "auto"
        return plain

    def _is_due(self, step: int, every: int | None) -> bool:
        """Whether `step` ends a phase, or is a multiple of `every`."""
        return step in (len(self.tokenizer_steps), self.config.steps) or bool(every and step % every == 0)

    def logs_at(self, step: int) -> bool:
        return step in (1, self.transformer_steps.start) or self._is_due(step, self.config.log_freq)

    def saves_at(self, step: int) -> bool:
        """A policy that is rolled out is saved too, because it may be the best."""
        return self._is_due(step, self.config.save_freq) or self.rolls_out_at(step)

    def measures_at(self, step: int) -> bool:
        """Whether to score the held-out episodes."""
        measures = bool(self.split.held_out) and self.config.eval_steps != 0 and step in self.transformer_steps
        return measures and self._is_due(step, self.config.eval_steps or self.config.save_freq)

    def rolls_out_at(self, step: int) -> bool:
        rolls_out = bool(self.config.env.type and self.config.env_eval_freq) and step in self.transformer_steps
        return rolls_out and self._is_due(step, self.config.env_eval_freq)

    def evaluates_at(self, step: int) -> bool:
        return self.measures_at(step) or self.rolls_out_at(step)


def layered(config: TrainConfig, is_handed_data: bool = False) -> TrainConfig:
    """A validated copy of `config`, on top of the settings of the resumed run or of the policy to fine-tune."""
    config = layers.checked_copy(config)
    discover(config.discover_packages_path)
    if config.resume and (resumed := layers.over_saved_run(config)):
        config = resumed
    elif config.resume and not (config.dataset.is_given or is_handed_data):
        raise UsageError(
            f"There is no run to resume in {config.output_dir or 'an unnamed folder'}. Check --output_dir. To start a "
            "new run there, also name the data or the recipe."
        )
    elif config.policy.path:
        # For another robot, the settings that were derived from the policy's data are derived again.
        dropped = [] if config.policy.strict else derived_by_its_run(config)
        config = layers.over_saved_policy(config, read_folder(find_policy(config.policy.path)).config, dropped)
        config = with_settings_kept(config)
    if config.resume and not config.output_dir:
        raise UsageError("--resume=true needs the run's folder: pass --output_dir=RUN.")
    is_from_scratch = not config.policy.pretrained_backbone_weights or config.policy.use_group_norm
    if is_from_scratch and "vision_backbone" not in given_settings(config.policy):
        config.policy.vision_backbone = "small"
    config.validate(needs_dataset=not is_handed_data)
    encoder_named(config.policy.vision_backbone)
    check_names(config.policy)
    if is_handed_data:  # Otherwise the saved config would name data that the run never used.
        config.dataset.root = config.dataset.repo_id = None
    return config


def resolve(
    config: TrainConfig,
    saved: TrainConfig | None,
    start: SavedPolicy | None,
    split: Split,
    launch: Launch,
    left_out: list[str] | None = None,
    donor: SavedPolicy | None = None,
) -> RunPlan:
    """`saved` is the config of the checkpoint to resume, and `start` the policy whose weights the run begins with.

    `donor` is a policy of which the run takes only the parts that fit.
    """
    required = start.features if start else None
    if config.eval_steps and not split.held_out:
        raise UsageError("--eval_steps needs held-out episodes. Raise --dataset.eval_split, or pass --eval_steps=0.")
    identity = split.identity()
    digests = split.dataset.digests.values()
    held_out = _never_trained_on(split, required)
    given = given_settings(config)
    known = set(required.episodes) - set(required.new_episodes if saved else []) if required else set()
    may_remember = given.get("policy.memory_steps") != 0
    split = with_new_episodes(imitated(split, config.dataset, may_remember), known)
    n_parts = launch.n_ranks * config.gradient_accumulation_steps
    dataset = split.dataset
    config, derivations = fitted(config, split, n_parts, start.config if start else None)
    if (global_size := config.global_batch_size or (config.batch_size or 1) * n_parts) < n_parts:
        raise UsageError(f"--global_batch_size={global_size} is too small for {n_parts} micro-batches. Raise it.")
    curriculum = Curriculum.of(split, config.dataset, config.policy)
    tasks = dataset.tasks if config.policy.use_tasks else []
    features = Features(
        dataset.state_vectors,
        dataset.cameras,
        dataset.action_vectors,
        required.anchors if required else choose_anchors(config.policy.relative_actions, dataset),
        dataset.fps,
        demonstrated(split, required.demonstrated if required else None),
        tasks,
        space=dataset.space,
        episodes=sorted(known.union(digests)),
        new_episodes=sorted(set(digests) - known),
        held_out=held_out,
        left_out=left_out,
        topics=dataset.topics or (required.topics if required else {}),
    )
    features = _with_action_roles(features, required, config.policy, split)
    if donor and not tokenizer_fits(donor, config.policy, features, split):
        config = _with_a_new_tokenizer(config)
    config = replace(
        with_schedule(config, saved),
        # These three are saved so that a resume works alike from any directory, and without the launcher.
        dataset=config.dataset.anchored(),
        mixed_precision=config.mixed_precision or ("bf16" if launch.is_bf16 else None),
        compile=launch.is_compiled or config.compile,
    )
    values = settings_of(config)
    derived = [name for name, flag in flags_of(TrainConfig).items() if flag.is_derived and name not in given]
    config.derived = config.derived | {name: values[name] for name in derived}
    change = (config.policy.n_vqvae_training_steps or 0) + 1
    steps = range(1, change), range(change, config.steps + 1)
    return RunPlan(config, features, curriculum, identity, *steps, global_size, derivations + curriculum.describe())


def _with_a_new_tokenizer(config: TrainConfig) -> TrainConfig:
    length = config.policy.n_vqvae_training_steps
    if length == 0:
        raise UsageError(
            "--policy.n_vqvae_training_steps=0 keeps the policy's tokenizer, but it was trained for different actions "
            "or settings. Remove the flag to train a new one."
        )
    return replace(
        config, policy=replace(config.policy, n_vqvae_training_steps=length or tokenizer_length(config.steps))
    )


def _never_trained_on(split: Split, policy: Features | None) -> list[str]:
    digests = split.dataset.digests
    kept_out = {digests[episode] for episode in split.held_out}.union((policy and policy.held_out) or [])
    return sorted(kept_out - {digests[episode] for episode in split.training})


def _with_action_roles(features: Features, required: Features | None, policy: PolicyConfig, split: Split) -> Features:
    """Which actions are summed, and which mark waypoints. Weights depend on both, so a trained policy keeps its own."""
    if required:
        for camera, known in zip(features.cameras, required.cameras, strict=True):
            if required.grippers and camera.mount != known.mount:
                raise UsageError(
                    f"The policy learned its waypoints with {known.key} as a {known.mount} camera, and that cannot "
                    "change. Remove --policy.fixed_cameras, or train a new policy."
                )
        return replace(
            features,
            summed_actions=required.summed_actions,
            grippers=required.grippers,
            waypoint_joints=required.waypoint_joints,
        )
    if policy.sum_velocities:
        features = replace(features, summed_actions=velocity_columns(split.dataset))
    if not policy.waypoint_loss_weight:
        return features
    if not (grippers := find_grippers(split.dataset)):
        raise UsageError(
            "Waypoints need an arm that stops to use its gripper, and a state that includes the arm's pose. This data "
            "lacks one of them. Pass --policy.waypoint_loss_weight=0."
        )
    return replace(features, grippers=grippers, waypoint_joints=features.space.arm_joints(grippers))
