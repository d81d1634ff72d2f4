"""A Gymnasium environment, as seen through a policy's features."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from vqtrain import console, shell
from vqtrain.config.commands import DEMO, EnvConfig, RolloutConfig
from vqtrain.config.features import Features
from vqtrain.control.description import describe
from vqtrain.data.dataset import Split
from vqtrain.demo.task import ENV_ID as DEMO_ENV_ID
from vqtrain.errors import UsageError, first_line, import_extra
from vqtrain.evaluation import arms
from vqtrain.evaluation.delays import CommandDelay
from vqtrain.evaluation.press import PRESS_ID
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.inputs import GOAL, TASK, BadInput, Refusal, read_observation
from vqtrain.runtime.sentences import TaskBook, TaskNumbers, nearest_known
from vqtrain.runtime.spec import ASSUMED_FPS

_VIDEO_SIDE = 256


def _flatten(observation: Any, name: str = "") -> dict[str, Any]:
    """Nested observations under names such as `pixels/top`. A bare array is named `observation`."""
    if not isinstance(observation, Mapping):
        return {name or "observation": observation}
    prefix = f"{name}/" if name else ""
    return {key: value for part in observation for key, value in _flatten(observation[part], f"{prefix}{part}").items()}


class Environment:
    """`rollout` has the policy's sentence, and `split` supplies its goals, unless the environment observes them."""

    def __init__(
        self, config: EnvConfig, features: Features, rollout: RolloutConfig | None = None, split: Split | None = None
    ) -> None:
        rollout = rollout or RolloutConfig()
        task = rollout.task
        fps = features.fps or ASSUMED_FPS
        self.camera_delay = round(rollout.camera_delay * fps)  # in control steps
        self._command_delay = round(rollout.command_delay * fps)
        self.config = config
        self.features = features
        self.task = task
        self.goals = _goals(split, task) if split and features != features.without_goals else [{}]
        features = features.without_goals
        self._present = features
        self.id = config.type or ""
        self.kwargs = dict(config.kwargs)
        self._target = self.kwargs.pop("goal_pose", None) if config.type == "pusht" else None
        self._cameras = {arms.MAIN_CAMERA: features.cameras[0]} if len(features.cameras) == 1 else {}
        if config.type == DEMO:
            self.id = DEMO_ENV_ID
        elif config.type == "press":
            self.id = PRESS_ID
        elif config.type == "pusht":
            self.id = "gym_pusht/PushT-v0"
            self.kwargs = _pusht_arguments(features) | self.kwargs
        if config.type in arms.IDS:
            arms.import_simulator(self.id)
            self._cameras = {arms.WRIST_CAMERA if "wrist" in c.key else arms.MAIN_CAMERA: c for c in features.cameras}
            sizes = {name: camera.recorded for name, camera in self._cameras.items()}
            scene = {"size": sizes.get(arms.MAIN_CAMERA), "wrist_size": sizes.get(arms.WRIST_CAMERA)}
            self.id = arms.env_id(self.id, config.task)
            self.kwargs = scene | {"task": config.task or "", "room": config.room} | self.kwargs
        elif config.room:
            raise UsageError(f"--env.room needs a simulated arm: --env.type={' or '.join(arms.IDS)}.")
        elif config.task and config.task.lower() != "pusht-v0":
            raise UsageError(f"--env.task={config.task} needs --env.type={' or '.join(arms.IDS)}. Otherwise remove it.")

    @property
    def seconds_after_success(self) -> float:
        if self.config.seconds_after_success is not None:
            return self.config.seconds_after_success
        return arms.CHORE_ENDING_SECONDS if arms.is_chore(self.config.type, self.config.task) else 0

    def make(self, filmed: bool = False) -> gymnasium.Env[Any, Any]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                kwargs = ({"render_mode": "rgb_array"} if filmed else {}) | self.kwargs
                env = gymnasium.make(self.id, self.config.episode_length, disable_env_checker=True, **kwargs)
        except UsageError:
            raise
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            if filmed:
                return self.make()
            raise UsageError(
                f"Cannot make the environment {self.id}: {first_line(error)}. --env.type takes pusht, aloha, "
                "metaworld, so101, press, demo, a Gymnasium id, or module:Id; --env.kwargs holds its arguments."
            ) from error
        env = CommandDelay(env, self._command_delay) if self._command_delay else env
        return env if self._target is None else _WithTarget(env, self._target)

    def _feature_for(self, name: str, n_names: int) -> str:
        inputs = self._present.input_keys
        if name in self.config.features_map:
            return self.config.features_map[name]
        if n_names == len(inputs) == 1:
            return inputs[0]
        # LeRobot's conventions.
        usual = {"agent_pos": "observation.state"} | {alias: camera.key for alias, camera in self._cameras.items()}
        candidates = [name, usual.get(name), f"observation.{name}", name.replace("pixels/", "observation.images.")]
        return next((key for key in candidates if key in inputs), name)

    def observe(self, observation: Any, seed: int = 0) -> dict[str, Any]:
        named = _flatten(observation)
        # The user's mappings come last, so they take priority.
        names = sorted(named, key=lambda name: name in self.config.features_map)
        mapped = self.goals[seed % len(self.goals)] | {
            self._feature_for(name, len(named)): named[name] for name in names
        }
        if missing := [key for key in self.features.input_keys if key not in mapped]:
            spare = [name for name in named if self._feature_for(name, len(named)) not in self.features.input_keys]
            remedy = "Choose a simulator of the policy's own robot with --env.type."
            if missing[0].startswith(GOAL):
                remedy = "Take the goals from recorded episodes, with --dataset.root."
            elif len(spare) >= len(missing):
                pairs = self.config.features_map | dict(zip(spare, missing, strict=False))
                remedy = (
                    "If these are the same features under different names, pass "
                    f"--env.features_map={shell.quoted(shell.mapping(pairs))}"
                )
            raise UsageError(
                f"The policy needs {', '.join(missing)}, but {self.id} observes {', '.join(named)}. {remedy}"
            )
        return {key: mapped[key] for key in self.features.input_keys} | {TASK: self.task or mapped.get(TASK)}

    def preflight(self, model: VQBeT, force: bool = False) -> None:
        """Fail now if the policy cannot act in this environment."""
        with self.make() as env:
            space = env.action_space
            width = len(self.features.action_names)
            if not isinstance(space, gymnasium.spaces.Box) or np.prod(space.shape) != width:
                raise UsageError(
                    f"{self.id} takes actions in {space}; the policy gives {width} numbers. Check --env.type."
                )
            lowest, highest = (bound.cpu().numpy() for bound in (model.targets.lowest, model.targets.highest))
            with np.errstate(invalid="ignore"):  # Either pair of bounds may be infinite.
                excess = np.maximum(space.low.ravel() - lowest, highest - space.high.ravel())
            if (is_cut := np.isfinite(excess) & (excess > 0.05 * (highest - lowest))).any():
                console.warn(
                    f"Actions are clipped to the bounds of {self.id}, but the demonstrations go far outside those "
                    f"bounds in {', '.join(np.array(self.features.action_names)[is_cut])}. For ALOHA, use "
                    "--env.type=aloha."
                )
            if not (env.spec and env.spec.max_episode_steps):
                raise UsageError(f"{self.id} has no time limit. Give it one with --env.episode_length.")
            observation = self.observe(env.reset(seed=0)[0])
            spec = describe(model)
            try:
                TaskBook(spec, lambda warning: None, force).numbers(read_observation(observation, spec).sentences)
            except BadInput as error:
                remedy = " Here, pass --eval.task." if isinstance(error, Refusal) else ""
                raise UsageError(f"{self.id} does not fit the policy: {error}{remedy}") from error


def _pusht_arguments(features: Features) -> dict[str, Any]:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_extra("gym_pusht.envs", "pusht")
    arguments: dict[str, Any] = {"visualization_width": _VIDEO_SIDE, "visualization_height": _VIDEO_SIDE}
    if not features.cameras:
        return arguments | {"obs_type": "environment_state_agent_pos"}
    height, width = features.cameras[0].recorded
    return arguments | {"obs_type": "pixels_agent_pos", "observation_height": height, "observation_width": width}


class _WithTarget(gymnasium.Wrapper[Any, Any, Any, Any]):
    """PushT with its target at another (x, y, angle). It puts the target back at each reset."""

    def __init__(self, env: gymnasium.Env[Any, Any], pose: list[float]) -> None:
        super().__init__(env)
        self.pose = np.array(pose, float).reshape(3)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        pusht: Any = self.unwrapped
        info = self.env.reset(**options)[1]
        pusht.goal_pose = self.pose
        return pusht.get_obs(), info


def _goals(split: Split, task: str | None) -> list[dict[str, Any]]:
    """The final observations of the task's held-out episodes, or of its other episodes if none is held out."""
    dataset = split.dataset
    number = TaskNumbers(dataset.tasks).find(task or "")
    if number:
        episodes = dataset.episodes_by_task.get(number, [])
    elif task:
        episodes = []
    else:
        episodes = list(dataset.episodes)
    if not episodes:
        raise UsageError(f"No episode of the task {task!r} supplies a goal. {nearest_known(task or '', dataset.tasks)}")
    held_out = [episode for episode in episodes if episode in split.held_out]
    return [dataset.goal_of(episode) for episode in held_out or episodes]
