"""The baseline for rows without cameras: a plain MLP, trained and scored. It takes the flags of `vqtrain eval`.

Three hidden layers map the newest state to the next 16 actions, under a squared error. All 16 are executed.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vqtrain.config import layers
from vqtrain.config.commands import EvalConfig
from vqtrain.config.features import Features
from vqtrain.config.parsing import split_flags
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.assembly import Request, load_dataset
from vqtrain.data.dataset import Dataset
from vqtrain.evaluation.environments import Environment

CHUNK, WIDTH, STEPS, BATCH, RATE = 16, 256, 4000, 128, 2e-3


class MLP(nn.Module):
    def __init__(self, dataset: Dataset) -> None:
        super().__init__()
        self.state_mean, self.state_std = map(torch.tensor, (dataset.state.mean(0), dataset.state.std(0) + 1e-6))
        self.action_mean, self.action_std = map(torch.tensor, (dataset.actions.mean(0), dataset.actions.std(0) + 1e-6))
        self.layers = nn.Sequential(
            nn.Linear(len(self.state_mean), WIDTH),
            nn.GELU(),
            nn.Linear(WIDTH, WIDTH),
            nn.GELU(),
            nn.Linear(WIDTH, WIDTH),
            nn.GELU(),
            nn.Linear(WIDTH, CHUNK * len(self.action_mean)),
        )

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        scaled = self.layers((state - self.state_mean) / self.state_std).unflatten(-1, (CHUNK, -1))
        return scaled * self.action_std + self.action_mean


def train(dataset: Dataset, seed: int) -> MLP:
    torch.manual_seed(seed)
    model = MLP(dataset)
    window = PolicyConfig(n_obs_steps=1, action_chunk_size=CHUNK)
    observation, chunks, _ = dataset.windows(np.arange(len(dataset.actions)), window, with_images=False)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=STEPS, pct_start=0.05)
    for rows in torch.randint(len(chunks), (STEPS, BATCH)):
        errors = (model(observation.state[rows, 0]) - chunks[rows]) / model.action_std
        errors.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@torch.no_grad()
def succeeds(model: MLP, dataset: Dataset, environment: Environment, seed: int) -> bool:
    with environment.make() as env:
        observation = env.reset(seed=seed)[0]
        while True:
            seen = environment.observe(observation)
            state = np.concatenate([seen[vector.key] for vector in dataset.state_vectors], dtype=np.float32)
            for action in model(torch.from_numpy(dataset.space.encode_state(state))).numpy():
                bounded = action.clip(env.action_space.low, env.action_space.high)
                observation, _, terminated, truncated, info = env.step(bounded)
                if info["is_success"] or terminated or truncated:
                    return bool(info["is_success"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--training_seed", type=int, default=1)
    options, flags = parser.parse_known_args()
    config = layers.load(EvalConfig, None, split_flags(flags))
    dataset = load_dataset(Request(config.dataset, PolicyConfig(), {}, finds_unusual=False))
    anchors = [None] * dataset.actions.shape[1]
    environment = Environment(config.env, Features(dataset.state_vectors, [], dataset.action_vectors, anchors, None))
    model = train(dataset, options.training_seed)
    seeds = range(config.seed, config.seed + config.eval.n_episodes)
    rate = float(np.mean([succeeds(model, dataset, environment, seed) for seed in seeds]))
    print(f"success rate {rate:.1%}")
    if config.output_dir:
        config.output_dir.mkdir(parents=True, exist_ok=True)
        Path(config.output_dir, "eval.json").write_text(json.dumps({"success_rate": rate}))


if __name__ == "__main__":
    main()
