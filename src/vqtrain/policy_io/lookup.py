"""Finds and reads a policy by its path or Hub id, in any supported format."""

import os
from pathlib import Path

from vqtrain import checkpoints, hub
from vqtrain.checkpoints import CONFIG, POLICY, WEIGHTS
from vqtrain.errors import UsageError
from vqtrain.files import inside, read_json
from vqtrain.policy_io import lerobot, native
from vqtrain.policy_io.native import SavedPolicy

PLUGIN_POLICY = "vqtrain_policy"
"""The subfolder that holds our policy in an export for LeRobot's plugin."""


def find_policy(name: str | Path) -> Path:
    """The policy folder meant by a run, a checkpoint, a policy folder or a Hub id."""
    path = Path(os.path.expanduser(name))
    path = checkpoints.follow_names(path)
    if not os.path.exists(path):
        # If the folder `outputs` exists, `outputs/typo` is a mistyped path and not a Hub id.
        if isinstance(name, str) and hub.is_hub_id(name) and not os.path.exists(path.parent):
            return hub.download_model(name, ["*.json", "*.safetensors"])
        raise UsageError(f"There is no policy at {name}. Name a run, a checkpoint, a policy folder or a Hub id.")
    if path.name == checkpoints.CHECKPOINTS:
        path = path.parent
    if checkpoints.saved_steps(path):
        path = checkpoints.newest_whole(path, POLICY) or path
    folder = path / POLICY if (path / POLICY).is_dir() else path
    folder = folder.resolve() if folder.is_symlink() else folder
    if not (folder / CONFIG).exists():
        raise UsageError(
            f"{name} holds neither a policy's {CONFIG} nor a complete checkpoint. Name a folder that does."
        )
    if folder.name == POLICY and (problem := checkpoints.damage(folder.parent, f"{POLICY}/{WEIGHTS}")):
        raise UsageError(f"The checkpoint {folder.parent} is damaged: {problem}. Use another one.")
    return folder


def read_folder(folder: Path) -> SavedPolicy:
    content = read_json(inside(folder, CONFIG))
    if (folder / PLUGIN_POLICY).is_dir():
        return read_folder(inside(folder, PLUGIN_POLICY))
    if content.get("type") == "vqtrain":
        return native.read_policy(folder, content)
    if lerobot.is_vqbet(content):
        return lerobot.read_policy(folder, content)
    kind = f"a policy of type '{content['type']}'" if "type" in content else "no VQ-BeT policy"
    raise UsageError(f"{folder} holds {kind}. vqtrain takes VQ-BeT policies only: its own, and LeRobot's 'vqbet'.")


def load_policy(name: str | Path) -> SavedPolicy:
    """Read a policy that is ready for use."""
    folder = find_policy(name)
    saved = read_folder(folder)
    if saved.trained == "nothing":
        raise UsageError(f"{folder} has an unfinished tokenizer: its run is still in phase 1. Use a later checkpoint.")
    return saved
