"""Quoting for the user's shell, for printed commands that the user will paste."""

import json
import platform
import re
import shlex
from collections.abc import Iterable
from typing import Any


def quoted(word: str) -> str:
    if platform.system() != "Windows":
        return shlex.quote(word)
    if re.fullmatch(r"[\w.:=+/\\-]+", word):
        return word
    # cmd knows only double quotes. Backslashes are doubled where they would escape one.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + 2 * found[2], word) + '"'


def mapping(value: Any) -> str:
    """As YAML. On Windows it has no double quotes, since cmd and PowerShell do not escape them in the same way."""
    if platform.system() != "Windows":
        return json.dumps(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{mapping(key)}: {mapping(entry)}" for key, entry in value.items()) + "}"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else json.dumps(value)


def command(words: Iterable[str]) -> str:
    return " ".join(map(quoted, words))
