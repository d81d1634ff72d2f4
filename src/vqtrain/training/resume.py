"""Finds the checkpoint to resume from, and decides which settings may change."""

import json
from pathlib import Path
from typing import Any

from vqtrain import checkpoints, console
from vqtrain.checkpoints import POLICY, TRAIN_CONFIG
from vqtrain.config.commands import TrainConfig
from vqtrain.config.parsing import SettingsReader, build
from vqtrain.config.policy import PolicyConfig
from vqtrain.config.schema import flags_of, settings_of
from vqtrain.errors import UsageError, first_line
from vqtrain.files import inside, read_json
from vqtrain.policy_io import native
from vqtrain.policy_io.lookup import read_folder
from vqtrain.training.run_folder import Position, Snapshot, holds_run

_OF_ONE_LAUNCH = (
    "resume",
    "tokenizer_only",
    "checkpoint_path",
    "output_dir",
    "policy.device",
    "discover_packages_path",
    "derived",
)


def find_checkpoint(run: Path, resume: bool, named: Path | None) -> Path | None:
    """The checkpoint to resume from, if any. `named` is --checkpoint_path."""
    if not resume:
        if holds_run(run):
            raise UsageError(
                f"{run} already holds a run. Continue it with --resume=true, or choose another --output_dir."
            )
        return None
    source = checkpoints.follow_names(named) if named else None
    folders = [checkpoints.checkpoint_folder(run, step) for step in checkpoints.saved_steps(run)]
    for folder in [*folders[-1:], *filter(None, [source])]:
        if (folder / POLICY / "policy_preprocessor.json").exists():
            raise UsageError(
                f"{folder} was made by LeRobot, and cannot be resumed. Fine-tune it with --policy.path={folder}."
            )
    newest = checkpoints.newest_whole(run)
    if folders and not newest:
        raise UsageError(
            f"No checkpoint in {run} is intact. Restore one from a copy; fine-tune with --policy.path={run} and a new "
            f"--output_dir; or move {run / checkpoints.CHECKPOINTS} away to start again from step 0."
        )
    if source and source.resolve().parent != (run / checkpoints.CHECKPOINTS).resolve():
        return _branch(source, run, newest)
    if source and newest:
        if "train_config.json" in (checkpoints.damage(source, f"{POLICY}/{checkpoints.TRAIN_CONFIG}") or ""):
            raise UsageError(
                f"The config in {source} was edited or damaged. Restore it and pass changes as flags. Or resume with "
                f"--output_dir={run} instead of --config_path, which skips damaged checkpoints."
            )
        if source.name < newest.name:
            console.say(f"Resuming from the newest checkpoint. To branch from {source.name}, add a new --output_dir.")
    if not newest:
        console.say(f"There is no checkpoint in {run} yet, so the run starts from step 0.")
    return newest


def _branch(source: Path, run: Path, newest: Path | None) -> Path:
    """`source`, or if the branch has already begun, its own newest checkpoint."""
    if problem := checkpoints.damage(source):
        raise UsageError(f"Cannot branch from {source}: {problem}. Name another checkpoint.")
    if newest and read_position(newest).branched_from != read_position(source).name:
        raise UsageError(f"{run} holds a run that did not branch from {source}. Choose another --output_dir.")
    return newest or source


def read_position(checkpoint: Path) -> Position:
    content = read_json(inside(checkpoint, checkpoints.POSITION))
    checkpoints.check_version(content, checkpoint)
    try:
        return Position(**content)
    except TypeError as error:
        raise UsageError(f"{checkpoint} has an unreadable training state: {first_line(error)}.") from error


def read_snapshot(checkpoint: Path) -> Snapshot:
    raw = inside(checkpoint, checkpoints.RAW_WEIGHTS)
    return Snapshot(
        position=read_position(checkpoint),
        policy=read_folder(checkpoint / POLICY),
        raw_weights=native.read_tensors(raw) if raw.exists() else None,
        optimizer_state=native.read_tensors(inside(checkpoint, checkpoints.OPTIMIZERS)),
    )


def _show(value: Any) -> str:
    return json.dumps(value, default=str)


def architecture_changes(saved: PolicyConfig, asked: PolicyConfig) -> list[str]:
    before = settings_of(saved)
    return [
        f"--policy.{name} was {_show(before[name])} and is now {_show(value)}"
        for name, value in settings_of(asked).items()
        if flags_of(PolicyConfig)[name].is_architecture and value != before[name]
    ]


def read_config(checkpoint: Path) -> TrainConfig:
    return build(TrainConfig, SettingsReader(TrainConfig).read_file(inside(checkpoint, f"{POLICY}/{TRAIN_CONFIG}")))


def check_resumable(saved: TrainConfig, asked: TrainConfig) -> None:
    remedy = "Remove those flags, or start a new run in another --output_dir."
    if changes := architecture_changes(saved.policy, asked.policy):
        raise UsageError(f"The saved weights have a different architecture: {'; '.join(changes)}. {remedy}")
    if saved.optimizer.type != asked.optimizer.type:
        raise UsageError(f"--optimizer.type was {saved.optimizer.type} and is now {asked.optimizer.type}. {remedy}")
    if (saved.policy.optimizer_lr_backbone is None) != (asked.policy.optimizer_lr_backbone is None):
        raise UsageError(f"--policy.optimizer_lr_backbone cannot change to or from null on a resume. {remedy}")


def describe_changes(saved: TrainConfig, asked: TrainConfig, planned: TrainConfig) -> list[str]:
    notes = []
    before = settings_of(saved)
    length = saved.policy.n_vqvae_training_steps
    if asked.policy.n_vqvae_training_steps not in (None, length):
        notes.append(
            f"--policy.n_vqvae_training_steps={asked.policy.n_vqvae_training_steps} is ignored: a resume cannot "
            f"change how long the tokenizer trains, so it keeps its saved length of {length} steps."
        )
    for name, value in settings_of(planned).items():
        if name not in _OF_ONE_LAUNCH and value != before[name]:
            notes.append(f"Changed: --{name} from {_show(before[name])} to {_show(value)}.")
    if planned.steps != saved.steps:
        notes.append(
            f"The learning rate decays to 0 at the last step, which is now {planned.steps}. "
            f"So it jumps {'up' if planned.steps > saved.steps else 'down'} here, and decays from there."
        )
    return notes


def check_data(saved: dict[str, Any], found: dict[str, Any]) -> None:
    changes = [
        f"{name} was {saved.get(name)} and is now {now}" for name, now in found.items() if saved.get(name, now) != now
    ]
    if changes:  # The first difference usually explains the others.
        raise UsageError(
            f"This is not the data that the run began with: {changes[0]}. Use the original data, or start a "
            "new run in another --output_dir. Add --policy.path to fine-tune."
        )
