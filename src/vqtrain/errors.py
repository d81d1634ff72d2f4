"""The ways a command can end early, each with its exit status."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class VQTrainError(Exception):
    """An error whose message says all that the user needs, so the command prints no traceback."""

    exit_status = 1
    # On a rank that shares the error with the first, which tells it for all.
    is_told_elsewhere = False


class UsageError(VQTrainError, ValueError):
    """A mistake in flags, files or data."""

    exit_status = 2


class RunError(VQTrainError, RuntimeError):
    """A run that began and could not go on."""


class Stopped(VQTrainError):
    """A run that saved and stopped on a signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs the '{extra}' extra ({first_line(error)}). Add it with: pip install 'vqtrain[{extra}]'"
        ) from error
