"""Evaluation during a run, shared among the ranks."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from vqtrain.evaluation import held_out, rollouts
from vqtrain.evaluation.environments import Environment
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.runner import Options
from vqtrain.training.failures import memory_explained
from vqtrain.training.launch import Launch
from vqtrain.training.plan import RunPlan

_MAX_HELD_OUT_TIMESTEPS = 2000
_MAX_HELD_OUT_WITH_CAMERAS = 256


class Evaluation(NamedTuple):
    errors: dict[str, Any]  # on the held-out episodes; only the first rank has them
    rollouts: list[rollouts.Rollout]


class Evaluator:
    def __init__(self, plan: RunPlan, launch: Launch, model: VQBeT) -> None:
        self.plan = plan
        self.launch = launch
        config = plan.config
        self.environment = None
        if plan.rolls_out_at(config.steps):
            self.environment = Environment(config.env, plan.features, config.eval.task, plan.split)
            self.environment.preflight(model)

    def evaluate(self, step: int, model: VQBeT, should_stop: Callable[[], bool]) -> Evaluation | None:
        """None if a rank gave up because of `should_stop`.

        Step 0 is the policy that a fine-tune begins with. It is scored whenever the last step is, to compare the two.
        """
        config = self.plan.config
        launch = self.launch
        split = self.plan.split
        errors = None
        episodes = []
        model.eval()
        with launch.together(), memory_explained("evaluating", config):
            if self.plan.measures_at(step or config.steps) and launch.is_main:
                limit = _MAX_HELD_OUT_WITH_CAMERAS if model.cameras else _MAX_HELD_OUT_TIMESTEPS
                errors = held_out.measure(model, split, limit, should_stop, in_changed_scenes=step == config.steps)
            if self.plan.rolls_out_at(step or config.steps) and self.environment:
                groups = rollouts.seed_groups(config.seed, config.eval.n_episodes)[launch.rank :: launch.n_ranks]
                filmed = range(config.seed, config.seed + config.eval.n_videos)
                episodes = rollouts.roll_out(
                    model,
                    self.environment,
                    groups,
                    filmed,
                    should_stop,
                    options=Options(delay=config.eval.planning_delay, force=True),
                )
        model.train()
        if launch.max_over_ranks(should_stop())[0]:
            return None
        return Evaluation(errors or {}, list(itertools.chain(*launch.gather(episodes))))
