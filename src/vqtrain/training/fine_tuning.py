"""Whether new data is in the terms of the policy that is to learn from it."""

import numpy as np

from vqtrain.data.dataset import Dataset
from vqtrain.policy.model import VQBeT
from vqtrain.portable.units import likely_mix_up

# Another task or table changes a column's spread, or moves its middle, by less than this many times the old spread.
_USUAL_CHANGE = 6


def unit_warnings(start: VQBeT, dataset: Dataset) -> list[str]:
    """`start` is the policy as it was saved. Its scales are kept, so data in other units would be clipped or lost."""
    scaler, targets, n_states = start.state.scaler, start.targets, dataset.state.shape[1]
    origin, spread = scaler.origin[:n_states].numpy(), scaler.spread[:n_states].numpy()
    by_range = scaler.scaling == "MIN_MAX"
    low, high = targets.lowest.numpy(), targets.highest.numpy()
    tables = []
    if scaler.scaling != "IDENTITY":
        tables.append((dataset.state_vectors, dataset.state, origin + by_range * spread, spread, by_range))
    if np.isfinite(high - low).all():
        tables.append((dataset.action_vectors, dataset.actions, (low + high) / 2, (high - low) / 2, True))
    found = []
    for vectors, values, middles, spreads, is_range in tables:
        new_spreads = np.ptp(values, axis=0) / 2 if is_range else values.std(axis=0)
        owners = np.repeat([vector.key for vector in vectors], [vector.width for vector in vectors])
        for vector in vectors:
            if not (own := (owners == vector.key) & (spreads > 0) & (new_spreads > 0)).any():
                continue
            factor = float(np.median(new_spreads[own] / spreads[own]))
            shift = np.median(np.abs(values.mean(axis=0) - middles)[own] / spreads[own])
            if max(factor, 1 / factor, shift) > _USUAL_CHANGE:
                cause = likely_mix_up(np.abs(values[:, own]).max(), (np.abs(middles) + spreads)[own].max())
                found.append(
                    f"{vector.key} spreads {factor:.3g} times as widely as in the policy's own data, and lies "
                    f"{shift:.2g} of its spreads away: probably {cause}. A fine-tune keeps the "
                    "policy's scales, so convert the data, or drop --policy.path to train afresh."
                )
    return found
