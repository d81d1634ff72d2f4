"""All console output. Only the first rank prints, and text is never interpreted as markup."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TextIO

# Control characters except the newline, and characters that change the text direction or break a line.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_SECONDS_BETWEEN_LINES = 15


def write(text: str, stream: TextIO) -> None:
    text = _CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    # A closed terminal or a full log file must not end a run.
    with contextlib.suppress(OSError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def one_line(text: str) -> str:
    """Escape newlines, so that a name quoted in a message cannot fake a line of output."""
    return text.replace("\n", "\\n")


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str = "") -> None:
    if _is_first_rank():
        write(text, sys.stdout)


def warn(text: str) -> None:
    if _is_first_rank():
        write(f"Warning: {one_line(text)}", sys.stderr)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_in_words(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:,.1f} MB"


def table(rows: list[list[str]]) -> str:
    rows = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextlib.contextmanager
def progress(
    title: str, total: int, done: int = 0, uneven_seconds: Callable[[], tuple[float, float]] = lambda: (0, 0)
) -> Iterator[Callable[..., None]]:
    """A bar with an ETA on a terminal, and plain lines elsewhere. Yields `update(done, status="")`.

    `uneven_seconds` returns the seconds spent and the seconds left of work that happens only at some steps.
    """
    began = printed_at = time.perf_counter()

    def eta(now_done: int) -> str:
        spent, to_come = uneven_seconds()
        pace = max(0, time.perf_counter() - began - spent) / max(1, now_done - done)
        return f"ETA {timedelta(seconds=round(pace * (total - now_done) + to_come))}"

    def say_line(now_done: int, status: str = "") -> None:
        nonlocal printed_at
        if status or now_done == total or time.perf_counter() - printed_at > _SECONDS_BETWEEN_LINES:
            printed_at = time.perf_counter()
            say(f"{title} {now_done}/{total}  {eta(now_done)}  {status}".rstrip())

    if not (_is_first_rank() and sys.stdout.isatty()):
        yield say_line
        return
    from rich import progress as bars

    name = bars.TextColumn("{task.description}", markup=False)
    text = bars.TextColumn("{task.fields[eta]} {task.fields[status]}", markup=False)
    with bars.Progress(name, bars.BarColumn(20), bars.MofNCompleteColumn(), text, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total, completed=done, eta="", status="")
        yield lambda now_done, status="": bar.update(
            task, completed=now_done, eta=eta(now_done), **({"status": status} if status else {})
        )
