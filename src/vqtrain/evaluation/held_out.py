"""Action error on recorded episodes, beside the errors of two policies that learn nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vqtrain import console
from vqtrain.data.anchors import find_targets
from vqtrain.data.dataset import Dataset, Windows
from vqtrain.policy.model import VQBeT

_BATCH_SIZE = 32


@torch.no_grad()
def predict(model: VQBeT, windows: Windows) -> NDArray[np.float32]:
    """The actions (B, executed, A) from the newest step on, taking the likeliest codes and skipping none."""
    config = model.config
    even_noise = torch.full((len(windows.actions), config.vqvae_n_layers, config.vqvae_n_embed), 0.5)
    chunks = model.predict_chunk(windows.observation, even_noise)
    return chunks[:, : config.n_executed_actions].cpu().numpy()


def measure(
    model: VQBeT,
    dataset: Dataset,
    rows: NDArray[np.int64],
    training_rows: NDArray[np.int64],
    should_stop: Callable[[], bool] = lambda: False,
) -> dict[str, Any] | None:
    """Mean absolute errors at `rows`, in the dataset's units, over the executed actions inside the episode."""
    config = model.config
    executed = slice(config.n_obs_steps - 1, config.n_obs_steps - 1 + config.n_executed_actions)
    mean_action = dataset.actions[training_rows].mean(axis=0, dtype=np.float64)
    found = find_targets(dataset, training_rows)
    targets = [
        anchor if anchor is not None else other for anchor, other in zip(model.features.anchors, found, strict=True)
    ]
    totals, count = np.zeros((3, len(targets))), 0
    for start in range(0, len(rows), _BATCH_SIZE):
        if should_stop():
            return None
        windows = dataset.windows(rows[start : start + _BATCH_SIZE], config)
        recorded, is_real = windows.actions[:, executed].numpy(), ~windows.is_padding[:, executed].numpy()
        state = windows.observation.state.numpy()
        staying = np.stack([recorded[:, 0, 0] if c is None else state[:, -1, c] for c in targets], axis=-1)
        for total, guess in zip(totals, (predict(model, windows), mean_action, staying[:, None]), strict=True):
            total += np.abs(guess - recorded)[is_real].sum(axis=0)
        count += int(is_real.sum())
    policy, mean, stay = totals / count
    moves = mean > 1e-6 * np.maximum(1, np.abs(mean_action))
    return {
        "held_out_error": float(policy.mean()),
        # Joints differ in their units, so each is measured against the mean action's error.
        "held_out_relative_error": float((policy[moves] / mean[moves]).mean()) if moves.any() else 0.0,
        "joints": [
            {
                "name": name,
                "policy": policy[j],
                "mean_action": mean[j],
                "staying": None if targets[j] is None else stay[j],
            }
            for j, name in enumerate(model.features.action_names)
        ],
    }


def joint_table(errors: dict[str, Any]) -> list[list[str]]:
    rows = [
        [joint["name"], *("-" if joint[k] is None else f"{joint[k]:.4g}" for k in ("policy", "mean_action", "staying"))]
        for joint in errors["joints"]
    ]
    return [["joint", "policy", "mean action", "staying"], *rows]


def shortcomings(errors: dict[str, Any]) -> list[str]:
    found = []
    if errors["held_out_relative_error"] >= 1:
        found.append("On held-out episodes the policy is no better than always taking the mean action.")
    ratios = [joint["policy"] / joint["staying"] for joint in errors["joints"] if joint["staying"]]
    if ratios and np.median(ratios) >= 1:
        found.append("On held-out episodes the policy is no better than staying at the current state.")
    return found


def describe(errors: dict[str, Any], per_joint: bool) -> str:
    headline = (
        f"held-out action error {errors['held_out_error']:.4g} in the dataset's units, "
        f"{errors['held_out_relative_error']:.0%} of the mean action's"
    )
    return "\n".join([headline, console.table(joint_table(errors)), *shortcomings(errors)]) if per_joint else headline
