"""`vqtrain eval`: score a saved policy in a simulator, on recorded episodes, or both."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vqtrain import console
from vqtrain.checkpoints import POSITION, TRAIN_CONFIG, step_of, weights_digest
from vqtrain.config import layers
from vqtrain.config.commands import EvalConfig
from vqtrain.config.parsing import to_plain
from vqtrain.config.schema import given_settings
from vqtrain.data.assembly import Request, load_dataset
from vqtrain.data.dataset import Dataset, Split
from vqtrain.data.findings import name_episodes
from vqtrain.data.holding_out import split_episodes
from vqtrain.demo.dataset import with_demo_written
from vqtrain.device import choose_device, world_size
from vqtrain.errors import UsageError
from vqtrain.evaluation import held_out, provenance, rollouts, verdict
from vqtrain.evaluation.environments import Environment
from vqtrain.files import dated_folder, read_json, writing_to
from vqtrain.learning.curriculum import imitated
from vqtrain.learning.feature_cache.features import needs_few_images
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
            "Say what to evaluate on: recorded episodes, with --dataset.root=DIR, or a simulator of the policy's own "
            "robot, with --env.type."
        )
    if world_size() > 1:
        raise UsageError("`vqtrain eval` runs as one process. Start it without a launcher.")
    discover(config.discover_packages_path)
    device, reason = choose_device(config.policy.device)
    folder = find_policy(config.policy.required_path)
    model = load_model(folder, **config.policy.changes).to(device)
    split = _recordings(config, model, folder) if config.dataset.is_given else None
    environment = Environment(config.env, model.features, config.eval.task, split) if config.env.type else None
    if environment:
        environment.preflight(model, config.policy.force)
    output = config.output_dir or dated_folder("eval")
    with writing_to(output):
        output.mkdir(parents=True, exist_ok=True)
    console.say(console.table([["policy", str(folder)], ["device", f"{device} ({reason})"]]))

    origin = provenance.of_an_evaluation(device, config.policy.required_path, step_of(folder), config.env)
    origin["settings"] = to_plain(config)
    results = {"weights": weights_digest(folder), "provenance": origin}
    if split:
        results |= _on_recordings(model, split)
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
    with writing_to(output):
        rollouts.write_results(output, results, episodes)
    console.say(f"Wrote {output / rollouts.RESULTS}")
    return read_json(output / rollouts.RESULTS)


def _recordings(config: EvalConfig, model: VQBeT, folder: Path) -> Split:
    chosen = with_demo_written(config.dataset)
    request = Request(chosen, model.config, config.rename_map, config.num_workers, model.features)
    dataset = load_dataset(replace(request, thins_images=needs_few_images(model.config), finds_unusual=False))
    if model.task and (unknown := dataset.tasks[len(model.features.tasks) :]):
        console.warn(f"The policy is scored without a task on those that it does not know, such as {unknown[0]!r}.")
    if config.dataset.eval_split is None:
        split = _as_in_training(dataset, folder)
    else:
        split = split_episodes(dataset, config.dataset, model.config.tells_tasks_apart)
    skips_waits = config.dataset.skip_waits
    if "skip_waits" not in given_settings(config.dataset) and (folder / TRAIN_CONFIG).exists():
        skips_waits = read_json(folder / TRAIN_CONFIG).get("dataset", {}).get("skip_waits", False)
    return imitated(split, replace(config.dataset, skip_waits=skips_waits), bool(model.config.memory_steps))


def _on_recordings(model: VQBeT, split: Split) -> dict[str, Any]:
    episodes = split.held_out or split.training
    errors = held_out.measure(model, split) or {}
    console.say(f"On {name_episodes(episodes)}: {verdict.describe(errors, per_joint=True)}")
    console.say(verdict.as_text(verdict.judge(errors)))
    return {"n_episodes": len(episodes), "held_out_episodes": episodes} | errors


def _as_in_training(dataset: Dataset, folder: Path) -> Split:
    """The episodes that the policy's run held out, if this is its data. Otherwise none, so that all are measured."""
    position = folder.parent / POSITION
    trained_on = read_json(position).get("data", {}) if position.exists() else {}
    if trained_on.get("fingerprint") != dataset.fingerprint:
        console.say(
            "Note: This is not known as the run's own data, so every episode is measured. Training episodes make the "
            "error look too low. To measure the held-out ones, name the run and repeat its --dataset flags."
        )
        return dataset.holding_out([])
    if not trained_on["held_out_episodes"]:
        console.warn("The policy was trained on all of these episodes, which makes the error look too low.")
    n_episodes = len(dataset.episodes)
    last = range(n_episodes - trained_on["held_out_episodes"], n_episodes)  # Format 1 saved only how many.
    return dataset.holding_out([list(dataset.episodes)[index] for index in trained_on.get("held_out_places", last)])
