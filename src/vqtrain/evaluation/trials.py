"""`vqtrain trials`: a tally of how policies do on the robot, kept in their runs' folders."""

import contextlib
import json
import random
import re
import sys
import time
from html import escape
from pathlib import Path

import click

from vqtrain import checkpoints, console
from vqtrain.errors import UsageError
from vqtrain.evaluation import chance
from vqtrain.files import flush, replace_file, writing_to

TRIALS = "trials.jsonl"
_OUTCOMES = {"y": True, "s": True, "1": True, "n": False, "f": False, "0": False}
_KEYS = "y success, n failure, u undo the last, q quit"


def _newest_step(run: Path) -> int:
    return max(checkpoints.saved_steps(run), default=0)


def read_trials(run: Path) -> list[bool]:
    """Those of its newest checkpoint: a run that was trained further is another policy."""
    outcomes, step = list[bool](), _newest_step(run)
    for text in (run / TRIALS).read_bytes().splitlines() if (run / TRIALS).exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A crash can cut a line.
            if (line := json.loads(text))["step"] == step:
                outcomes = outcomes[:-1] if line.get("undo") else [*outcomes, bool(line["success"])]
    return outcomes


def _append(run: Path, line: dict[str, bool]) -> None:
    with writing_to(run):
        is_cut = (run / TRIALS).exists() and not (run / TRIALS).read_bytes().endswith(b"\n")
        with (run / TRIALS).open("a") as file:
            file.write(
                "\n" * is_cut + json.dumps({"time": time.strftime("%FT%T"), "step": _newest_step(run)} | line) + "\n"
            )
        flush(run / TRIALS)


def _next_key() -> str:
    """Without waiting for Enter on a terminal. `q` at the input's end."""
    while True:
        with contextlib.suppress(EOFError):
            if (key := (click.getchar() if sys.stdin.isatty() else sys.stdin.read(1)).lower()) and not key.strip():
                continue
            return key or "q"
        return "q"


def summary(runs: list[Path]) -> list[str]:
    outcomes = {str(run): read_trials(run) for run in runs}
    rates = [f"{name}: {chance.rate_in_words(own)} trials" for name, own in outcomes.items() if own]
    return rates + [difference["text"] for difference in chance.differences(outcomes)]


def as_html(lines: list[str]) -> str:
    body = "".join(f"<p>{escape(line)}</p>" for line in lines)
    return f'<section id="trials">{"<h2>Trials on the robot</h2>" * bool(lines)}{body}</section>'


def _update_report(run: Path, lines: list[str]) -> None:
    with contextlib.suppress(OSError):
        page = (run / "report.html").read_bytes()
        section = as_html(lines).encode(errors="replace")
        replace_file(run / "report.html", re.sub(rb'<section id="trials">.*?</section>', lambda _: section, page))


def run_trials(runs: list[Path]) -> None:
    if not runs or len({run.resolve() for run in runs}) < len(runs):
        raise UsageError("Name each run once: vqtrain trials RUN [RUN...]")
    for run in (run for run in runs if not checkpoints.saved_steps(run)):
        raise UsageError(f"{run} is not a run with a checkpoint. Name the folder that was its --output_dir.")
    console.say("Lay out the scene first, and only then look which policy is next.")
    done: list[Path] = []
    try:
        while True:
            # One of those that are behind, so that the order is balanced and yet cannot be foreseen.
            counts = {run: len(read_trials(run)) for run in runs}
            run = random.choice([run for run in runs if counts[run] == min(counts.values())])
            console.say(f"Trial {counts[run] + 1}: run {console.one_line(str(run))}  [{_KEYS}]")
            while (key := _next_key()) not in (*_OUTCOMES, "q") and not (key == "u" and done):
                console.say(f"Press one of: {_KEYS}.")
            if key == "q":
                return
            if key == "u":
                _append(done.pop(), {"undo": True})
            else:
                _append(run, {"success": _OUTCOMES[key]})
                done.append(run)
            console.say("\n".join(f"  {console.one_line(line)}" for line in summary(runs)))
    finally:
        for run in runs:
            _update_report(run, summary(runs))
