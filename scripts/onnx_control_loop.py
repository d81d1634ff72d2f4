"""Drive PushT with an exported policy, through the loop that the export carries.

    python scripts/onnx_control_loop.py EXPORT_DIR N_EPISODES FIRST_SEED

Like that loop, `OnnxPolicy` needs only onnxruntime and NumPy.
"""

import importlib.util
import sys
from pathlib import Path

import numpy as np


class OnnxPolicy:
    """The export's own loop. An export of the first release has none, and gets that of this checkout."""

    def __init__(self, folder: str | Path) -> None:
        places = [Path(folder, "onnx_policy"), Path(__file__).parents[1] / "src/vqtrain/portable"]
        package = next(place.resolve() for place in places if place.is_dir())
        name = f"_loop{abs(hash(package))}"
        spec = importlib.util.spec_from_file_location(name, package / "__init__.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        self.loop = importlib.import_module(f"{name}.onnx_policy").OnnxPolicy(folder)
        self.spec, self.session = self.loop.spec, self.loop.session

    def reset(self, seed: int | None = None) -> None:
        self.loop.reset(seed)

    def select_action(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        return self.loop.select_action(observation)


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
