"""`vqtrain compare`: the settings in which runs differ, and their scores side by side."""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vqtrain import console
from vqtrain.checkpoints import POLICY, TRAIN_CONFIG, checkpoint_folder, read_metrics, saved_steps, weights_digest
from vqtrain.config.commands import TrainConfig
from vqtrain.config.parsing import SettingsReader, build
from vqtrain.config.schema import settings_of
from vqtrain.errors import UsageError
from vqtrain.evaluation import chance, rollouts, trials, verdict
from vqtrain.files import read_json
from vqtrain.training.run_folder import Line

_SCORES = {"success_rate": "success rate", "mean_max_reward": "mean max reward"} | verdict.LABELS
# The starts of the settings that change no weight and no score.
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


def compare(runs: Sequence[str | Path]) -> dict[str, Any]:
    """What `vqtrain compare` prints.

    `settings` that differ and `scores` have a value for each of the `runs`. `differences` say which success is beyond
    chance, on the robot and in simulation. `seeds` has the means of runs that differ in their seed alone and
    have come equally far.
    """
    if len(folders := [Path(run).expanduser() for run in runs]) < 2:
        raise UsageError("Name two runs or more: vqtrain compare RUN RUN...")
    names = list(map(str, folders))
    settings = list(map(_settings, folders))
    scores = list(map(_scores, folders))
    outcomes = {
        "robot": dict(zip(names, map(trials.read_trials, folders), strict=True)),
        "simulation": {
            name: [bool(e["success"]) for e in own.get("episodes", []) if e["success"] is not None]
            for name, own in zip(names, scores, strict=True)
        },
    }
    figures = {key: [own.get(key) for own in scores] for key in ("step", *_SCORES, "success_interval")}
    return {
        "runs": names,
        "settings": {
            n: [own[n] for own in settings]
            for n, value in settings[0].items()
            if any(own[n] != value for own in settings)
        },
        "scores": {key: values for key, values in figures.items() if any(value is not None for value in values)},
        "trials": list(outcomes["robot"].values()),
        "differences": [{"where": where} | one for where, own in outcomes.items() for one in chance.differences(own)],
        "seeds": _by_seed(names, settings, scores),
    }


def _by_seed(names: list[str], settings: list[dict[str, Any]], scores: list[Line]) -> list[dict[str, Any]]:
    groups: dict[str, list[int]] = {}
    for place, own in enumerate(settings):
        method = {name: value for name, value in own.items() if not name.startswith(("seed", *_BOOKKEEPING))}
        groups.setdefault(_show([method, scores[place]["step"]]), []).append(place)

    def spread(values: list[float]) -> dict[str, float]:
        return {"mean": statistics.mean(values), "deviation": statistics.stdev(values)}

    return [
        {"runs": [names[place] for place in places]}
        | {
            key: spread([scores[p][key] for p in places])
            for key in _SCORES
            if all(scores[p].get(key) is not None for p in places)
        }
        for places in groups.values()
        if len({settings[place]["seed"] for place in places}) > 1
    ]


def as_text(found: dict[str, Any]) -> str:
    names = found["runs"]
    scores = found["scores"]
    differing = [[f"--{name}", *map(_show, values)] for name, values in found["settings"].items()]
    rows = [["setting", *names], *(differing or [["(all are the same)", *[""] * len(names)]])]
    rows += [[""] * len(rows[0]), ["score", *names], ["step", *(f"{step:,}" for step in scores["step"])]]
    if any(found["trials"]):
        rows.append(["trials on the robot", *(chance.rate_in_words(own) if own else "-" for own in found["trials"])])
    by_run = [{key: values[place] for key, values in scores.items()} for place in range(len(names))]
    rows += [[label, *(_figure(key, own) for own in by_run)] for key, label in _SCORES.items() if key in scores]
    lines = [console.table(rows)]
    for group in found["seeds"]:
        means = [
            [label, "{mean:.3g} ± {deviation:.2g}".format(**group[key])]
            for key, label in _SCORES.items()
            if key in group
        ]
        lines += (
            [console.one_line(f"Over the seeds of {', '.join(group['runs'])}:"), console.table(means)] if means else []
        )
    places = {"robot": "On the robot", "simulation": "In simulation"}
    lines += [console.one_line(f"{places[one['where']]}: {one['text']}") for one in found["differences"]]
    if any(name.startswith(("dataset.", "policy.action_chunk_size")) for name in found["settings"]):
        lines.append("Errors are comparable only on the same held-out episodes, and over chunks of the same length.")
    return "\n".join(lines)


def _settings(run: Path) -> dict[str, Any]:
    if not (run / TRAIN_CONFIG).is_file():
        raise UsageError(f"{run} is not a run: it has no {TRAIN_CONFIG}. Name the folder that was its --output_dir.")
    settings = settings_of(build(TrainConfig, SettingsReader(TrainConfig).read_file(run / TRAIN_CONFIG)))
    return {name: value for name, value in settings.items() if name != "derived"}


def _scores(run: Path) -> Line:
    """Those of its latest evaluated step, with those that `vqtrain eval` wrote into the run for those weights."""
    lines = read_metrics(run, sys.maxsize)
    evaluations = [line for line in lines if line["step"] and "loss" not in line]
    results = read_json(run / rollouts.RESULTS) if (run / rollouts.RESULTS).is_file() else {}
    newest = max(saved_steps(run), default=0)
    if "weights" in results:
        results["step"] = newest if results["weights"] == weights_digest(checkpoint_folder(run, newest) / POLICY) else 0
    elif results and not any("success_rate" in line for line in evaluations if line["step"] == results.get("step")):
        results = {}  # It is left from an earlier run in this folder.
    scored = [line for line in (*evaluations, results) if line.get("step")]
    step = max((line["step"] for line in scored), default=lines[-1]["step"] if lines else 0)
    return {key: value for line in scored if line["step"] == step for key, value in line.items()} | {"step": step}


def _show(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def _figure(key: str, scores: Line) -> str:
    if scores.get(key) is None:
        return "-"
    if key == "success_rate":
        low, high = scores["success_interval"]
        return f"{scores[key]:.0%} ({low:.0%} to {high:.0%})"
    return f"{scores[key]:.3g}"
