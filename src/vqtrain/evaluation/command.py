"""`vqtrain eval`: score a saved policy in a simulator, on recorded episodes, or both."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from vqtrain import console
from vqtrain.checkpoints import TRAIN_CONFIG, step_of, weights_digest
from vqtrain.config import layers
from vqtrain.config.commands import EvalConfig
from vqtrain.config.parsing import to_plain
from vqtrain.config.schema import given_settings
from vqtrain.data.dataset import Split
from vqtrain.data.findings import name_episodes
from vqtrain.data.holding_out import split_episodes
from vqtrain.device import choose_device, world_size
from vqtrain.errors import UsageError
from vqtrain.evaluation import held_out, provenance, rollouts, scores, verdict
from vqtrain.evaluation.environments import Environment
from vqtrain.evaluation.policy_data import Surveyed, find_training_data, saved_config, split_as_in_training
from vqtrain.evaluation.scores import Scores
from vqtrain.files import dated_folder, read_json, writing_to
from vqtrain.learning.curriculum import imitated
from vqtrain.learning.defaults import default_steps
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_model
from vqtrain.policy_io.lookup import find_policy
from vqtrain.registry import discover
from vqtrain.runtime.runner import Options


def evaluate(path_or_hub_id: str | Path, /, **flags: Any) -> dict[str, Any]:
    """Do what `vqtrain eval` does, and return eval.json's content. `flags` are the command's; a group is a dict."""
    return run_evaluation(layers.load(EvalConfig, None, [*flags.items(), ("policy.path", path_or_hub_id)]))


def run_evaluation(config: EvalConfig) -> dict[str, Any]:
    if not (config.env.type or config.dataset.is_given):
        raise UsageError(
            "There is nothing to evaluate on. Pass --dataset.root=DIR for recorded episodes, or --env.type for a "
            "simulator of the policy's own robot."
        )
    if world_size() > 1:
        raise UsageError("`vqtrain eval` runs as one process. Start it without a launcher.")
    discover(config.discover_packages_path)
    device, reason = choose_device(config.policy.device)
    folder = find_policy(config.policy.required_path)
    model = load_model(folder, **config.policy.changes).to(device)
    split = _recordings(config, model, folder) if config.dataset.is_given else None
    environment = Environment(config.env, model.features, config.eval, split) if config.env.type else None
    if environment:
        environment.preflight(model, config.policy.force)
    output = config.output_dir or dated_folder("eval")
    with writing_to(output):
        output.mkdir(parents=True, exist_ok=True)
    console.say(console.table([["policy", str(folder)], ["device", f"{device} ({reason})"]]))

    origin = provenance.of_an_evaluation(device, config.policy.required_path, step_of(folder), config.env)
    origin["settings"] = to_plain(config)
    results: dict[str, Any] = {"weights": weights_digest(folder), "provenance": origin}
    if split:
        scored = split.held_out or split.training
        results |= {"n_episodes": len(scored), "held_out_episodes": scored, **_on_recordings(model, split, folder)}
    episodes = []
    policy = config.policy
    options = Options(delay=config.eval.planning_delay, force=policy.force, hold_still=policy.hold_still)
    if environment:
        with console.progress("Rolling out", config.eval.n_episodes) as show:
            groups = rollouts.seed_groups(config.seed, config.eval.n_episodes)
            filmed = range(config.seed, config.seed + config.eval.n_videos)
            episodes = rollouts.roll_out(model, environment, groups, filmed, show=show, options=options)
        results |= rollouts.score(episodes)
        console.say(rollouts.describe(results))
    if split:
        found = cast(Scores, results)
        judged = verdict.judge(found)
        results["verdict"] = judged.level
        console.say(f"\n{judged.as_text()}\n\n{scores.as_text(found)}\n")
    with writing_to(output):
        rollouts.write_results(output, results, episodes)
    console.say(f"Wrote {output / rollouts.RESULTS}")
    return read_json(output / rollouts.RESULTS)


def _recordings(config: EvalConfig, model: VQBeT, folder: Path) -> Split:
    named = Surveyed.of(model, config.dataset, config.rename_map, config.num_workers)
    if model.task and (unknown := named.dataset.tasks[len(model.features.tasks) :]):
        console.warn(
            f"The policy does not know some of the tasks, such as {unknown[0]!r}. Those episodes are scored without a "
            "task."
        )
    if config.dataset.eval_split is None:
        split = _beside_its_training_data(model, folder, named)
    else:
        split = split_episodes(named.load(), config.dataset, model.config.tells_tasks_apart)
    skips_waits = config.dataset.skip_waits
    if "skip_waits" not in given_settings(config.dataset) and (folder / TRAIN_CONFIG).exists():
        skips_waits = read_json(folder / TRAIN_CONFIG).get("dataset", {}).get("skip_waits", False)
    return imitated(split, replace(config.dataset, skip_waits=skips_waits), bool(model.config.memory_steps))


def _beside_its_training_data(model: VQBeT, folder: Path, named: Surveyed) -> Split:
    """Episodes of the run's own data are scored within all of it, so that the scores do not depend on their naming."""
    own = find_training_data(model, folder, named)
    digests = set(named.dataset.digests.values())
    if own is None or not digests <= set(own.dataset.digests.values()):
        console.say(
            "Note: vqtrain does not recognize this as the run's own data, so every episode is measured. Any training "
            "episodes make the error look too low. To measure only held-out episodes, name the run and repeat its "
            "--dataset flags."
        )
        return named.load().holding_out([])
    split = split_as_in_training(own.load(), folder)
    chosen = split.held_out
    if len(named.dataset.episodes) < len(own.dataset.episodes):
        chosen = [episode for episode, digest in own.dataset.digests.items() if digest in digests]
    if not chosen or set(chosen) - set(split.held_out):
        how_many = "some" if set(chosen) & set(split.held_out) else "all"
        console.warn(f"The policy was trained on {how_many} of these episodes, which makes the error look too low.")
    return replace(split, held_out=chosen)


def _on_recordings(model: VQBeT, split: Split, folder: Path) -> Scores:
    found = held_out.measure(model, split) or {}
    saved = saved_config(folder)
    if saved and not saved.policy.path and (step := step_of(folder)):
        found["share_of_default_steps"] = saved.steps / default_steps(split)
        found["share_trained"] = step / saved.steps
    console.say(f"On {name_episodes(split.held_out or split.training)}: {scores.headline(found)}")
    return found
