"""Plants each cause of failure in a simulated chore, and counts how often `vqtrain check` names it.

RUN is a policy for the chore from two cameras, whose dataset is still in its place.
"""

import argparse
import contextlib
import io
import time
from collections import Counter
from pathlib import Path

import numpy as np

from vqtrain import Policy, TrainConfig, check_dataset
from vqtrain.config.commands import EnvConfig
from vqtrain.evaluation.environments import Environment
from vqtrain.recorder.folder import RecordingFolder

CAUSES = [None, "start", "scene", "slow_loop", "joint"]
ROOMS = ["cloth", "bump", "clutter", "light"]


def plant_start(arm, random: np.random.Generator, moves_the_arm: bool) -> None:
    if moves_the_arm:
        joints = arm.joints
        joints[random.choice([0, 3, 4])] += random.choice([-1, 1]) * random.uniform(20, 35)
        blocks = arm.blocks.copy()
        plate = arm.plate.copy()
        arm.start_at(joints)
        arm.blocks[:] = blocks
        arm.plate[:] = plate
    else:
        arm.blocks[0, :2] = random.uniform([0.14, 0.06], [0.3, 0.2]) if random.random() < 0.5 else (0.33, -0.12)
    arm.drive(arm.joints)


def run_episode(policy: Policy, task: str, cause: str | None, seed: int, seconds: float) -> None:
    random = np.random.default_rng([seed, 2])
    room = ROOMS[seed % len(ROOMS)] if cause == "scene" else "home"
    config = EnvConfig(type="so101", task=task, room=room, kwargs={"effects": False})
    environment = Environment(config, policy._model.features)
    faulty = random.choice([0, 1, 2, 3, 5])
    # A stuck joint, a weak one, or one that is out of calibration.
    share, offset = [(0, 0), (0.1, 0), (1, 8)][seed % 3]
    steps_per_action = random.choice([2, 3]) if cause == "slow_loop" else 1
    with environment.make() as env:
        observation = env.reset(seed=seed)[0]
        arm = env.unwrapped
        if cause == "start":
            plant_start(arm, random, moves_the_arm=seed % 2 == 0)
            observation = arm.observe()
        policy.reset(seed=seed)
        began = time.perf_counter()
        for step in range(round(seconds * policy.fps / steps_per_action)):
            if cause == "slow_loop":
                time.sleep(max(0, began + step * steps_per_action / policy.fps - time.perf_counter()))
            action = policy.select_action(environment.observe(observation))
            if cause == "joint":
                action[faulty] = arm.joints[faulty] + share * (action[faulty] - arm.joints[faulty]) + offset
            # Drawing every image would make the simulator itself a slow loop.
            arm.is_watched = policy.needs_images
            for _ in range(steps_per_action):
                observation, _, is_over, _, _ = env.step(action)
            if is_over:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--task", default="stack")
    parser.add_argument("--folder", type=Path, default=Path("outputs/diagnosis"))
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=200_000)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    print("| Planted | Named first |\n|---|---|")
    for cause in CAUSES:
        recording = options.folder / str(cause)
        if not recording.exists():
            policy = Policy.from_pretrained(options.run, "cpu", record=recording, limit_rate=False, force=True)
            for seed in range(options.first_seed, options.first_seed + options.episodes):
                run_episode(policy, options.task, cause, seed, options.seconds)
            policy.close()
            # Every episode is diagnosed, also if the policy coped with what was planted.
            folder = RecordingFolder(recording)
            for episode in folder.listed():
                folder.set_outcome(episode.started, False)
        flags = {"dataset": {"root": recording}, "policy": {"path": options.run}}
        with contextlib.redirect_stdout(io.StringIO()):
            found = check_dataset(TrainConfig.load(**flags, output_dir=options.folder / f"check of {cause}"))
        named = Counter(diagnosis["cause"] for diagnosis in found["diagnoses"])
        print(f"| {cause} | {', '.join(f'{kind}: {n}' for kind, n in named.most_common())} |", flush=True)


if __name__ == "__main__":
    main()
