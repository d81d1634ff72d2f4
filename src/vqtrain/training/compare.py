"""`vqtrain compare`: the settings in which runs differ, and their scores side by side."""

import json
import sys
from pathlib import Path
from typing import Any

from vqtrain import console
from vqtrain.checkpoints import TRAIN_CONFIG
from vqtrain.config.commands import TrainConfig
from vqtrain.config.parsing import SettingsReader, build
from vqtrain.config.schema import settings_of
from vqtrain.errors import UsageError
from vqtrain.evaluation import rollouts, verdict
from vqtrain.files import read_json
from vqtrain.training.run_folder import Line, read_metrics

_SCORES = {"success_rate": "success rate", "mean_max_reward": "mean max reward"} | verdict.LABELS


def compare(runs: list[Path]) -> str:
    if len(runs) < 2:
        raise UsageError("Name two runs or more: vqtrain compare RUN RUN...")
    settings, scores = [_settings(run) for run in runs], [_scores(run) for run in runs]
    names = [str(run) for run in runs]
    differing = [
        [f"--{name}", *(_show(own[name]) for own in settings)]
        for name, value in settings[0].items()
        if any(own[name] != value for own in settings)
    ]
    rows = [["setting", *names], *(differing or [["(all are the same)", *[""] * len(runs)]])]
    rows += [[""] * len(rows[0]), ["score", *names], ["step", *(f"{own['step']:,}" for own in scores)]]
    for key, label in _SCORES.items():
        if any(own.get(key) is not None for own in scores):
            rows.append([label, *(_figure(key, own) for own in scores)])
    text = console.table(rows)
    if any(name.startswith(("--dataset.", "--policy.action_chunk_size")) for name, *_ in differing):
        text += "\nErrors are comparable only on the same held-out episodes, and over chunks of the same length."
    return text


def _settings(run: Path) -> dict[str, Any]:
    if not (run / TRAIN_CONFIG).is_file():
        raise UsageError(f"{run} is not a run: it has no {TRAIN_CONFIG}. Name the folder that was its --output_dir.")
    return settings_of(build(TrainConfig, SettingsReader(TrainConfig).read_file(run / TRAIN_CONFIG)))


def _scores(run: Path) -> Line:
    """The newest of each figure, with those of a `vqtrain eval` that wrote into the run."""
    lines = read_metrics(run, sys.maxsize)
    scores = {key: value for line in lines if line["step"] and "loss" not in line for key, value in line.items()}
    scores |= read_json(run / rollouts.RESULTS) if (run / rollouts.RESULTS).is_file() else {}
    return scores | {"step": lines[-1]["step"] if lines else 0}


def _show(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def _figure(key: str, scores: Line) -> str:
    if scores.get(key) is None:
        return "-"
    if key == "success_rate":
        low, high = scores["success_interval"]
        return f"{scores[key]:.0%} ({low:.0%} to {high:.0%})"
    return f"{scores[key]:.3g}"
