"""A config from its layers: defaults, a saved run or policy, a recipe or file, then flags.

`load` reads the top two layers. `over_saved_run` or `over_saved_policy` then adds the saved layer below them.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from vqtrain import checkpoints, console
from vqtrain.checkpoints import POLICY, TRAIN_CONFIG
from vqtrain.config import migrations
from vqtrain.config.parsing import SettingsReader, build, find_config, read_config_file
from vqtrain.config.policy import GUARDS, LAUNCH_FIELDS, UPLOADS, PolicyConfig
from vqtrain.config.schema import Settings, given_settings, settings_of
from vqtrain.errors import UsageError

Config = TypeVar("Config")
Source = str | Path | Mapping[str, Any] | None
Flags = Iterable[tuple[str, Any]]

_PHASE_1 = "policy.n_vqvae_training_steps"
_DISCOVER = "discover_packages_path"
_BATCH_SIZES = ("batch_size", "global_batch_size")
# Flags that do nothing unless another is set.
_DEPENDENTS = {
    "policy.push_to_hub": ("policy.repo_id", "policy.private", "policy.tags", "policy.license"),
    "env.type": ("env_eval_freq", "eval.", "env."),
    "wandb.enable": ("wandb.project", "wandb.entity", "wandb.notes", "wandb.run_id", "wandb.mode"),
    "trackio.enable": ("trackio.project", "trackio.run_name", "trackio.space_id", "trackio.private"),
}
# Flags that do nothing when another is set.
_OVERRIDDEN = {"dataset.root": "dataset.revision", "policy.path": "policy.pretrained_backbone_weights"}
# These follow from a run's length, so a run of another length does not inherit them.
_SCHEDULE_FIELDS = ("n_vqvae_training_steps", "scheduler_warmup_steps")


def load(config_class: type[Config], source: Source, pairs: Flags) -> Config:
    reader = SettingsReader(config_class)
    flags = reader.read(pairs)
    return _build(config_class, reader, _read_source(reader, source, flags)[0] | flags, flags)


def load_for_training(config_class: type[Config], source: Source, pairs: Flags) -> Config:
    reader = SettingsReader(config_class)
    flags = reader.read(pairs)
    if flags.get("policy.vision_backbone") == "foreground" and not (flags.get("resume") or flags.get("policy.path")):
        raise UsageError(
            "The foreground encoder is only supported for old saved runs. Remove --policy.vision_backbone, or set it "
            "to small."
        )
    from_source, file = _read_source(reader, source, flags)
    if file and migrations.is_saved_run(read_config_file(file)):
        from_source = _for_a_new_run(reader, from_source, flags)
    # A recipe's phase 1 is meant for training from scratch. In a fine-tune it would discard the trained tokenizer.
    if flags.get("policy.path") and not from_source.get("policy.path") and from_source.pop(_PHASE_1, None):
        reader.needless["a fine-tune does not use a recipe's phase 1"] = [_PHASE_1]
    settings = _override(from_source, flags)
    if settings.get("resume") and file and file.name == TRAIN_CONFIG:
        settings = _where_to_resume(file, settings, flags)
    # On a resume, the saved run may have the switch on.
    if not settings.get("resume"):
        for switch, dependents in _DEPENDENTS.items():
            if not settings.get(switch):
                unused = [name for name in flags if name.startswith(dependents) and flags[name]]
                reader.needless[f"--{switch} is not set"] = unused
    return _build(config_class, reader, settings, flags)


def over_saved_run(config: Config) -> Config | None:
    """`config` on top of the settings of the run that it resumes. None if that run has saved none."""
    reader = SettingsReader(type(config))
    given = _given(config)
    file = _saved_config(reader, given)
    if not file:
        return None
    saved = _still_valid(_read_file(reader, file, given), given)
    if not (given.get("output_dir") and file.is_relative_to(given["output_dir"])):  # A branch is a separate run.
        saved = {name: value for name, value in saved.items() if name not in UPLOADS}
    return build(type(config), _override(saved, given))


def _for_a_new_run(reader: SettingsReader, saved: Settings, flags: Settings) -> Settings:
    """A saved run's settings, without those that it derived and without its uploads."""
    derived = saved.get("derived", {})
    # A value that the user has since edited in the file no longer counts as derived.
    kept = {name: value for name, value in saved.items() if name not in derived or derived[name] != value}
    if not flags.get("resume"):
        uploads = [name for name in UPLOADS if kept.pop(name, None) and name not in flags]
        reader.needless["a new run does not inherit upload settings"] = uploads
    kept.pop("derived", None)
    return kept


def over_saved_policy(config: Config, saved: PolicyConfig, not_kept: Iterable[str] = ()) -> Config:
    """By default a fine-tune turns on the guards, tasks and the backbone's lower rate, even if `saved` has them off."""
    switched_off = [name for name in ("use_tasks", "optimizer_lr_backbone") if not getattr(saved, name)]
    # The learning rate is derived from the saved one, once the data is known.
    dropped = (*LAUNCH_FIELDS, *_SCHEDULE_FIELDS, *GUARDS, *switched_off, *not_kept, "optimizer_lr")
    kept = {name: value for name, value in settings_of(saved).items() if name not in dropped}
    config = under(config, {f"policy.{name}": value for name, value in kept.items()})
    # The source of the encoder's weights can no longer change, and it decides their learning rate.
    has_same_encoder = _given(config)["policy.vision_backbone"] == saved.vision_backbone
    origin = {"policy.pretrained_backbone_weights": saved.pretrained_backbone_weights} if has_same_encoder else {}
    return build(type(config), _given(config) | origin)


def under(config: Config, settings: Settings) -> Config:
    """`config`, with `settings` as the defaults for all that was not given."""
    return build(type(config), settings | _given(config))


def checked_copy(config: Config) -> Config:
    """A copy of a config that was built in Python, its values read as flags would be."""
    return under(config, {})


def _given(config: Any) -> Settings:
    return SettingsReader(type(config)).read(given_settings(config).items())


def _read_source(reader: SettingsReader, source: Source, flags: Settings) -> tuple[Settings, Path | None]:
    if source is None or isinstance(source, Mapping):
        return reader.read((source or {}).items()), None
    path = Path(os.path.expanduser(source))
    followed = checkpoints.follow_names(path)
    file = find_config(str(source if followed == path else followed))
    return _read_file(reader, file, flags), file


def _build(config_class: type[Config], reader: SettingsReader, settings: Settings, flags: Settings) -> Config:
    for winner, name in _OVERRIDDEN.items():
        if settings.get(winner) and flags.get(name):
            reader.needless[f"--{winner} is set"] = [name]
    for note in reader.notes():
        console.say(f"Note: {note}")
    return build(config_class, settings)


def _still_valid(saved: Settings, given: Settings) -> Settings:
    """The saved settings without the device, and without the schedule if the run restarts with another length."""
    run = given.get("output_dir")
    starts_over = run and not (given.get("checkpoint_path") or any(run.glob("checkpoints/[0-9]*")))
    if starts_over and given.get("steps") not in (None, saved.get("steps")):
        saved = saved | dict.fromkeys([*(f"policy.{name}" for name in _SCHEDULE_FIELDS), "save_freq"])
    return saved | {"policy.device": "auto"}


def _override(lower: Settings, upper: Settings) -> Settings:
    # dataset.root overrides dataset.repo_id, so drop a lower layer's root when an upper one names another id.
    names_other_data = upper.get("dataset.repo_id") not in (None, lower.get("dataset.repo_id"))
    # Each of the two batch size flags replaces the other.
    sizes = dict.fromkeys(_BATCH_SIZES) if any(map(upper.get, _BATCH_SIZES)) else {}
    return lower | ({"dataset.root": None} if names_other_data else {}) | sizes | upper


def _read_file(reader: SettingsReader, file: Path, overrides: Settings) -> Settings:
    settings = reader.read_file(file)
    # A saved config may be untrusted, so reading it must run no code.
    imports = {"env.type": ":" in (settings.get("env.type") or ""), _DISCOVER: bool(settings.get(_DISCOVER))}
    for name, would_import in imports.items():
        if file.suffix == ".json" and would_import and name not in overrides:
            raise UsageError(
                f"{file} would import a Python module. If you trust it, pass --{name}={settings[name]} yourself. "
                f"Otherwise pass --{name}=null."
            )
    return settings


def _where_to_resume(file: Path, settings: Settings, flags: Settings) -> Settings:
    """As in LeRobot, `--resume=true --config_path=FILE` resumes the run that contains the saved FILE."""
    if file.parent.name == POLICY:
        checkpoint = file.absolute().parents[1]
        if checkpoint.parent.name == "checkpoints":
            return {"output_dir": checkpoint.parents[1], "checkpoint_path": checkpoint} | flags
        if (checkpoint / "training_state").exists():
            return {"checkpoint_path": checkpoint} | flags
    is_elsewhere = flags.get("output_dir") and flags["output_dir"].resolve() != file.parent.resolve()
    is_in_a_run = any((file.parent / name).exists() for name in ("metrics.jsonl", "checkpoints"))
    return {"output_dir": file.parent} | flags if is_in_a_run and not is_elsewhere else settings


def _saved_config(reader: SettingsReader, settings: Settings) -> Path | None:
    run = settings.get("output_dir")
    checkpoint = settings.get("checkpoint_path")
    run = run if run and os.access(run, os.R_OK) else None
    candidates: list[Path] = []
    if run:
        candidates.append(run / TRAIN_CONFIG)
        candidates += sorted(run.glob(f"checkpoints/[0-9]*/pretrained_model/{TRAIN_CONFIG}"), reverse=True)
    if checkpoint:
        candidates.append(checkpoint / POLICY / TRAIN_CONFIG)
    present = [file for file in candidates if os.path.isfile(file)]
    for file in present:
        try:
            reader.read_file(file)
            return file
        except UsageError:
            continue
    if present and run:
        # Raises if a newer vqtrain wrote the run. That error is more useful than one about an unknown flag.
        checkpoints.newest_whole(run)
    return present[0] if present else None
