"""Reading what `vqtrain compare` is given: a run, one of its checkpoints, an evaluation, or any other policy."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from vqtrain import checkpoints
from vqtrain.checkpoints import (
    CONFIG,
    POLICY,
    TRAIN_CONFIG,
    checkpoint_folder,
    read_metrics,
    saved_steps,
    weights_digest,
)
from vqtrain.config.commands import EvalConfig, TrainConfig
from vqtrain.config.parsing import SettingsReader, build
from vqtrain.config.schema import settings_of
from vqtrain.errors import UsageError
from vqtrain.evaluation.rollouts import RESULTS
from vqtrain.evaluation.tally import Tally
from vqtrain.evaluation.trials import read_trials
from vqtrain.files import read_json
from vqtrain.training.run_folder import Line


class Compared(NamedTuple):
    settings: dict[str, Any]
    scores: Line  # with their "step", which is None if an evaluation does not say
    trials: list[bool]


def read_compared(given: Path) -> Compared:
    path = checkpoints.follow_names(given)
    if path.is_file() and path.suffix == ".json":
        return _evaluation(path)
    if _has_our_settings(path / POLICY):
        return _checkpoint(path)
    if path.name == POLICY and _has_our_settings(path):
        return _checkpoint(path.parent)
    if _has_our_settings(path) and not (path / CONFIG).exists():
        return Compared(_train_settings(path), _latest_scores(path), read_trials(path))
    if (path / RESULTS).is_file():
        return _evaluation(path / RESULTS)._replace(trials=read_trials(path))
    tally = Tally.of(given)
    if tally.weights or tally.path.exists() or (path / CONFIG).is_file():
        return Compared({}, {"step": tally.step or None}, tally.outcomes())
    raise UsageError(
        f"{given} is not a run, a checkpoint, an evaluation or a policy, and it has no trials. "
        "Name a folder that was an --output_dir, or a name that you gave to `vqtrain trials`."
    )


def _has_our_settings(folder: Path) -> bool:
    """LeRobot saves a file of the same name for every kind of policy."""
    if not (folder / TRAIN_CONFIG).is_file():
        return False
    policy = read_json(folder / TRAIN_CONFIG).get("policy")
    return isinstance(policy, dict) and policy.get("type", "vqbet") in ("vqbet", "vqtrain")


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
    return Compared(_train_settings(policy), scores, read_trials(checkpoint))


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
