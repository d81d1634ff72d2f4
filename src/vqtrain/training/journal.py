"""All that a run writes: metrics, checkpoints, trackers, the report. Every rank calls it, and the first writes."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec

from vqtrain import console
from vqtrain.checkpoints import POLICY
from vqtrain.data.findings import name_episodes
from vqtrain.data.unusual.ranking import add_policy_errors
from vqtrain.errors import RunError, first_line
from vqtrain.evaluation import held_out, rollouts, verdict
from vqtrain.evaluation.check_page import CHECK_PAGE, write_check
from vqtrain.evaluation.report import Report
from vqtrain.export import upload
from vqtrain.learning import optimizers
from vqtrain.learning.phases import Phase
from vqtrain.policy.model import VQBeT
from vqtrain.policy_io.native import SavedPolicy, Trained
from vqtrain.training.evaluator import Evaluation
from vqtrain.training.launch import Launch
from vqtrain.training.plan import RunPlan
from vqtrain.training.run_folder import Line, Position, RunFolder, Snapshot
from vqtrain.training.trackers import Trackers

P = ParamSpec("P")


def _on_first_rank(method: Callable[Concatenate["Journal", P], None]) -> Callable[Concatenate["Journal", P], None]:
    """The other ranks wait, and fail if the first does."""

    @functools.wraps(method)
    def guarded(journal: "Journal", /, *arguments: P.args, **options: P.kwargs) -> None:
        with journal.launch.together():
            if journal.launch.is_main:
                method(journal, *arguments, **options)

    return guarded


class Journal:
    def __init__(self, plan: RunPlan, launch: Launch, folder: RunFolder, position: Position) -> None:
        self.plan = plan
        self.launch = launch
        self.folder = folder
        self.position = position
        self._trackers = Trackers(plan)
        self._report = Report(folder.path, plan.repeatable, plan.split)
        self._began_at = self._saved_at = time.monotonic()

    @_on_first_rank
    def begin(self, checkpoint: Path | None, held: contextlib.ExitStack) -> None:
        self.folder.begin(self.plan.repeatable, self.position.step, checkpoint)
        held.enter_context(self._trackers.opened(self.folder.path, self.position))
        # Pruning waits for a good save.
        self.folder.mark_and_prune(0, self.position.run_id, self.plan.saves_at)

    def is_save_overdue(self) -> bool:
        return self.launch.is_main and 0 < 60 * self.plan.config.save_minutes < time.monotonic() - self._saved_at

    def has_evaluation(self) -> bool:
        """Whether this step's evaluation is on record."""
        is_here = any(line["step"] == self.position.step and "loss" not in line for line in self.folder.lines)
        return self.launch.gather(is_here)[0]

    @_on_first_rank
    def log(self, phase: Phase, figures: Line) -> None:
        self._record(phase.policy_model, phase.name, figures)

    def _record(self, model: VQBeT, phase: str, figures: Line) -> None:
        line = {"step": self.position.step, "phase": phase} | figures
        self.folder.log(line)
        self._trackers.log(line)
        if self.position.step < self.plan.config.steps:
            self._report.refresh(model, self.folder.lines, self.position.step, is_urgent=False)

    @_on_first_rank
    def log_evaluation(self, model: VQBeT, evaluation: Evaluation) -> None:
        step = self.position.step
        figures = evaluation.errors
        if figures:
            console.say(f"Step {step}: {verdict.describe(figures, per_joint=step == self.plan.config.steps)}")
        if evaluation.rollouts:
            scores = rollouts.score(evaluation.rollouts)
            with self.folder.writing():
                rollouts.write_results(self.folder.path, {"step": step} | scores, evaluation.rollouts)
            console.say(f"Step {step}: {rollouts.describe(scores)}")
            figures = figures | {name: value for name, value in scores.items() if name != "episodes"}
        self._record(model, "transformer", figures)
        self.folder.mark_and_prune(self.plan.config.keep_checkpoints, self.position.run_id, self.plan.saves_at)

    @_on_first_rank
    def save(self, phase: Phase) -> None:
        if self.plan.config.save_checkpoint:
            is_last = self.position.step == phase.steps[-1]
            trained: Trained = "policy" if phase.observes else "tokenizer" if is_last else "nothing"
            policy = SavedPolicy(phase.model.config, self.plan.features, phase.policy_model.state_dict(), trained)
            raw = None if phase.policy_model is phase.model else phase.model.state_dict()
            state = optimizers.state_of(phase.optimizers, phase.model)
            self.folder.save(Snapshot(self.position, policy, raw, state), self.plan.repeatable)
        self.folder.mark_and_prune(self.plan.config.keep_checkpoints, self.position.run_id, self.plan.saves_at)
        self._saved_at = time.monotonic()

    def _check_episodes(self, model: VQBeT) -> None:
        split = self.plan.split
        try:
            add_policy_errors(split, held_out.episode_errors(model.eval(), split), split.dataset.findings)
            write_check(self.folder.path, split.dataset.as_recorded, split.dataset.findings)
        except (OSError, RunError) as error:
            console.warn(f"{CHECK_PAGE} could not be written ({first_line(error)}). The policy is not affected.")

    @_on_first_rank
    def finish(self, model: VQBeT) -> None:
        config = self.plan.config
        folder = self.folder
        step = self.position.step
        self._check_episodes(model)
        self._report.refresh(model, folder.lines, step, is_urgent=True)
        rows = [["report", str(self._report.path)]]
        is_uploaded = True
        if unusual_episodes := self.plan.split.dataset.findings.unusual_episodes():
            rows.append(["suspects", f"{folder.path / CHECK_PAGE} ({name_episodes(unusual_episodes)})"])
        if config.save_checkpoint and folder.last_good:
            rows.append(["policy", str(folder.last_good / POLICY)])
            if best := folder.best():
                rows.append(["best", f"{folder.path / 'checkpoints/best'} (step {best['step']})"])
            if config.policy.push_to_hub:
                is_uploaded = upload.push(folder.last_good / POLICY, config.policy, config.dataset, step, folder.lines)
        # Left unfinished, the run tries a failed upload again at the next --resume=true.
        if is_uploaded:
            folder.mark_finished(step)
        console.say(f"Finished in {time.monotonic() - self._began_at:,.0f} s.\n{console.table(rows)}")
        console.say(verdict.as_text(verdict.judge_run(folder.lines)))
