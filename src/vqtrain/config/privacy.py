"""Removes private details from a config before it leaves this machine."""

import os
import re
from typing import Any

from vqtrain.config.schema import Settings

# At the start of a word: /home/me, ~/data, ./scene.xml, C:\data or \\server\share.
_PATH = re.compile(r"""(^|[\s'"=,(\[])(/\w|~[\w-]*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|file:)""")


def _is_local_path(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_local_path, value))
    return isinstance(value, str) and bool(
        _PATH.search(value) or (re.search(r"[/\\]", value) and os.path.exists(value))
    )


def _without_paths(tree: Settings) -> Settings:
    return {
        name: _without_paths(value) if isinstance(value, dict) else value
        for name, value in tree.items()
        if not _is_local_path(value)
    }


def without_local_paths(saved: Settings) -> Settings:
    """A path means nothing on another machine, and often holds the user's name or the project's."""
    public = _without_paths(saved)
    # These stay: they mark a saved config, and a column's name in an HDF5 file may begin with a slash.
    public["dataset"] = saved["dataset"] | ({"root": None, "repo_id": None} if saved["dataset"]["root"] else {})
    public |= {"rename_map": saved["rename_map"], "job_name": public.get("job_name", "vqbet")}
    policy = public["policy"]
    for name, otherwise in {"path": None, "pretrained_backbone_weights": "auto"}.items():
        if (given := saved["policy"][name]) not in (None, "auto") and not is_public_name(given):
            policy[name] = otherwise
    return public


def is_public_name(name: str) -> bool:
    """Whether it is USER/NAME on the Hub, and not a file or a folder."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", name)
    return bool(is_hub_id) and not name.endswith(".safetensors") and not os.path.exists(name)
