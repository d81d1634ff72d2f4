"""Train LeRobot's ACT or VQ-BeT on a row's data for a given time, and score it as the suite would.

Run it with the Python of `make with-lerobot`. The policy keeps LeRobot's defaults, except where those assume a long run
or PushT's small images. It starts from the same ImageNet weights as vqtrain, and also gets one core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lerobot_v3
import numpy as np
import torch
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from rows import ROWS
from run import course_flags, on_one_core
from safetensors.torch import load_file
from torchvision.models import ResNet18_Weights

from vqtrain import hub
from vqtrain.config import layers
from vqtrain.config.commands import EvalConfig
from vqtrain.config.parsing import split_flags
from vqtrain.evaluation.environments import Environment
from vqtrain.policy.frozen_backbone import HUB_ID
from vqtrain.policy.weights import load_model

# Two short runs give the time of a step, and that of the start.
PROBE_STEPS = (5, 20)
SPARE_TIME = 1.25
# LeRobot's own share: 20,000 of 100,000 steps.
TOKENIZER_SHARE = 0.2
WARMUP_SHARE = 0.05
CROP_SHARE = 7 / 8


def provide_weights(torch_home: Path) -> None:
    weights = load_file(hub.download_file(HUB_ID, "model.safetensors"))
    name = Path(ResNet18_Weights.IMAGENET1K_V1.url).name
    torch.save(weights, lerobot_v3.with_parent(torch_home / "hub/checkpoints" / name))


def vqbet_flags(root: Path, n_steps: int) -> list[str]:
    """LeRobot's VQ-BeT takes exactly one camera, so it gets the first. Its default crop is 84 pixels of any image."""
    features = json.loads((root / "meta/info.json").read_text())["features"]
    camera = next(key for key, feature in features.items() if feature["dtype"] == "video")
    height, width, _ = features[camera]["shape"]
    inputs = {
        camera: {"type": "VISUAL", "shape": [3, height, width]},
        "observation.state": {"type": "STATE", "shape": features["observation.state"]["shape"]},
    }
    return [
        f"--policy.input_features={json.dumps(inputs)}",
        f"--policy.crop_shape={[int(CROP_SHARE * height), int(CROP_SHARE * width)]}",
        f"--policy.n_vqvae_training_steps={round(TOKENIZER_SHARE * n_steps)}",
        f"--policy.scheduler_warmup_steps={round(WARMUP_SHARE * n_steps)}",
    ]


def train(kind: str, root: Path, n_steps: int, scratch: Path) -> tuple[Path, float]:
    """The policy's folder, and the seconds that the command took."""
    run = Path(tempfile.mkdtemp(dir=scratch), "run")
    command = [str(Path(sys.executable).with_name("lerobot-train")), f"--policy.type={kind}", f"--output_dir={run}"]
    command += ["--dataset.repo_id=local/data", f"--dataset.root={root}", f"--steps={n_steps}", "--num_workers=0"]
    command += ["--policy.device=cpu", "--policy.push_to_hub=false"]
    if kind == "vqbet":
        command += vqbet_flags(root, n_steps)
    began = time.monotonic()
    done = subprocess.run(command, env=on_one_core(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return run / "checkpoints/last/pretrained_model", time.monotonic() - began


def steps_within(seconds: float, kind: str, root: Path, scratch: Path) -> int:
    few, more = PROBE_STEPS
    short, longer = (train(kind, root, n_steps, scratch)[1] for n_steps in PROBE_STEPS)
    return few + round((seconds - short) / (longer - short) * (more - few))


def as_tensor(values: np.ndarray) -> torch.Tensor:
    tensor = torch.tensor(np.ascontiguousarray(values))
    return tensor.permute(2, 0, 1) / 255 if tensor.ndim == 3 else tensor.float()


@torch.no_grad()
def success_rate(kind: str, folder: Path, environment: Environment, seeds: range) -> float:
    policy = get_policy_class(kind).from_pretrained(folder)
    before, after = make_pre_post_processors(policy.config, pretrained_path=folder)
    n_successes = 0
    for seed in seeds:
        torch.manual_seed(seed)
        policy.reset()
        with environment.make() as env:
            observation = env.reset(seed=seed)[0]
            for step in range(1, env.spec.max_episode_steps + 1):
                seen = environment.observe(observation)
                inputs = before({key: as_tensor(seen[key]) for key in policy.config.input_features})
                action = after(policy.select_action(inputs))[0].numpy()
                # ACT looks once for each chunk, and drawing takes most of a simulator's time.
                env.unwrapped.is_watched = kind != "act" or step % policy.config.n_action_steps == 0
                observation, _, has_ended, _, info = env.step(action.clip(env.action_space.low, env.action_space.high))
                if info["is_success"] or has_ended:
                    break
        n_successes += bool(info["is_success"])
    return n_successes / len(seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["act", "vqbet"])
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("run", type=Path, help="the suite's run of that row, which gives the data and the time")
    parser.add_argument("--course", type=Path, help="as for the suite")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=100_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    roots = json.loads((options.run / "train_config.json").read_text())["dataset"]["root"]
    source = Path(roots[0] if isinstance(roots, list) else roots)
    seconds = 60 * json.loads((options.run / "minutes.json").read_text())
    [trial] = ROWS[options.row].trials[""]
    flags = [*trial, *course_flags(trial, options.course), *["--env.room=home"] * ROWS[options.row].has_scenes]
    features = load_model(options.run).features
    environment = Environment(layers.load(EvalConfig, None, split_flags(flags)).env, features)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        provide_weights(scratch)
        os.environ.update(TORCH_HOME=name, HF_DATASETS_CACHE=name)
        root = source
        if json.loads((source / "meta/info.json").read_text()).get("codebase_version") != "v3.0":
            root = scratch / "data"
            lerobot_v3.convert(source, root)
        n_steps = steps_within(SPARE_TIME * seconds, options.kind, root, scratch)
        folder, taken = train(options.kind, root, n_steps, scratch)
        while taken < seconds:  # The estimate is rough, and LeRobot must not get less time.
            n_steps = round(SPARE_TIME * n_steps * seconds / taken)
            folder, taken = train(options.kind, root, n_steps, scratch)
        print(
            f"{options.kind}: {n_steps} steps in {taken / 60:.1f} minutes. vqtrain took {seconds / 60:.1f}.", flush=True
        )
        seeds = range(options.first_seed, options.first_seed + options.episodes)
        print(f"Success: {success_rate(options.kind, folder, environment, seeds):.0%} of {len(seeds)} episodes")


if __name__ == "__main__":
    main()
