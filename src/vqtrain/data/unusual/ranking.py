"""Runs all the checks of episodes, and combines their results."""

import numpy as np

from vqtrain.data.dataset import Dataset, Split
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.unusual.comparison import FEWEST_OTHERS, excess, groups
from vqtrain.data.unusual.endings import warn_of_disturbed_endings
from vqtrain.data.unusual.images import ImageCheck
from vqtrain.data.unusual.motion import MotionCheck
from vqtrain.data.unusual.sessions import other_sessions


def find_unusual(dataset: Dataset, findings: Findings) -> None:
    """The dataset's `frames` must be open."""
    findings.n_episodes = len(dataset.episodes)
    images = ImageCheck(dataset)
    images.warn_of_dead_cameras(findings)
    warn_of_disturbed_endings(dataset, findings)
    motion = MotionCheck(dataset)
    found = [anomaly for group in groups(dataset) for check in (motion, images) for anomaly in check.anomalies(group)]
    found += [anomaly for group in groups(dataset) for anomaly in other_sessions(dataset, group)]
    for episode, severity, reason in sorted(found, key=lambda anomaly: -anomaly.severity):
        findings.unusual(episode, reason, severity)
    if found:
        worst = max(found, key=lambda anomaly: anomaly.severity)
        findings.warn(
            f"Unusual episodes may make the policy worse: {name_episodes({anomaly.episode for anomaly in found})}. "
            f"Episode {worst.episode} differs most: {worst.reason} `vqtrain check` shows the reasons and images for "
            "each episode."
        )


def add_policy_errors(split: Split, errors: dict[int, float], findings: Findings) -> None:
    """An episode that was trained on is compared with others that were."""
    findings.episode_errors = errors
    for episodes in (
        [e for e in group if e in side]
        for group in groups(split.dataset.as_recorded)
        for side in (split.training, split.held_out)
    ):
        if len(episodes) >= FEWEST_OTHERS:
            values = np.array([errors[episode] for episode in episodes]) + 0.02
            for episode, value, severity in zip(episodes, values, excess(values, 2.5), strict=True):
                if severity > 1:
                    reason = f"The policy's error on it is {value / np.median(values):.1f} times the usual one."
                    findings.unusual(episode, reason, float(severity))
