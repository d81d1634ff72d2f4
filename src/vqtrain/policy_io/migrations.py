"""Converts the features of an older policy format to the current one."""

from typing import Any

from torch import Tensor


def migrated_features(features: dict[str, Any], weights: dict[str, Tensor], is_min_max: bool) -> dict[str, Any]:
    """`is_min_max` is whether its actions are scaled by their range."""
    features = {name: value for name, value in features.items() if name != "task_vectors"}
    if "space" in features:
        return features
    if shown := dict(features.get("demonstrated") or {}):
        followed, steps, gaps = (shown.pop(name) for name in ("followed", "largest_steps", "largest_gaps"))
        lags = [gap and max(0.0, gap - 2 * (step or 0)) for gap, step in zip(gaps, steps, strict=True)]
    else:
        # Format 1 stores only the largest distance between a chunk's targets and their joint. That bounds a step too.
        followed = features["anchors"]
        origin = weights["targets.scaler.origin"]
        spread = weights["targets.scaler.spread"]
        reach = (origin + spread).abs() + spread
        steps = lags = [distance if is_min_max and distance else None for distance in reach.tolist()]
    joints = [
        {} if state is None else {"kind": "position", "state": state, "largest_step": step, "largest_lag": lag}
        for state, step, lag in zip(followed, steps, lags, strict=True)
    ]
    return features | {"demonstrated": shown or None, "space": {"joints": joints}}
