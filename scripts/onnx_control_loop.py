"""Run an exported policy with onnxruntime and NumPy alone. Copy `OnnxPolicy` to the robot.

As a script, it drives PushT in the robot's place:

    python scripts/onnx_control_loop.py EXPORT_DIR N_EPISODES FIRST_SEED
"""

import json
import sys
from collections import deque
from pathlib import Path

import numpy as np
import onnxruntime


class OnnxPolicy:
    def __init__(self, folder: str | Path) -> None:
        self.spec = json.loads(Path(folder, "policy.json").read_text())
        self.session = onnxruntime.InferenceSession(Path(folder, "policy.onnx"))
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        self.history: deque[dict[str, np.ndarray]] = deque(maxlen=self.spec["n_obs_steps"])
        self.plan: deque[np.ndarray] = deque()
        self.random = np.random.default_rng(seed)

    def select_action(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        newest = {
            item["name"]: np.array(observation[item["name"]], item["dtype"]) for item in self.spec["observations"]
        }
        self.history.extend([newest] * (1 if self.history else self.spec["n_obs_steps"]))
        if not self.plan:
            inputs = {name: np.stack([step[name] for step in self.history]) for name in newest}
            inputs["noise"] = self.random.random(self.spec["noise"]["shape"], np.float32)
            self.plan.extend(self.session.run(None, inputs)[0][: self.spec["n_action_steps"]])
        return self.plan.popleft()


def drive_pusht(policy: OnnxPolicy, seeds: range) -> float:
    import gymnasium

    sees = any(item["dtype"] == "uint8" for item in policy.spec["observations"])
    env = gymnasium.make(
        "gym_pusht:gym_pusht/PushT-v0", obs_type=("pixels" if sees else "environment_state") + "_agent_pos"
    )
    keys = {"agent_pos": "state", "pixels": "image", "environment_state": "environment_state"}
    successes = 0
    for seed in seeds:
        policy.reset(seed)
        observation, _ = env.reset(seed=seed)
        solved = timed_out = False
        while not (solved or timed_out):
            action = policy.select_action({f"observation.{keys[name]}": value for name, value in observation.items()})
            observation, _, solved, timed_out, _ = env.step(action.clip(0, 512))
        successes += bool(solved)
    return successes / len(seeds)


if __name__ == "__main__":
    folder, n_episodes, first_seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    print(f"success rate {drive_pusht(OnnxPolicy(folder), range(first_seed, first_seed + n_episodes)):.1%}")
