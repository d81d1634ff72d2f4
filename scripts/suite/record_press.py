"""Record a script that presses until it feels the force, as a LeRobot dataset: `record_press.py FOLDER N_EPISODES`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vqtrain.evaluation.press import FPS, TARGET_FORCE, Press

KEYS = {
    "agent_pos": "observation.state",
    "environment_state": "observation.environment_state",
    "wrench": "observation.wrench",
}


def targets(env: Press, random: np.random.Generator) -> Iterator[np.ndarray]:
    def move(start: np.ndarray, end: np.ndarray, seconds: float) -> np.ndarray:
        done = np.linspace(0, 1, round(seconds * FPS))[:, None]
        return start + (end - start) * done**2 * (3 - 2 * done)

    target = np.append(env.place, 0.14)
    yield from move(env.tool, target, random.uniform(1.2, 1.8))
    speed = random.uniform(0.025, 0.035)
    while env.force < TARGET_FORCE - 0.5:
        target = target - [0, 0, speed / FPS]
        yield target
    end = np.append(env.place + np.array([-0.04, 0]), 0.2)
    yield from move(target, end, random.uniform(1.0, 1.4))
    yield from [end] * (FPS // 3)


def record(root: Path, n_episodes: int) -> None:
    rows = []
    for episode in range(n_episodes):
        random = np.random.default_rng([episode, 1])
        env = Press(offset=random.uniform(0, 0.3))
        seen = env.reset(seed=episode)[0]
        for target in targets(env, random):
            action = target + random.normal(0, 5e-5, 3)
            rows.append(
                {KEYS[name]: values for name, values in seen.items()} | {"action": action, "episode_index": episode}
            )
            seen, *_, info = env.step(action)
        assert info["is_success"]
    for folder in ("data", "meta"):
        (root / folder).mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), root / "data/file-000.parquet")
    (root / "meta/info.json").write_text(json.dumps({"fps": FPS, "features": {}}))


if __name__ == "__main__":
    record(Path(sys.argv[1]), int(sys.argv[2]))
