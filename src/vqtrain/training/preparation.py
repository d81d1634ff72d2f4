"""All that is read, built and checked before step 1."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.anchors import choose_anchors
from vqtrain.data.dataset import Dataset, Windows
from vqtrain.data.findings import brief
from vqtrain.data.loading import Request
from vqtrain.demo.dataset import with_demo_written
from vqtrain.errors import UsageError, first_line
from vqtrain.formats.loading import load_policy
from vqtrain.formats.native import SavedPolicy
from vqtrain.policy.losses import TokenizerLoss, TransformerLoss
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_pretrained_backbones, restore
from vqtrain.training.batches import Batches, map_tensors
from vqtrain.training.resume import check_architecture

_MOST_VALUES_FOR_STATISTICS = 2_000_000


@dataclass
class Data:
    dataset: Dataset
    training: list[int]
    held_out: list[int]

    @classmethod
    def split(cls, dataset: Dataset, config: TrainConfig) -> "Data":
        data = cls(dataset, *dataset.split(config.dataset.eval_split))
        if config.eval_steps and not data.held_out:
            raise UsageError(
                "--eval_steps needs held-out episodes. Raise --dataset.eval_split, or pass --eval_steps=0."
            )
        return data

    @property
    def rows(self) -> NDArray[np.int64]:
        return self.dataset.rows_of(self.training)

    def identity(self) -> dict[str, Any]:
        dataset = self.dataset
        return {
            "features": [
                item.key for group in (dataset.state_vectors, dataset.cameras, dataset.action_vectors) for item in group
            ],
            "episodes": len(dataset.episodes),
            "held_out_episodes": len(self.held_out),
            "frames": len(dataset.actions),
            "fingerprint": dataset.fingerprint(),
        }


def starting_policy(config: TrainConfig) -> SavedPolicy | None:
    """The policy to fine-tune, if there is one."""
    if not config.policy.path:
        return None
    saved = load_policy(config.policy.path)
    check_architecture(saved.config, config.policy, "Drop those flags, or drop --policy.path to train afresh.")
    return saved


def data_request(config: TrainConfig, start: SavedPolicy | None) -> Request:
    required = start.features if start else None
    return Request(with_demo_written(config.dataset), config.policy, config.rename_map, config.num_workers, required)


def new_model(config: TrainConfig, data: Data, start: SavedPolicy | None) -> VQBeT:
    """A model for step 0, on the CPU, so that its weights do not depend on the device."""
    dataset, rows = data.dataset, data.rows
    anchors = start.features.anchors if start else choose_anchors(config.policy, dataset, rows)
    features = Features(dataset.state_vectors, dataset.cameras, dataset.action_vectors, anchors, dataset.fps)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        fresh = VQBeT(config.policy, features)
    model = restore(dataclasses.replace(start, config=config.policy, features=features)) if start else fresh
    actions = torch.from_numpy(dataset.actions[rows])
    model.targets.lowest.copy_(actions.amin(dim=0))
    model.targets.highest.copy_(actions.amax(dim=0))
    windows = _sampled_windows(dataset, rows, config.policy)
    window_state, window_actions = torch.from_numpy(windows.state), torch.from_numpy(windows.actions)
    if not start:
        load_pretrained_backbones(model)
        model.state.fit(torch.from_numpy(dataset.state[rows]), window_state)
    if config.policy.n_vqvae_training_steps:
        model.tokenizer.load_state_dict(fresh.tokenizer.state_dict())
        targets = model.targets
        targets.scaler.fit(targets.unscaled(window_actions, window_state) if targets.any_relative else actions)
    return model


def _sampled_windows(dataset: Dataset, rows: NDArray[np.int64], config: PolicyConfig) -> Windows:
    values_per_row = len(config.query_steps) * config.action_chunk_size * dataset.actions.shape[1]
    values_per_row += config.n_obs_steps * dataset.state.shape[1]
    sampled = rows[:: len(rows) * values_per_row // _MOST_VALUES_FOR_STATISTICS + 1]
    # With each column's extremes, or one that rarely changes could pass for constant.
    tables = (dataset.actions[rows], dataset.state[rows])
    extremes = rows[np.concatenate([find(table, axis=0) for table in tables for find in (np.argmin, np.argmax)])]
    return dataset.windows(np.union1d(sampled, extremes), config, False)


def rehearse(model: VQBeT, batches: Batches, precision: str) -> None:
    """Run two samples through both phases of a copy, so that phase 2 cannot fail hours from now."""
    batch = batches.to_device(map_tensors(batches.on_host(0, 0, observes=True)[0], lambda tensor: tensor[:2]))
    double = copy.deepcopy(model).train()
    try:
        for loss in (TokenizerLoss(double), TransformerLoss(double)):
            with torch.autocast(batches.device.type, torch.bfloat16, enabled=precision == "bf16"):
                value = loss(batch).loss
            value.backward()
    except (ValueError, NotImplementedError) as error:
        raise UsageError(
            f"The model cannot train with these settings: {first_line(error)}. "
            "Try a larger --batch_size or --policy.image_size, or another --policy.device."
        ) from error


def describe(data: Data, features: Features) -> list[list[str]]:
    """Rows for a table of what the policy will learn from."""
    dataset = data.dataset
    size = f"{console.count(len(dataset.episodes), 'episode')}, {len(dataset.actions):,} frames at {dataset.fps:g} fps"
    rows = [["data", f"{dataset.name}: {size}"], ["held out", brief(data.held_out) if data.held_out else "nothing"]]
    for camera in features.cameras:
        sizes = zip(("", "resized to ", "cropped to "), (camera.recorded, camera.resized, camera.cropped), strict=True)
        steps = {size: f"{verb}{size[0]}x{size[1]}" for verb, size in reversed(list(sizes))}
        rows.append(["camera", f"{camera.key}: {', '.join(reversed(steps.values()))}"])
    for title, vectors in (("state", features.states), ("action", features.actions)):
        rows.append([title, ", ".join(f"{vector.key} ({vector.width})" for vector in vectors) or "none"])
    pairs = [
        name if name == features.state_names[anchor] else f"{name} to {features.state_names[anchor]}"
        for name, anchor in zip(features.action_names, features.anchors, strict=True)
        if anchor is not None
    ]
    rows.append(
        ["relative", f"to the state: {', '.join(pairs)}" if pairs else "no action column is relative to the state"]
    )
    return rows
