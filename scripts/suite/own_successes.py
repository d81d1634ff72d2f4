"""Whether a policy gains from training on its own successful episodes, in a simulated chore.

It records RUN in the simulator, and marks the successes as demonstrations in a copy. It then fine-tunes on those
and the run's own data. As a control, it fine-tunes for as many steps on the run's own data alone.
"""

import argparse
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq

from vqtrain import Policy, TrainConfig, evaluate, train
from vqtrain.config.commands import EnvConfig
from vqtrain.evaluation.environments import Environment
from vqtrain.recorder.folder import RecordingFolder

FIRST_RECORDED_SEED = 50_000
SECONDS_AFTER_SUCCESS = 1


def succeeds(policy: Policy, environment: Environment, seed: int) -> bool:
    with environment.make() as env:
        observation = env.reset(seed=seed)[0]
        policy.reset(seed=seed)
        is_over = is_cut_off = False
        while not (is_over or is_cut_off):
            observation, _, is_over, is_cut_off, info = env.step(policy.select_action(environment.observe(observation)))
        for _ in range(round(SECONDS_AFTER_SUCCESS * policy.fps)):
            observation = env.step(policy.select_action(environment.observe(observation)))[0]
    return info["is_success"]


def record(run: Path, env: dict, n_episodes: int, folder: Path) -> int:
    policy = Policy.from_pretrained(run, "cpu", record=folder, limit_rate=False, force=True)
    environment = Environment(EnvConfig(**env), policy._model.features)
    outcomes = [succeeds(policy, environment, FIRST_RECORDED_SEED + n) for n in range(n_episodes)]
    policy.close()
    recording = RecordingFolder(folder)
    for episode, outcome in zip(recording.listed(), outcomes, strict=True):
        recording.set_outcome(episode.started, outcome)
    return sum(outcomes)


def as_demonstrations(recording: Path, copy: Path) -> Path:
    """Without the mark of a policy, the failures are still left out."""
    for table in shutil.copytree(recording, copy).glob("data/*/*.parquet"):
        pq.write_table(pq.read_table(table).drop_columns("intervention"), table)
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("task")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recorded", type=int, default=40)
    parser.add_argument("--scored", type=int, default=100)
    options = parser.parse_args()
    run, folder = options.run, options.folder
    env = {"type": "so101", "task": options.task, "room": "home", "kwargs": {"effects": False}}
    n_successes = record(run, env, options.recorded, folder / "recording")
    own = json.loads((run / "train_config.json").read_text())["dataset"]["root"]

    def fine_tuned(name: str, roots: list, **flags: int) -> Path:
        flags |= {"eval_steps": 0, "output_dir": folder / name}
        return train(TrainConfig.load(policy={"path": run}, dataset={"root": roots}, **flags))

    runs = {"before": run}
    runs["with its successes"] = fine_tuned("with", [own, as_demonstrations(folder / "recording", folder / "copy")])
    steps = json.loads((runs["with its successes"] / "train_config.json").read_text())["steps"]
    runs["as many steps without them"] = fine_tuned("without", [own], steps=steps)
    rollouts = {"n_episodes": options.scored, "n_videos": 0}
    rates = {
        name: evaluate(path, env=env, eval=rollouts, seed=100_000, output_dir=folder / "scores" / name)["success_rate"]
        for name, path in runs.items()
    }
    print(f"{options.task}, {n_successes} successes:", ", ".join(f"{name} {rate:.0%}" for name, rate in rates.items()))


if __name__ == "__main__":
    main()
