"""Evaluation during a run: when it is due, and how the ranks share it."""

import itertools
from collections.abc import Callable
from typing import Any

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.evaluation import held_out, rollouts
from vqtrain.evaluation.environments import Environment
from vqtrain.policy.model import VQBeT
from vqtrain.training.launch import Launch
from vqtrain.training.preparation import Data
from vqtrain.training.run_folder import RunFolder

_MOST_HELD_OUT_ROWS = 2000


def is_due(step: int, every: int | None, last: int) -> bool:
    return step == last or bool(every and step % every == 0)


class Evaluator:
    def __init__(self, config: TrainConfig, launch: Launch, folder: RunFolder, data: Data, model: VQBeT) -> None:
        self.config, self.launch, self.folder, self.data = config, launch, folder, data
        self.environment = Environment(config.env, model.features) if config.env.type and config.env_eval_freq else None
        if self.environment:
            self.environment.rehearse()

    def _due(self, step: int) -> tuple[bool, bool]:
        """Whether held-out error is due, and whether rollouts are."""
        config = self.config
        if step <= (config.policy.n_vqvae_training_steps or 0):
            return False, False
        measures = bool(self.data.held_out) and config.eval_steps != 0
        return (
            measures and is_due(step, config.eval_steps or config.save_freq, config.steps),
            self.environment is not None and is_due(step, config.env_eval_freq, config.steps),
        )

    def is_due(self, step: int) -> bool:
        return any(self._due(step))

    def evaluate(self, step: int, model: VQBeT, should_stop: Callable[[], bool]) -> dict[str, Any] | None:
        """The figures to log, or None if a rank gave up because of `should_stop`."""
        config, launch, dataset = self.config, self.launch, self.data.dataset
        measures, rolls_out = self._due(step)
        errors, episodes = None, []
        launch.share_buffers(model)
        model.eval()
        with launch.together():
            if measures and launch.is_main:
                rows = dataset.rows_of(self.data.held_out)
                rows = rows[:: (len(rows) - 1) // _MOST_HELD_OUT_ROWS + 1]
                errors = held_out.measure(model, dataset, rows, self.data.rows, should_stop)
            if rolls_out and self.environment:
                groups = rollouts.seed_groups(config.seed, config.eval.n_episodes)[launch.rank :: launch.n_ranks]
                filmed = range(config.seed, config.seed + config.eval.n_videos)
                episodes = rollouts.roll_out(model, self.environment, groups, filmed, should_stop)
        model.train()
        if launch.largest(should_stop())[0]:
            return None

        figures = errors or {}
        episodes = list(itertools.chain(*launch.gather(episodes)))
        if errors:
            console.say(f"Step {step}: {held_out.describe(errors, per_joint=step == config.steps)}")
        with launch.together(), self.folder.writing():
            if rolls_out and launch.is_main:
                scores = rollouts.score(episodes)
                rollouts.write_results(self.folder.path, {"step": step} | scores, episodes)
                console.say(f"Step {step}: {rollouts.describe(scores)}")
                figures |= {name: value for name, value in scores.items() if name != "episodes"}
        return figures
