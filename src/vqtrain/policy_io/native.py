"""Our policy folder: config.json and model.safetensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import draccus
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from vqtrain.checkpoints import CONFIG, FORMAT_VERSION, POLICY_CHECKSUMS, WEIGHTS, check_version
from vqtrain.config.features import Features
from vqtrain.config.parsing import saved_policy_config, to_plain
from vqtrain.config.policy import LAUNCH_FIELDS, PolicyConfig
from vqtrain.errors import UsageError, first_line
from vqtrain.files import inside, json_bytes, read_json, refuse_lfs_pointer, sha256
from vqtrain.policy_io.migrations import migrated_features

Trained = Literal["nothing", "tokenizer", "policy"]
# Files keep the names that their first release gave these parts.
_STORED_NAMES = {"status_table.": "memory.", "loss_terms.outline.": "outline_head."}
_MODEL_NAMES = {stored: current for current, stored in _STORED_NAMES.items()}


@dataclass
class SavedPolicy:
    config: PolicyConfig
    features: Features
    weights: dict[str, Tensor]
    trained: Trained = "policy"


def _renamed(name: str, starts: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old)), name)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        refuse_lfs_pointer(path)
        # Not memory-mapped: safetensors would refuse a path that is not UTF-8, and Windows could not remove the file.
        return {_renamed(name, _MODEL_NAMES): tensor for name, tensor in load(path.read_bytes()).items()}
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(
            f"Cannot read {path} as safetensors: {first_line(error)}. Restore it from a good copy."
        ) from error


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({_renamed(name, _STORED_NAMES): t.detach().cpu().contiguous() for name, t in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    # safetensors ignores the umask, and would leave the file unreadable to the robot's user.
    path.chmod(mode)


def write_policy(folder: Path, saved: SavedPolicy) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    content = {
        "type": "vqtrain",
        "format_version": FORMAT_VERSION,
        "trained": saved.trained,
        "policy": {name: value for name, value in to_plain(saved.config).items() if name not in LAUNCH_FIELDS},
        "features": to_plain(saved.features),
    }
    (folder / CONFIG).write_bytes(json_bytes(content))
    write_tensors(folder / WEIGHTS, saved.weights)
    # The folder needs separate checksums, because it is copied to robots without the rest of its checkpoint.
    (folder / POLICY_CHECKSUMS).write_bytes(json_bytes({name: sha256(folder / name) for name in (CONFIG, WEIGHTS)}))


def _check_copy(folder: Path) -> None:
    """A folder without checksums passes: the first release wrote none."""
    if not (folder / POLICY_CHECKSUMS).exists():
        return
    expected = read_json(inside(folder, POLICY_CHECKSUMS))
    for name in (CONFIG, WEIGHTS):
        if sha256(inside(folder, name)) != expected.get(name):
            raise UsageError(
                f"{folder / name} is damaged: it does not match its checksum. Copy the policy again. "
                f"If you edited the file yourself, delete {POLICY_CHECKSUMS} beside it."
            )


def read_policy(folder: Path, content: dict[str, Any]) -> SavedPolicy:
    """Read the folder whose config.json holds `content`."""
    check_version(content, folder / CONFIG)
    weights = read_tensors(inside(folder, WEIGHTS))
    _check_copy(folder)
    try:
        config = saved_policy_config(content["policy"])
        config.validate()
        stored = migrated_features(content["features"], weights, config.normalization_mapping.ACTION == "MIN_MAX")
        features = draccus.decode(Features, stored)
        trained = content["trained"]
    except (KeyError, AttributeError, ValueError, draccus.utils.DraccusException) as error:
        raise UsageError(f"{folder / CONFIG} is not a complete policy config: {first_line(error)}.") from error
    return SavedPolicy(config, features, weights, trained)
