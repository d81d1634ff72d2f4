"""The outlines, pushes and rates that the stored runs were trained with, to compare a resume with their own ends."""

import numpy as np

from vqtrain.learning.batches import Batches
from vqtrain.learning.order import generator
from vqtrain.learning.pushes import Pushes
from vqtrain.policy.heads import N_OUTLINE_STEPS


def outlines(curriculum):
    """The states at even times, past ones too, against those of the task's other episodes."""
    dataset, shares = curriculum.split.dataset, np.linspace(0, 1, N_OUTLINE_STEPS + 1)[1:]
    ends = np.array([curriculum.rows(episode)[[0, -1]] for episode in dataset.episodes])
    states = dataset.state[(ends[:, :1] + shares * np.diff(ends)).astype(int)].astype(np.float64)
    for episodes in dataset.episodes_by_task.values():
        own = np.isin(list(dataset.episodes), episodes)
        known = states[own & np.isin(list(dataset.episodes), curriculum.split.training)]
        spread = known.std(axis=0) + 0.1 * known.std(axis=(0, 1)) + 1e-6 * np.abs(known).max(axis=(0, 1)) + 1e-12
        states[own] = np.where(known.std(axis=0) > 0.1 * spread, (states[own] - known.mean(axis=0)) / spread, np.nan)
    return states.astype(np.float32)


def install(monkeypatch):
    todays = Batches._for_phase_2

    def for_phase_2(batches, step, rows):
        draws, seed, scale = todays(batches, step, rows), batches.setup.seed, batches.pushes.scale
        if "outline" in draws:
            draws["outline"] = outlines(batches.setup.curriculum)[batches.dataset.episode_places(rows)]
        if scale.any():
            pushes = generator(seed, "push", step).standard_normal((len(rows), 1, len(scale)), np.float32) * scale
            sizes = generator(seed, "push size", step).standard_exponential((len(rows), 1, 1), np.float32)
            draws["state_noise"] += pushes * sizes
        return draws

    monkeypatch.setattr(Batches, "_for_phase_2", for_phase_2)
    monkeypatch.setattr(Pushes, "draw", lambda pushes, rows, random: np.zeros((len(rows), 1), np.float32))
    monkeypatch.setattr("vqtrain.learning.optimizers._KEYPOINT_RATES", {})
