"""A command's config, from its layers: defaults, a saved run or policy, a recipe or file, then flags."""

import os
import re
from pathlib import Path
from typing import TypeVar

from vqtrain import console
from vqtrain.config.commands import DEMO, TrainConfig
from vqtrain.config.parsing import BARE, SettingsReader, build, find_config, split_flags
from vqtrain.config.policy import LAUNCH_FIELDS
from vqtrain.config.schema import Settings, settings_of
from vqtrain.errors import UsageError

Config = TypeVar("Config")

_SAVED = "train_config.json"
_PHASE_1 = "policy.n_vqvae_training_steps"
# Flags that do nothing unless another is set.
_DEPENDENTS = {
    "policy.push_to_hub": ("policy.repo_id", "policy.private", "policy.tags", "policy.license"),
    "env.type": ("env_eval_freq", "eval.", "env.episode_length", "env.features_map", "env.kwargs"),
    "wandb.enable": ("wandb.project", "wandb.entity", "wandb.notes", "wandb.run_id", "wandb.mode"),
}
# Flags that do nothing when another is set.
_OVERRULED = {"dataset.root": "dataset.revision", "policy.path": "policy.pretrained_backbone_weights"}
# A new run works these out from its own length.
_OF_ONE_SCHEDULE = ("n_vqvae_training_steps", "scheduler_warmup_steps")


def _read(reader: SettingsReader, arguments: list[str]) -> tuple[Settings, Path | None]:
    pairs = split_flags(arguments)
    named = dict(pairs).get("config_path")
    if named == BARE:
        raise UsageError("--config_path needs a value: a file, or a recipe's name.")
    flags = reader.read(pair for pair in pairs if pair[0] != "config_path")
    if named and re.search(r"checkpoints[/\\](last|best)\b", named):
        from vqtrain.formats.checkpoints import follow_names

        named = str(follow_names(Path(os.path.expanduser(named))))
    return flags, None if named is None else find_config(named)


def _finish(config_class: type[Config], reader: SettingsReader, settings: Settings, flags: Settings) -> Config:
    for winner, name in _OVERRULED.items():
        if settings.get(winner) and flags.get(name):
            reader.needless[f"--{winner} is set"] = [name]
    for note in reader.notes():
        console.say(f"Note: {note}")
    return build(config_class, settings)


def plain_config(config_class: type[Config], arguments: list[str]) -> Config:
    reader = SettingsReader(config_class)
    flags, file = _read(reader, arguments)
    return _finish(config_class, reader, (reader.read_file(file) if file else {}) | flags, flags)


def train_config(arguments: list[str]) -> TrainConfig:
    reader = SettingsReader(TrainConfig)
    flags, file = _read(reader, arguments)
    from_file = _read_file(reader, file, flags) if file else {}
    # A file for training from scratch does not ask for a trained tokenizer to be thrown away.
    if flags.get("policy.path") and not from_file.get("policy.path") and from_file.pop(_PHASE_1, None):
        reader.needless["fine-tuning keeps the tokenizer unless a flag says otherwise"] = [_PHASE_1]
    settings = _override(from_file, flags)
    saved = None
    if settings.get("resume"):
        if file and file.name == _SAVED:
            settings = _where_to_resume(file, settings, flags)
        saved = _saved_config(settings)
    if saved:
        settings = _override(_still_valid(_read_file(reader, saved, settings), settings), settings)
    elif settings.get("resume") and not (file or _names_data(settings)):
        raise UsageError(
            f"There is no run to resume in {settings.get('output_dir') or 'an unnamed folder'}. Check --output_dir; "
            "to start there if need be, name the data or the recipe too."
        )
    elif settings.get("policy.path"):
        settings = _policy_settings(settings["policy.path"]) | settings
    elif not (file or _names_data(settings)):
        settings = reader.read_file(find_config(DEMO)) | settings
    if settings.get("resume") and not settings.get("output_dir"):
        raise UsageError("--resume=true needs the run's folder: pass --output_dir=RUN.")
    for switch, dependents in _DEPENDENTS.items():
        if not settings.get(switch):
            reader.needless[f"--{switch} is not set"] = [n for n in flags if n.startswith(dependents) and flags[n]]
    return _finish(TrainConfig, reader, settings, flags)


def _still_valid(saved: Settings, given: Settings) -> Settings:
    """The device belongs to this launch. So does the schedule, if a run starts over at another length."""
    run = given.get("output_dir")
    starts_over = run and not (given.get("checkpoint_path") or any(run.glob("checkpoints/[0-9]*")))
    if starts_over and given.get("steps") not in (None, saved.get("steps")):
        saved = saved | dict.fromkeys([*(f"policy.{name}" for name in _OF_ONE_SCHEDULE), "save_freq"])
    return saved | {"policy.device": "auto"}


def _names_data(settings: Settings) -> bool:
    return settings.get("dataset.root") is not None or settings.get("dataset.repo_id") is not None


def _override(lower: Settings, upper: Settings) -> Settings:
    # A folder wins over a Hub id, so one from a lower layer would silently hide the id given above it.
    names_other_data = upper.get("dataset.repo_id") not in (None, lower.get("dataset.repo_id"))
    return lower | ({"dataset.root": None} if names_other_data else {}) | upper


def _read_file(reader: SettingsReader, file: Path, overrides: Settings) -> Settings:
    settings = reader.read_file(file)
    # A saved config may be a stranger's, and reading it must run no code.
    if file.suffix == ".json" and ":" in (settings.get("env.type") or "") and "env.type" not in overrides:
        raise UsageError(
            f"{file} would import a Python module. If you trust it, pass --env.type={settings['env.type']} yourself; "
            "otherwise --env.type=null."
        )
    return settings


def _where_to_resume(file: Path, settings: Settings, flags: Settings) -> Settings:
    """LeRobot's spelling: the config's own place names the run, wherever that has moved to."""
    if file.parent.name == "pretrained_model":
        checkpoint = file.absolute().parents[1]
        if checkpoint.parent.name == "checkpoints":
            return {"output_dir": checkpoint.parents[1], "checkpoint_path": checkpoint} | flags
        if (checkpoint / "training_state").exists():
            return {"checkpoint_path": checkpoint} | flags
    is_elsewhere = flags.get("output_dir") and flags["output_dir"].resolve() != file.parent.resolve()
    is_in_a_run = any((file.parent / name).exists() for name in ("metrics.jsonl", "checkpoints"))
    return {"output_dir": file.parent} | flags if is_in_a_run and not is_elsewhere else settings


def _saved_config(settings: Settings) -> Path | None:
    run, checkpoint = settings.get("output_dir"), settings.get("checkpoint_path")
    run = run if run and os.access(run, os.R_OK) else None
    candidates: list[Path] = (
        [run / _SAVED, *sorted(run.glob(f"checkpoints/[0-9]*/pretrained_model/{_SAVED}"))[::-1]] if run else []
    )
    candidates += [checkpoint / "pretrained_model" / _SAVED] if checkpoint else []
    present = [file for file in candidates if os.path.isfile(file)]
    for file in present:
        try:
            SettingsReader(TrainConfig).read_file(file)
            return file
        except UsageError:
            continue
    if present and run:
        from vqtrain.formats.checkpoints import newest_whole

        newest_whole(run)  # If a later vqtrain wrote the run, say that, not that a flag is unknown.
    return present[0] if present else None


def _policy_settings(name: str) -> Settings:
    from vqtrain.formats.loading import find_policy, read_folder

    settings = settings_of(read_folder(find_policy(name)).config)
    return {f"policy.{key}": value for key, value in settings.items() if key not in (*LAUNCH_FIELDS, *_OF_ONE_SCHEDULE)}
