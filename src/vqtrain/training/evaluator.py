"""Evaluation during a run, shared among the ranks."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

from vqtrain import console
from vqtrain.data.dataset import Split
from vqtrain.errors import UsageError, first_line
from vqtrain.evaluation import held_out, rollouts
from vqtrain.evaluation.environments import Environment
from vqtrain.evaluation.policy_data import find_training_data, split_as_in_training
from vqtrain.evaluation.scores import Scores
from vqtrain.learning.curriculum import imitated
from vqtrain.learning.defaults import default_steps
from vqtrain.policy.model import VQBeT
from vqtrain.policy_io.lookup import find_policy
from vqtrain.runtime.runner import Options
from vqtrain.training.failures import memory_explained
from vqtrain.training.launch import Launch
from vqtrain.training.plan import RunPlan

_MAX_HELD_OUT_TIMESTEPS = 2000
_MAX_HELD_OUT_WITH_CAMERAS = 256


class Evaluation(NamedTuple):
    errors: Scores  # on the held-out episodes; only the first rank has them
    rollouts: list[rollouts.Rollout]


class Evaluator:
    def __init__(self, plan: RunPlan, launch: Launch, model: VQBeT) -> None:
        self.plan = plan
        self.launch = launch
        self.model = model
        config = plan.config
        self.environment = None
        if plan.rolls_out_at(config.steps):
            self.environment = Environment(config.env, plan.features, config.eval, plan.split)
            self.environment.preflight(model)

    @functools.cached_property
    def _earlier_data(self) -> Split | None:
        """What a fine-tune's policy was trained on, if it is still on disk and the fine-tune leaves some of it out."""
        path = self.plan.config.policy.path
        # A policy for another robot is a new one. A resumed run's first policy may be gone.
        if not (path and self.plan.config.policy.strict and os.path.exists(os.path.expanduser(path))):
            return None
        try:
            folder = find_policy(path)
            found = find_training_data(self.model, folder)
            if found is None or set(found.dataset.digests.values()) <= set(self.plan.split.dataset.digests.values()):
                return None
            split = split_as_in_training(found.load(), folder)
            return imitated(split, found.request.dataset, bool(self.model.config.memory_steps))
        except UsageError as error:
            console.warn(f"The policy's earlier data is not scored: {first_line(error)}.")
            return None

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
            if errors and not config.policy.path:
                errors["share_of_default_steps"] = config.steps / default_steps(split)
                errors["share_trained"] = step / config.steps
            elif errors and self._earlier_data:
                errors["old_error"] = held_out.chunk_error(model, self._earlier_data)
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
