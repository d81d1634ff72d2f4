"""Starting a model of another shape, or for another robot, from the parts of a saved policy that fit."""

import dataclasses
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vqtrain.config.commands import TrainConfig
from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.dataset import Split
from vqtrain.policy.model import VQBeT
from vqtrain.policy_io.native import SavedPolicy
from vqtrain.training.resume import architecture_changes

_TOKENIZER_SETTINGS = (
    "action_chunk_size",
    "vqvae_n_layers",
    "vqvae_n_embed",
    "vqvae_embedding_dim",
    "vqvae_enc_hidden_dim",
    "normalization_mapping",
)
# Columns whose ranges differ by more than this factor are assumed to be in different units.
_SAME_UNITS = 3
_RATE_TOLERANCE = 0.1
# By the first word of a weight's name. The scales of the actions belong to the tokenizer.
_PARTS = {
    "tokenizer": "tokenizer",
    "targets": "tokenizer",
    "state": "state scales",
    "tokens": "input layers",
    "task": "task vectors",
    "transformer": "transformer",
    "code_head": "code head",
    "offset_head": "action head",
    "history": "memory",
    "history_embedding": "memory",
    "waypoints": "waypoint estimators",
    "loss_terms": "auxiliary heads",
}


class Reuse(NamedTuple):
    """The parts of the model, in words. One that is partly loaded is in both lists."""

    loaded: list[str]
    new: list[str]


def takes_parts(config: TrainConfig, saved: SavedPolicy) -> bool:
    """Whether the run asks for a different model than the saved one, so that it is not a plain fine-tune."""
    if not config.policy.strict or saved.trained == "tokenizer":
        return True
    # A fine-tune may begin to take tasks.
    if architecture_changes(dataclasses.replace(saved.config, use_tasks=config.policy.use_tasks), config.policy):
        return True
    features = saved.features.without_goals
    chosen = config.dataset
    return any(
        keys is not None and {config.rename_map.get(key, key) for key in keys} != {one.key for one in known}
        for keys, known in (
            (chosen.camera_keys, features.cameras),
            (chosen.state_keys, features.states),
            (chosen.action_keys, features.actions),
        )
    )


def _has_same_units(values: np.ndarray, lowest: list[float], highest: list[float]) -> bool:
    """Unknown or empty ranges say nothing."""
    ranges = np.stack([np.ptp(values, axis=0), np.subtract(highest, lowest)])
    ranges = ranges[:, (np.isfinite(ranges) & (ranges > 0)).all(axis=0)]
    return bool((ranges.max(axis=0) <= _SAME_UNITS * ranges.min(axis=0)).all())


def tokenizer_fits(saved: SavedPolicy, policy: PolicyConfig, features: Features, split: Split) -> bool:
    """Whether its codes mean the same moves in this data."""
    known = saved.features
    if any(getattr(saved.config, name) != getattr(policy, name) for name in _TOKENIZER_SETTINGS):
        return False
    if known.actions != features.actions or known.anchors != features.anchors:
        return False
    if known.summed_actions != features.summed_actions:
        return False
    if known.fps and abs(split.dataset.fps / known.fps - 1) > _RATE_TOLERANCE:
        return False
    if known.space.rotations != features.space.rotations:
        return False
    lowest = saved.weights["targets.lowest"].tolist()
    highest = saved.weights["targets.highest"].tolist()
    return _has_same_units(split.dataset.actions[split.training_timesteps], lowest, highest)


def state_scales_fit(saved: SavedPolicy, model: VQBeT, split: Split) -> bool:
    known = saved.features
    settings = ("relative_states", "state_movement", "normalization_mapping")
    if known.states != model.features.states:
        return False
    if any(getattr(saved.config, name) != getattr(model.config, name) for name in settings):
        return False
    states = split.dataset.state[split.training_timesteps]
    return not known.demonstrated or _has_same_units(states, known.demonstrated.lowest, known.demonstrated.highest)


def camera_sources(saved: SavedPolicy, model: VQBeT) -> dict[int, int]:
    """For each camera, the saved camera to start from, if any: one with the same name, or else the same mount."""
    if saved.config.vision_backbone != model.config.vision_backbone:
        return {}
    sources = {}
    for index, camera in enumerate(model.features.cameras):
        known = list(enumerate(saved.features.cameras))
        alike = [n for n, other in known if other.key == camera.key]
        alike += [n for n, other in known if other.mount == camera.mount]
        if alike:
            sources[index] = alike[0]
    return sources


def load_parts(model: VQBeT, saved: SavedPolicy, keeps_tokenizer: bool, keeps_state_scales: bool) -> Reuse:
    """Load each layer whose shapes fit, unless its meaning has changed."""
    cameras = camera_sources(saved, model)
    has_same_tasks = saved.features.tasks == model.features.tasks
    is_refused = {
        "tokenizer": not keeps_tokenizer,
        "code head": not keeps_tokenizer,
        "action head": not keeps_tokenizer,
        "state scales": not keeps_state_scales,
        "task vectors": not has_same_tasks,
    }

    def part_of(name: str) -> str:
        first, second, *_ = name.split(".")
        return f"encoder of {model.features.cameras[int(second)].key}" if first == "cameras" else _PARTS[first]

    def stored(name: str) -> Tensor | None:
        first, second, *rest = name.split(".")
        if is_refused.get(part_of(name)) or (saved.trained == "tokenizer" and part_of(name) != "tokenizer"):
            return None
        if first == "cameras":
            if rest == ["task_gains"] and not has_same_tasks:
                return None
            return saved.weights.get(f"cameras.{cameras.get(int(second))}.{'.'.join(rest)}")
        return saved.weights.get(name)

    weights = model.state_dict()
    loaded = {}
    for name, tensor in weights.items():
        if (found := stored(name)) is not None and found.shape == tensor.shape:
            loaded[name] = found
    # A bias is of no use without its weight.
    for name in weights.keys() - loaded.keys():
        if name.endswith(".weight"):
            loaded.pop(name.removesuffix("weight") + "bias", None)
    model.load_state_dict(loaded, strict=False)

    by_part = defaultdict(set)
    for name in weights:
        by_part[part_of(name)].add(name in loaded)
    labels = {part: f"part of the {part}" if len(found) > 1 else part for part, found in by_part.items()}
    return Reuse(
        loaded=[labels[part] for part, found in by_part.items() if True in found],
        new=[labels[part] for part, found in by_part.items() if False in found],
    )
