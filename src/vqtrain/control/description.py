"""A model's settings and limits as plain values: all that the code around the network needs, here or in an export."""

import math

import torch
from torch import Tensor

from vqtrain.config.parsing import to_plain
from vqtrain.policy.model import VQBeT
from vqtrain.portable.inputs import Spec

# Actions may pass the demonstrated range by this share of it, and the demonstrated speed by this share of that.
RANGE_MARGIN, SPEED_MARGIN = 0.05, 0.25
_BLEND_SECONDS = 0.2
# A robot may trail its targets this many times as far as in the demonstrations.
_GAP_FACTOR = 1.25


def action_bounds(model: VQBeT) -> tuple[Tensor, Tensor]:
    lowest, highest = model.targets.lowest, model.targets.highest
    margin = RANGE_MARGIN * (highest - lowest) if model.config.limit_range else torch.inf
    return lowest - margin, highest + margin


def _finite(values: Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def describe(model: VQBeT) -> Spec:
    config, features, shown = model.config, model.features, model.features.demonstrated
    unset: list[float | None] = [None] * len(features.action_names)
    steps = shown.largest_steps if shown and config.limit_speed else unset
    lowest, highest = action_bounds(model)
    n_blended = min(round(_BLEND_SECONDS * (features.fps or 0)), config.n_executed_actions - 1)
    return {
        "fps": features.fps,
        "n_obs_steps": config.n_obs_steps,
        "n_frames": config.n_frames,
        "n_action_steps": config.n_executed_actions,
        "states": [to_plain(vector) for vector in features.states],
        "cameras": [to_plain(camera) for camera in features.cameras],
        "tasks": features.tasks if features.takes_task else [],
        "task_encoder": config.task_encoder,
        "task_vectors": features.task_vectors,
        "noise": {"shape": [config.vqvae_n_layers, config.vqvae_n_embed]},
        "output": {
            "shape": [config.action_chunk_size - config.n_skipped_actions, len(unset)],
            "names": features.action_names,
        },
        "limits": {
            "lowest": _finite(lowest),
            "highest": _finite(highest),
            "followed": shown.followed if shown else features.anchors,
            "largest_step": [step and step * (1 + SPEED_MARGIN) for step in steps],
            "largest_gap": [gap and gap * _GAP_FACTOR for gap in (shown.largest_gaps if shown else unset)],
            "n_blended": n_blended if config.blend_chunks else 0,
        },
        "demonstrated": to_plain(shown) if shown else None,
    }
