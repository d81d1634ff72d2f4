"""`vqtrain trials`: a tally of how policies do on the robot, kept in their runs' folders."""

import contextlib
import json
import random
import re
import sys
import time
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from vqtrain import checkpoints, console
from vqtrain.checkpoints import POLICY
from vqtrain.errors import UsageError
from vqtrain.evaluation import chance
from vqtrain.files import flush, replace_file, writing_to

TRIALS = "trials.jsonl"
_WORDS = {
    "y": ("y", "yes", "s", "success", "1"),
    "n": ("n", "no", "f", "fail", "failure", "0"),
    "u": ("u", "undo"),
    "q": ("q", "quit"),
}
_KEYS = "y success, n failure, u undo the last, q quit; then Enter"
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def _newest(run: Path) -> dict[str, Any]:
    """The fields that tie a trial to the run's newest checkpoint."""
    step = max(checkpoints.saved_steps(run), default=0)
    return {"step": step, "weights": checkpoints.weights_digest(checkpoints.checkpoint_folder(run, step) / POLICY)}


def _lines(run: Path) -> list[str]:
    path = run / TRIALS
    return path.read_text("utf-8-sig", errors="replace").splitlines() if path.exists() else []


def tried_steps(run: Path) -> set[int]:
    return {int(step) for line in _lines(run) for step in re.findall(r"step\W+(\d{1,12})", line)}


def read_trials(run: Path) -> list[bool]:
    """The trials of the newest checkpoint only: a run that was trained further, or again, is another policy."""
    outcomes = list[bool]()
    newest = _newest(run)
    for number, text in enumerate(_lines(run), 1):
        try:
            line = json.loads(text)
            if int(line["step"]) == newest["step"] and line.get("weights", newest["weights"]) == newest["weights"]:
                is_undo = _TRUTHS[str(line.get("undo", False)).lower()]
                outcomes = outcomes[:-1] if is_undo else [*outcomes, _TRUTHS[str(line["success"]).lower()]]
        except (ValueError, KeyError, TypeError) as error:
            is_cut_by_a_crash = text.startswith("{") and "}" not in text
            if text.strip() and not is_cut_by_a_crash:
                raise UsageError(
                    f"Cannot read line {number} of {run / TRIALS}. Correct it or delete it: a trial is JSON, with its "
                    '"step", and "success": true or "success": false.'
                ) from error
    return outcomes


def _append(run: Path, line: dict[str, bool]) -> None:
    with writing_to(run):
        is_cut = (run / TRIALS).exists() and not (run / TRIALS).read_bytes().endswith(b"\n")
        with (run / TRIALS).open("a") as file:
            if is_cut:
                file.write("\n")
            file.write(json.dumps({"time": time.strftime("%FT%T")} | _newest(run) | line) + "\n")
        flush(run / TRIALS)


def _answers() -> Iterator[str]:
    """One of y, n, u and q for each line, or empty text if it is not understood. A script may give several letters."""
    for line in sys.stdin:
        typed = line.strip().lower()
        if key := next((key for key, words in _WORDS.items() if typed in words), None):
            yield key
        elif not sys.stdin.isatty() and set(typed) <= {*_WORDS, " "}:
            yield from typed.replace(" ", "")
        else:
            yield ""


def summary(runs: list[Path]) -> list[str]:
    outcomes = {str(run): read_trials(run) for run in runs}
    rates = [f"{name}: {chance.rate_in_words(results)} trials" for name, results in outcomes.items() if results]
    return rates + [difference["text"] for difference in chance.differences(outcomes)]


def section_for(run: Path) -> str:
    """The trials section of a run's report. An unreadable line must not stop the report."""
    try:
        return as_html(summary([run]))
    except UsageError as error:
        return as_html([str(error)])


def as_html(lines: list[str]) -> str:
    body = "".join(f"<p>{escape(line)}</p>" for line in lines)
    heading = "<h2>Trials on the robot</h2>" if lines else ""
    return f'<section id="trials">{heading}{body}</section>'


def _update_report(run: Path, lines: list[str]) -> None:
    with contextlib.suppress(OSError):
        page = (run / "report.html").read_bytes()
        section = as_html(lines).encode(errors="replace")
        replace_file(run / "report.html", re.sub(rb'<section id="trials">.*?</section>', lambda _: section, page))


def run_trials(runs: list[Path]) -> None:
    if not runs or len({run.resolve() for run in runs}) < len(runs):
        raise UsageError("Name each run once: vqtrain trials RUN [RUN...]")
    for run in runs:
        if not checkpoints.saved_steps(run):
            raise UsageError(f"{run} is not a run with a checkpoint. Name the folder that was its --output_dir.")
    console.say("Set up the scene first, and only then check which policy is next.")
    done: list[Path] = []
    answers = _answers()
    try:
        while True:
            # Choose among the runs with the fewest trials, so that the order is balanced but unpredictable.
            counts = {run: len(read_trials(run)) for run in runs}
            run = random.choice([run for run in runs if counts[run] == min(counts.values())])
            console.say(f"Trial {counts[run] + 1}: run {console.one_line(str(run))}  [{_KEYS}]")
            while (key := next(answers, "q")) not in ("y", "n", "q") and not (key == "u" and done):
                console.say(f"Type one of: {_KEYS}.")
            if key == "q":
                return
            if key == "u":
                _append(done.pop(), {"undo": True})
            else:
                _append(run, {"success": key == "y"})
                done.append(run)
            console.say("\n".join(f"  {console.one_line(line)}" for line in summary(runs)))
    finally:
        for run in runs:
            _update_report(run, summary(runs))
