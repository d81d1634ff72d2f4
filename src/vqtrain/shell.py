"""Words quoted for the user's shell, in commands that are printed to be pasted."""

import platform
import re
import shlex
from collections.abc import Iterable


def quoted(word: str) -> str:
    if platform.system() != "Windows":
        return shlex.quote(word)
    if re.fullmatch(r"[\w.:=+/\\-]+", word):
        return word
    # cmd knows only double quotes. Backslashes are doubled where they would escape one.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + 2 * found[2], word) + '"'


def command(words: Iterable[str]) -> str:
    return " ".join(map(quoted, words))
