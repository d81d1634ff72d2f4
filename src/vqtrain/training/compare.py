"""`vqtrain compare`: the settings in which runs differ, and their scores side by side."""

import io
import json
import statistics
from collections.abc import Sequence
from csv import QUOTE_NONNUMERIC
from csv import writer as csv_writer
from pathlib import Path
from typing import Any

from vqtrain import console
from vqtrain.errors import UsageError
from vqtrain.evaluation import chance
from vqtrain.evaluation.scores import LABELS
from vqtrain.files import replace_file
from vqtrain.training.compared import read_compared
from vqtrain.training.run_folder import Line

_SCORES = {"success_rate": "success rate", "mean_max_reward": "mean max reward"} | LABELS
# Prefixes of the settings that change no weight and no score.
_BOOKKEEPING = (
    "job_name",
    "num_workers",
    "log_freq",
    "save_",
    "keep_checkpoints",
    "wandb.",
    "trackio.",
    "tensorboard.",
)


def compare(runs: Sequence[str | Path], csv: str | Path | None = None) -> dict[str, Any]:
    """What `vqtrain compare` prints. Each of `runs` may also be a checkpoint, an evaluation, or any policy with trials.

    `settings` (those that differ) and `scores` have a value for each of the `runs`. `differences` says which success
    rates differ significantly, on the robot and in simulation. `seeds` has the means of runs that are at the same step
    and differ only in their seed.
    """
    if len(folders := [Path(run).expanduser() for run in runs]) < 2:
        raise UsageError("Name two runs or more: vqtrain compare RUN RUN...")
    names = list(map(str, folders))
    entries = list(map(read_compared, folders))
    known = [entry.settings for entry in entries if entry.settings] or [{}]
    shared = [name for name in known[0] if all(name in others for others in known)]
    settings = [{name: entry.settings.get(name, "-") for name in shared} for entry in entries]
    scores = [entry.scores for entry in entries]
    outcomes = {
        "robot": {name: entry.trials for name, entry in zip(names, entries, strict=True)},
        "simulation": {
            name: [bool(e["success"]) for e in line.get("episodes", []) if e["success"] is not None]
            for name, line in zip(names, scores, strict=True)
        },
    }
    figures = {key: [line.get(key) for line in scores] for key in ("step", *_SCORES, "success_interval")}
    differences = []
    for where, by_run in outcomes.items():
        differences += [{"where": where} | difference for difference in chance.differences(by_run)]
    found = {
        "runs": names,
        "settings": {
            name: [run[name] for run in settings]
            for name in shared
            if any(others[name] != known[0][name] for others in known)
        },
        "scores": {
            key: values
            for key, values in figures.items()
            if key == "step" or any(value is not None for value in values)
        },
        "trials": [entry.trials for entry in entries],
        "differences": differences,
        "seeds": _by_seed(names, settings, scores),
    }
    if csv:
        _write_csv(found, Path(csv).expanduser())
    return found


def _by_seed(names: list[str], settings: list[dict[str, Any]], scores: list[Line]) -> list[dict[str, Any]]:
    groups: dict[str, list[int]] = {}
    for index, run in enumerate(settings):
        method = {name: value for name, value in run.items() if not name.startswith(("seed", *_BOOKKEEPING))}
        groups.setdefault(_show([method, scores[index]["step"]]), []).append(index)

    summaries = []
    for indices in groups.values():
        if len({settings[index].get("seed") for index in indices}) < 2:
            continue
        summary: dict[str, Any] = {"runs": [names[index] for index in indices]}
        for key in _SCORES:
            if all(scores[index].get(key) is not None for index in indices):
                values = [scores[index][key] for index in indices]
                summary[key] = {"mean": statistics.mean(values), "deviation": statistics.stdev(values)}
        summaries.append(summary)
    return summaries


def as_text(found: dict[str, Any]) -> str:
    names = found["runs"]
    scores = found["scores"]
    differing = [[f"--{name}", *map(_show, values)] for name, values in found["settings"].items()]
    rows = [["setting", *names], *(differing or [["(no known differences)", *[""] * len(names)]])]
    rows += [
        [""] * len(rows[0]),
        ["score", *names],
        ["step", *("-" if step is None else f"{step:,}" for step in scores["step"])],
    ]
    if any(found["trials"]):
        rates = [chance.rate_in_words(trials) if trials else "-" for trials in found["trials"]]
        rows.append(["trials on the robot", *rates])
    by_run = [{key: values[index] for key, values in scores.items()} for index in range(len(names))]
    rows += [[label, *(_figure(key, run) for run in by_run)] for key, label in _SCORES.items() if key in scores]
    lines = [console.table(rows)]
    for group in found["seeds"]:
        means = [
            [label, "{mean:.3g} ± {deviation:.2g}".format(**group[key])]
            for key, label in _SCORES.items()
            if key in group
        ]
        if means:
            lines.append(console.one_line(f"Mean ± standard deviation over the seeds of {', '.join(group['runs'])}:"))
            lines.append(console.table(means))
    places = {"robot": "On the robot", "simulation": "In simulation"}
    lines += [console.one_line(f"{places[one['where']]}: {one['text']}") for one in found["differences"]]
    if any(name.startswith(("dataset.", "policy.action_chunk_size")) for name in found["settings"]):
        lines.append("Errors are comparable only on the same held-out episodes, and over chunks of the same length.")
    return "\n".join(lines)


def _write_csv(found: dict[str, Any], path: Path) -> None:
    """One row for each run. Excel needs the byte order mark to read anything other than ASCII."""
    columns = {"run": found["runs"]}
    columns |= {
        name: [value if type(value) in (int, float) else _show(value) for value in values]
        for name, values in found["settings"].items()
    }
    columns |= {key: values for key, values in found["scores"].items() if key != "success_interval"}
    columns["trials"] = list(map(len, found["trials"]))
    columns["successful_trials"] = list(map(sum, found["trials"]))
    text = io.StringIO()
    writer = csv_writer(text, quoting=QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))
    try:
        replace_file(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}. Choose another --csv.") from error


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula. An apostrophe keeps it as text."""
    is_like_a_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_like_a_formula else value


def _show(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def _figure(key: str, scores: Line) -> str:
    if scores.get(key) is None:
        return "-"
    if key == "success_rate":
        low, high = scores["success_interval"]
        return f"{scores[key]:.0%} ({low:.0%} to {high:.0%})"
    return f"{scores[key]:.3g}"
