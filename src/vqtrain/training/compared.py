"""Reading what `vqtrain compare` is given: a run, one of its checkpoints, or an evaluation."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from vqtrain import checkpoints
from vqtrain.checkpoints import POLICY, TRAIN_CONFIG, checkpoint_folder, read_metrics, saved_steps, weights_digest
from vqtrain.config.commands import EvalConfig, TrainConfig
from vqtrain.config.parsing import SettingsReader, build
from vqtrain.config.schema import settings_of
from vqtrain.errors import UsageError
from vqtrain.evaluation import trials
from vqtrain.evaluation.rollouts import RESULTS
from vqtrain.files import read_json
from vqtrain.training.run_folder import Line


class Compared(NamedTuple):
    settings: dict[str, Any]
    scores: Line  # with their "step", which is None if an evaluation does not say
    trials: list[bool]


def read_compared(given: Path) -> Compared:
    path = checkpoints.follow_names(given)
    if path.is_file():
        return _evaluation(path)
    if (path / POLICY / TRAIN_CONFIG).is_file():
        return _checkpoint(path)
    if path.name == POLICY and (path / TRAIN_CONFIG).is_file():
        return _checkpoint(path.parent)
    if (path / TRAIN_CONFIG).is_file():
        return Compared(_train_settings(path), _latest_scores(path), trials.read_trials(path))
    if (path / RESULTS).is_file():
        return _evaluation(path / RESULTS)
    raise UsageError(
        f"{given} is not a run, a checkpoint or an evaluation: it has no {TRAIN_CONFIG} and no {RESULTS}. "
        "Name a folder that was an --output_dir."
    )


def _train_settings(folder: Path) -> dict[str, Any]:
    settings = settings_of(build(TrainConfig, SettingsReader(TrainConfig).read_file(folder / TRAIN_CONFIG)))
    return {name: value for name, value in settings.items() if name != "derived"}


def _evaluation(file: Path) -> Compared:
    results = read_json(file)
    if "n_episodes" not in results:
        raise UsageError(f"{file} holds no scores. Name an {RESULTS}, a run or a checkpoint.")
    origin = results.get("provenance", {})
    settings = {}
    if "settings" in origin:
        settings = settings_of(build(EvalConfig, SettingsReader(EvalConfig).read(origin["settings"].items())))
        del settings["output_dir"]
    return Compared(settings, results | {"step": origin.get("step", results.get("step"))}, [])


def _checkpoint(checkpoint: Path) -> Compared:
    policy = checkpoint / POLICY
    run = checkpoint.absolute().parent.parent
    step = checkpoints.step_of(policy)
    lines = [line for line in checkpoints.metrics_behind(policy) if line["step"] == step]
    if (run / RESULTS).is_file() and (results := read_json(run / RESULTS)).get("weights") == weights_digest(policy):
        lines.append(results)
    scores = {key: value for line in lines for key, value in line.items()} | {"step": step}
    is_newest = step == max(saved_steps(run), default=0)
    return Compared(_train_settings(policy), scores, trials.read_trials(run) if is_newest else [])


def _latest_scores(run: Path) -> Line:
    """The scores of the latest evaluated step, plus any that `vqtrain eval` wrote into the run for those weights."""
    lines = read_metrics(run, sys.maxsize)
    evaluations = [line for line in lines if line["step"] and "loss" not in line]
    results = read_json(run / RESULTS) if (run / RESULTS).is_file() else {}
    newest = max(saved_steps(run), default=0)
    if "weights" in results:
        results["step"] = newest if results["weights"] == weights_digest(checkpoint_folder(run, newest) / POLICY) else 0
    elif results and not any("success_rate" in line for line in evaluations if line["step"] == results.get("step")):
        results = {}  # It is left from an earlier run in this folder.
    scored = [line for line in (*evaluations, results) if line.get("step")]
    step = max((line["step"] for line in scored), default=lines[-1]["step"] if lines else 0)
    return {key: value for line in scored if line["step"] == step for key, value in line.items()} | {"step": step}
