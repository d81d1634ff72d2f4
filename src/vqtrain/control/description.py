"""A model's settings and limits as plain values: all that the runtime needs, here or in an export."""

import math

import torch
from torch import Tensor

from vqtrain.config.parsing import to_plain
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.guards import RANGE_MARGIN
from vqtrain.runtime.spec import Spec
from vqtrain.runtime.status import NEAR_THE_END

_BLEND_SECONDS = 0.2


def action_bounds(model: VQBeT) -> tuple[Tensor, Tensor]:
    lowest = model.targets.lowest
    highest = model.targets.highest
    margin = RANGE_MARGIN * (highest - lowest) if model.config.limit_range else torch.inf
    lowest = lowest - margin
    highest = highest + margin
    for rotation in model.features.space.rotations:
        if rotation.is_endless:
            lowest[rotation.columns] = -torch.inf
            highest[rotation.columns] = torch.inf
        elif not rotation.wraps:  # The joint may have a hard stop there, so it is never sent across.
            lowest[rotation.columns] = lowest[rotation.columns].clamp(min=rotation.start)
            highest[rotation.columns] = highest[rotation.columns].clamp(max=rotation.start + rotation.turn)
    return lowest, highest


def _finite(values: Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def describe(model: VQBeT) -> Spec:
    config = model.config
    features = model.features
    shown = model.features.demonstrated
    lowest, highest = action_bounds(model)
    n_blended = min(round(_BLEND_SECONDS * (features.fps or 0)), config.n_executed_actions - 1)
    end_error = 0.0
    if model.status_table and not model.history:  # Only then is progress looked up in the table.
        end_error = round(model.status_table.overestimate_near(NEAR_THE_END), 3)
    return {
        "fps": features.fps,
        "n_obs_steps": config.n_obs_steps,
        "n_frames": config.n_frames,
        "n_action_steps": config.n_executed_actions,
        "memory_steps": config.memory_steps,
        "memory_stride": config.memory_stride,
        "states": [to_plain(vector) for vector in features.states],
        "cameras": [to_plain(camera) for camera in features.cameras],
        "tasks": features.tasks if features.takes_task else [],
        "noise": {"shape": [config.vqvae_n_layers, config.vqvae_n_embed]},
        "output": {
            "shape": [config.action_chunk_size - config.n_skipped_actions, len(features.action_names)],
            "names": features.action_names,
        },
        "space": to_plain(features.space),
        "limits": {
            "lowest": _finite(lowest),
            "highest": _finite(highest),
            "limits_range": config.limit_range,
            "limits_speed": config.limit_speed,
            "summed": features.summed_actions,
            "n_blended": n_blended if config.blend_chunks else 0,
        },
        "topics": to_plain(features.topics),
        "demonstrated": to_plain(shown) if shown else None,
        "longest_stall": float(model.status_table.longest_stall) if model.status_table else None,
        "end_error": end_error,
    }
