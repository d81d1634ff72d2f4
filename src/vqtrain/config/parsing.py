"""From flags, files and recipes to a config, and back to JSON."""

import json
import os
import tomllib
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import draccus

from vqtrain.checkpoints import POLICY, TRAIN_CONFIG
from vqtrain.config import lerobot_flags, migrations
from vqtrain.config.policy import UPLOADS, PolicyConfig
from vqtrain.config.schema import Group, Settings, check_bounds, flags_of, given_settings, nest
from vqtrain.config.values import coerce, load_yaml, without_repeats
from vqtrain.errors import UsageError, did_you_mean

Config = TypeVar("Config")

# In bytes. YAML is read at about 50 kB a second.
_LARGEST_FILE = 2**24
_LARGEST_YAML = 2**18
# The value of a flag that was given without one. No argument can hold this character.
BARE = "\0"
_PACKAGE = Path(__file__).parent.parent


def recipes() -> dict[str, Path]:
    # A wheel carries the checkout's configs/ inside the package.
    folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """The file that `--config_path` means: a file, a folder with a train_config.json, or a recipe."""
    path = coerce(Path, name or ".")
    for candidate in (path, recipes().get(name), path / TRAIN_CONFIG, path / POLICY / TRAIN_CONFIG):
        if candidate and os.path.isfile(candidate):
            return Path(candidate)
    raise UsageError(
        f"--config_path={name} is neither a config file nor a recipe ({', '.join(recipes())})."
        + did_you_mean(name, recipes())
    )


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > (_LARGEST_FILE if path.suffix.lower() in (".json", ".toml") else _LARGEST_YAML):
            raise ValueError(
                f"it is too large: the limit is {_LARGEST_FILE >> 20} MiB, or {_LARGEST_YAML >> 10} KiB of YAML"
            )
        content = path.read_bytes()
        if path.suffix.lower() == ".json":
            tree = json.loads(content, object_pairs_hook=without_repeats)
        elif path.suffix.lower() == ".toml":
            tree = tomllib.loads(content.decode("utf-8-sig"))
        else:
            tree = load_yaml(content)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the config {path}: {error}.") from error
    if not isinstance(tree, dict) or not tree:
        raise UsageError(f"The config {path} holds no settings. It should be a mapping, such as `steps: 1000`.")
    return tree


def split_flags(arguments: list[str]) -> list[tuple[str, str]]:
    """Names and values from `--name=value`, `--name value` and a bare `--name`, which means true."""
    pairs = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--"):
            raise UsageError(
                f"Unexpected argument '{argument}'. Flags look like --name=value; quote a value that has spaces."
            )
        name, equals, value = argument[2:].partition("=")
        if not equals:
            value = remaining.pop(0) if remaining and not remaining[0].startswith("--") else BARE
        pairs.append((name, value))
    return pairs


class SettingsReader:
    """Reads flags and files as typed settings of one config class, and collects notes for the user."""

    def __init__(self, config_class: type) -> None:
        self.flags = flags_of(config_class)
        self.needless: dict[str, list[str]] = {}
        self._is_lerobot_file = False  # whether LeRobot wrote the file that is being read

    def read(self, pairs: Any, origin: Path | None = None) -> Settings:
        try:
            return dict(setting for name, value in pairs for setting in self._settings(str(name), value))
        except UsageError as error:
            raise UsageError(f"In {origin}: {error}" if origin else str(error)) from error

    def read_file(self, path: Path) -> Settings:
        tree = read_config_file(path)
        if "use_policy_training_preset" not in tree:
            lacking, tree = migrations.migrated_run(tree)
            return lacking | self.read(tree.items(), path)
        self._is_lerobot_file = True
        settings = self.read(tree.items(), path)
        self._is_lerobot_file = False
        if settings.get("mixed_precision") == "no":
            del settings["mixed_precision"]  # LeRobot writes use_amp: false even under a launcher's bf16.
        # LeRobot wrote this file. Its device, folder and state belong to that run, and its model is LeRobot's.
        dropped: tuple[str, ...] = ("policy.device", "output_dir", "resume", "checkpoint_path", "wandb.run_id")
        # LeRobot uploads and tracks by default, and its repository holds the policy that the user's robot runs.
        dropped += (*UPLOADS, "policy.repo_id", "trackio.enable", "trackio.run_name")
        # On a resume, it records its own checkpoint as the policy to start from.
        if settings.get("resume"):
            dropped += ("policy.path",)
        self.needless["they belong to the run that LeRobot made"] = [
            name for name in dropped if settings.pop(name, None)
        ]
        return lerobot_flags.LEROBOT_MODEL | settings

    def notes(self) -> list[str]:
        return [
            f"Ignored, because {why}: {', '.join(f'--{name}' for name in dict.fromkeys(names))}."
            for why, names in self.needless.items()
            if names
        ]

    def _settings(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        is_group = any(known.startswith(f"{name}.") for known in self.flags)
        rule = lerobot_flags.rule_for(name)
        try:
            if name in self.flags:
                hint = self.flags[name].type
                if self._is_lerobot_file and value is None and type(None) not in typing.get_args(hint):
                    return  # LeRobot writes null for unset.
                if value is BARE and hint not in (bool, bool | None):
                    raise UsageError(f"--{name} needs a value, as in --{name}=VALUE.")
                yield name, coerce(hint, True if value is BARE else value)
            elif is_group or (isinstance(value, dict) and name.partition(".")[0] in lerobot_flags.GROUPS):
                yield from self._group(name, value)
            elif rule:
                translated = lerobot_flags.translate(rule, name, True if value is BARE else value)
                if not rule.becomes and value is not None:
                    why = rule.advice if rule.harmless is None else "vqtrain always works that way"
                    self.needless.setdefault(why, []).append(name)
                if not translated.keys() <= self.flags.keys():
                    raise UsageError(f"--{name} applies to training only. Remove it.")
                for pair in translated.items():
                    yield from self._settings(*pair)
            elif self._is_lerobot_file:  # Each LeRobot release adds new flags.
                ignored = self.needless.setdefault("vqtrain has no such setting", [])
                if value:
                    ignored.append(name)
            else:
                raise UsageError(f"Unknown flag --{name}.{self._suggestion(name)} See --help.")
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"--{name} {error}.") from error

    def _group(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if value in (None, "", "null"):
            return
        value = given_settings(value) if isinstance(value, Group) else value
        members = load_yaml(value) if isinstance(value, str) and value.startswith("{") else value
        if not isinstance(members, dict):
            example = next(known for known in self.flags if known.startswith(f"{name}."))
            raise ValueError(f"is a group of flags: give one of them, such as --{example}")
        for key, member in members.items():
            yield from self._settings(f"{name}.{key}", member)

    def _suggestion(self, name: str) -> str:
        name = name.replace("-", "_")
        same_ending = [known for known in self.flags if known.split(".")[-1] == name.split(".")[-1]]
        if same_ending:
            return f" Did you mean --{same_ending[0]}?"
        return did_you_mean(f"--{name}", [f"--{known}" for known in [*self.flags, "config_path"]])


def build(config_class: type[Config], settings: Settings) -> Config:
    config: Config = draccus.decode(config_class, nest(settings))
    check_bounds(config)
    return config


def saved_policy_config(saved: dict[str, Any], origin: Path | None = None) -> PolicyConfig:
    lacking, saved = migrations.migrated_policy(saved)
    return build(PolicyConfig, lacking | SettingsReader(PolicyConfig).read(saved.items(), origin))


def to_plain(config: Any) -> Any:
    return draccus.encode(config)
