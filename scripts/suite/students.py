"""Students' keyboard demonstrations, and their course's simulator. `students.py COURSE NAME FOLDER` converts a set.

COURSE is a folder with the course's `sim_env.py` and `assets/`, and with `demos/NAME.npz`. docs/benchmarks.md names the
sources. A file has `episode_ends`, and these arrays with one row for each timestep:

    hand    the gripper's position and the jaw's angle
    jaw     the jaw's command
    things  the positions of the cube and the obstacle, or of the three cubes and the bin
    goal    with three cubes: which one to move, as a one-hot vector

Importing this module registers the simulator, for `--env.type=students:OneCube-v0` and `students:NamedCube-v0`.
"""

import json
import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vqtrain.evaluation import arms

FPS = 10
TIME_LIMIT = 800
SENTENCES = {colour: f"the {colour} cube" for colour in ("red", "green", "blue")}
ONLY_SENTENCE = "the cube"
BIN_HEIGHT = 0.04
BELOW_THE_TABLE = -0.01


class OneCube(gymnasium.Env):
    """Move a cube around an obstacle into a bin. An action is the gripper's step and the jaw's command."""

    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    observation_space = gymnasium.spaces.Dict()
    simulator_class = "SO100SimEnv"
    scene = "so100_transfer_cube_obstacle_ee.xml"
    tolerance = 0.05  # the course's, in metres from the bin's centre
    task = ONLY_SENTENCE

    def __init__(self, course: str) -> None:
        arms.import_simulator("so101")
        simulator = runpy.run_path(str(Path(course, "sim_env.py")))[self.simulator_class]
        self.simulator = simulator(Path(course, "assets", self.scene), render_w=8, render_h=8)

    def object_positions(self) -> list[np.ndarray]:
        return [self.simulator.get_cube_state()[:3], self.simulator.get_obstacle_pos()]

    def observe(self) -> dict:
        hand = np.append(self.simulator.get_ee_pos(), self.simulator.get_gripper_angle())
        return {
            "agent_pos": hand.astype(np.float32),
            "environment_state": np.concatenate(self.object_positions(), dtype=np.float32),
            "task": self.task,
        }

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.simulator.rng = np.random.default_rng(seed)
        self.simulator.reset()
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.simulator.set_mocap_pos(self.simulator.data.mocap_pos[0] + action[:3])
        self.simulator.set_gripper(action[3])
        self.simulator.step()
        *place, height = self.simulator.get_cube_state()[:3]
        distance = np.abs(place - self.simulator.get_goal_pos()[:2]).max()
        is_success = bool(distance < self.tolerance and 0 < height < BIN_HEIGHT)
        has_ended = is_success or bool(height < BELOW_THE_TABLE)
        return self.observe(), float(is_success), has_ended, False, {"is_success": is_success}

    def close(self) -> None:
        self.simulator.renderer.close()


class NamedCube(OneCube):
    """Move the named one of three cubes into a bin. All four change places between episodes."""

    simulator_class = "SO100MulticubeSimEnv"
    scene = "so100_multicube_ee.xml"
    tolerance = 0.04

    def object_positions(self) -> list[np.ndarray]:
        return [*self.simulator.get_all_cubes_state().reshape(3, 7)[:, :3], self.simulator.get_goal_pos()]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        colour = list(SENTENCES)[(seed or 0) % len(SENTENCES)]
        self.task = SENTENCES[colour]
        self.simulator.set_goal(colour)
        return super().reset(seed=seed)


gymnasium.register("OneCube-v0", OneCube, max_episode_steps=TIME_LIMIT)
gymnasium.register("NamedCube-v0", NamedCube, max_episode_steps=TIME_LIMIT)


def convert(file: Path, root: Path) -> None:
    arrays = dict(np.load(file))
    ends = arrays["episode_ends"]
    episodes = np.searchsorted(ends, np.arange(ends[-1]), side="right")
    # An episode's last timestep has no next position, so it has no action.
    timesteps = np.setdiff1d(np.arange(ends[-1]), ends - 1)
    moves = arrays["hand"][timesteps + 1, :3] - arrays["hand"][timesteps, :3]
    columns = {
        "observation.state": list(arrays["hand"][timesteps]),
        "observation.environment_state": list(arrays["things"][timesteps]),
        "action": list(np.hstack([moves, arrays["jaw"][timesteps]])),
        "episode_index": episodes[timesteps],
        "task_index": arrays["goal"][timesteps].argmax(axis=1) if "goal" in arrays else np.zeros_like(timesteps),
    }
    sentences = SENTENCES.values() if "goal" in arrays else [ONLY_SENTENCE]
    tasks = [json.dumps({"task_index": index, "task": sentence}) for index, sentence in enumerate(sentences)]
    for folder in ("data", "meta"):
        (root / folder).mkdir(parents=True)
    pq.write_table(pa.table(columns), root / "data/file-000.parquet")
    (root / "meta/tasks.jsonl").write_text("\n".join(tasks))
    (root / "meta/info.json").write_text(json.dumps({"fps": FPS, "features": {}}))


if __name__ == "__main__":
    convert(Path(sys.argv[1], "demos", f"{sys.argv[2]}.npz"), Path(sys.argv[3]))
