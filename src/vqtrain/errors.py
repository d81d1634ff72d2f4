"""The ways a command can end early, each with its exit status."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

from vqtrain import shell


class VQTrainError(Exception):
    """An error whose message is all that the user needs, so the command prints no traceback."""

    exit_status = 1
    # True on the other ranks when all fail in the same way, so that only the first prints the message.
    is_told_elsewhere = False


class UsageError(VQTrainError, ValueError):
    """A mistake in flags, files or data."""

    exit_status = 2


class UnknownSetting(UsageError, AttributeError):
    """An assignment to a field that a config does not have."""


class RunError(VQTrainError, RuntimeError):
    """A run that started and could not continue."""


class Stopped(VQTrainError):
    """A run that saved and stopped on a signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""

    def similarity(other: str) -> float:
        # Without a shared prefix such as `--policy.`, which would make any two names look alike.
        group = word[: word.rfind(".") + 1]
        shared = len(group) if other.startswith(group) else 0
        return difflib.SequenceMatcher(None, word[shared:].lstrip(".-"), other[shared:].lstrip(".-")).ratio()

    nearest = max(known, key=similarity, default=None)
    return f" Did you mean {nearest}?" if nearest and similarity(nearest) > 0.65 else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs the '{extra}' extra ({first_line(error)}). Add it with: "
            + shell.command(["pip", "install", f"vqtrain[{extra}]"])
        ) from error
