"""Turns torch's failures into messages that name the fix."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import torch.distributed as dist

from vqtrain.config.commands import TrainConfig
from vqtrain.config.schema import flags_of, settings_of
from vqtrain.errors import RunError, VQTrainError, first_line

Stage = Literal["reading the data", "building the model", "training", "evaluating"]

_REMEDIES: dict[Stage, str] = {
    "reading the data": "Load less data with --dataset.episodes or --dataset.camera_keys, or lower --num_workers.",
    "building the model": "Choose a smaller model, or a device with more memory.",
    "training": "Raise --gradient_accumulation_steps. If you set --batch_size, lower it to keep the same global batch. "
    "Then continue with --resume=true. --mixed_precision=bf16 also saves memory.",
    "evaluating": "Continue with --resume=true and a lower --eval.n_videos, or with --eval_steps=0 --env_eval_freq=0.",
}


def _enlarged(config: TrainConfig) -> list[str]:
    """The flags that make the model larger than the default one."""
    flags = flags_of(TrainConfig)
    found = []
    for name, value in settings_of(config).items():
        is_larger = type(value) is int and value > (flags[name].default or 0)
        if flags[name].is_architecture and (is_larger or str(value).startswith("resnet")):
            found.append(f"--{name}={value}")
    return found


@contextlib.contextmanager
def memory_explained(stage: Stage, config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except VQTrainError:
        raise
    except (RuntimeError, MemoryError) as error:
        text = str(error).lower()
        if not (isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text):
            raise
        enlarged = _enlarged(config) if stage in ("building the model", "training") else []
        sizes = f" These flags make the model larger: {', '.join(enlarged)}." if enlarged else ""
        raise RunError(f"Out of memory while {stage} ({first_line(error)}). {_REMEDIES[stage]}{sizes}") from error


@contextlib.contextmanager
def lost_ranks_explained() -> Iterator[None]:
    try:
        yield
    except VQTrainError:
        raise
    except RuntimeError as error:
        if not (dist.is_available() and (isinstance(error, dist.DistError) or "gloo" in str(error).lower())):
            raise
        raise RunError(
            f"Lost contact with another rank ({first_line(error)}). That rank's output shows the cause. "
            "--resume=true continues from the last checkpoint."
        ) from error
