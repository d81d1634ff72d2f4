"""Drive a mock arm with a policy without cameras, with and without its guards: `mock_arm.py RUN DATASET`.

The arm closes 40% of the gap to its target in each tick. Each run starts where a recorded episode did.
"""

import sys
from pathlib import Path

import numpy as np

from vqtrain import Policy, console
from vqtrain.config.commands import DatasetConfig
from vqtrain.config.policy import GUARDS, PolicyConfig
from vqtrain.data.assembly import Request, load_dataset

N_RUNS, N_TICKS, LAG = 100, 600, 0.4


def drive(policy: Policy, state: np.ndarray) -> np.ndarray:
    """The actions (runs, ticks, joints)."""
    policy.reset(seed=0)
    actions = []
    for _ in range(N_TICKS):
        actions.append(policy.select_action({"observation.state": state}))
        state = state + LAG * (actions[-1] - state)
    return np.stack(actions, axis=1)


def mean_change(paths: list[np.ndarray], order: int, ticks: slice = slice(None)) -> str:
    """Over ticks and joints. Order 1 is the step, and 3 the jerk."""
    return f"{np.concatenate([np.abs(np.diff(path, order, axis=0))[ticks] for path in paths]).mean():.2f}"


def main(run: str, root: Path) -> None:
    dataset = load_dataset(Request(DatasetConfig(root=root, camera_keys=[]), PolicyConfig(), {}))
    shown = [dataset.actions[rows] for rows in dataset.episodes.values()]
    starts = np.resize(dataset.state[[rows.start for rows in dataset.episodes.values()]], (N_RUNS, shown[0].shape[1]))
    runner = Policy.from_pretrained(run, "cpu")._runner
    guards, interval = runner.guards, runner.spec["n_action_steps"]
    rows = [
        ["", "runs out of range", "runs too fast", "step", "step at a boundary", "jerk"],
        ["demonstrations", "", "", mean_change(shown, 1), "", mean_change(shown, 3)],
    ]
    for name, is_on in (("guarded", True), ("unguarded", False)):
        paths = drive(Policy.from_pretrained(run, "cpu", **dict.fromkeys(GUARDS, is_on)), starts)
        is_outside = (paths < guards.lowest) | (paths > guards.highest)
        is_fast = np.abs(np.diff(paths, axis=1, prepend=starts[:, None])) > guards.largest_step + 1e-3
        counts = [str(faults.any(axis=(1, 2)).sum()) for faults in (is_outside, is_fast)]
        # Only for an episode's length: an arm that has come to rest would flatter the means.
        moving, boundaries = list(paths[:, : min(map(len, shown))]), slice(interval - 1, None, interval)
        rows.append([name, *counts, mean_change(moving, 1), mean_change(moving, 1, boundaries), mean_change(moving, 3)])
    print(console.table(rows))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
