"""Writes a run's metrics, checkpoints, trackers and report. Every rank calls it, but only the first rank writes."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from vqtrain import console
from vqtrain.checkpoints import POLICY, checkpoint_folder
from vqtrain.config.parsing import to_plain
from vqtrain.data.findings import name_episodes
from vqtrain.data.unusual.ranking import add_policy_errors
from vqtrain.errors import RunError, first_line
from vqtrain.evaluation import held_out, provenance, rollouts, scores, verdict
from vqtrain.evaluation.check_page import CHECK_PAGE, write_check
from vqtrain.evaluation.report import Report
from vqtrain.export import upload
from vqtrain.learning import optimizers
from vqtrain.learning.phases import Phase
from vqtrain.policy.model import VQBeT
from vqtrain.policy_io.native import SavedPolicy, Trained
from vqtrain.training.callbacks import Callback, RunInfo
from vqtrain.training.evaluator import Evaluation
from vqtrain.training.launch import Launch
from vqtrain.training.plan import RunPlan
from vqtrain.training.run_folder import Line, Position, RunFolder, Snapshot
from vqtrain.training.trackers import trackers_for

P = ParamSpec("P")


def _on_first_rank(method: Callable[Concatenate["Journal", P], None]) -> Callable[Concatenate["Journal", P], None]:
    """The other ranks wait, and fail if the first does, or if it is stuck."""

    @functools.wraps(method)
    def guarded(journal: "Journal", /, *arguments: P.args, **options: P.kwargs) -> None:
        with journal.launch.together(is_quick=True):
            if journal.launch.is_main:
                method(journal, *arguments, **options)

    return guarded


class Journal:
    def __init__(
        self,
        plan: RunPlan,
        launch: Launch,
        folder: RunFolder,
        position: Position,
        model: VQBeT,
        callbacks: Sequence[Callback],
    ) -> None:
        self.plan = plan
        self.launch = launch
        self.folder = folder
        self.position = position
        self._model = model
        self._saved_config = plan.repeatable
        self._callbacks = [*trackers_for(plan.config), *callbacks] if launch.is_main else []
        self._report = Report(folder.path, self._saved_config, plan.split)
        self._began_at = self._saved_at = time.monotonic()

    @property
    def _info(self) -> RunInfo:
        position = self.position
        return RunInfo(
            self.plan.config, self._saved_config, self.folder.path, position.run_id, position.step, self._model
        )

    @_on_first_rank
    def begin(self, checkpoint: Path | None, held: contextlib.ExitStack) -> None:
        self.folder.begin(self._saved_config, self.position.step, checkpoint)
        self.folder.record_launch(self._provenance())
        for callback in self._callbacks:
            held.enter_context(self._running(callback))
        # Pruning waits for a good save.
        self.folder.mark_and_prune(0, self.position.run_id, self.plan.saves_at)

    def _provenance(self) -> dict[str, Any]:
        return provenance.of_this_process(self.launch.device) | {
            "ranks": self.launch.n_ranks,
            "first_step": self.position.step + 1,
            "policy": self.plan.config.policy.path,
            "data_fingerprint": self.plan.data_identity["fingerprint"],
            "env": to_plain(self.plan.config.env) if self.plan.config.env.type else None,
        }

    @contextlib.contextmanager
    def _running(self, callback: Callback) -> Iterator[None]:
        callback.on_start(self._info)
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            callback.on_end(self._info, has_failed)

    def after_step(self) -> None:
        """No rank waits here."""
        for callback in self._callbacks:
            callback.on_step(self._info)

    def is_save_overdue(self) -> bool:
        return self.launch.is_main and 0 < 60 * self.plan.config.save_minutes < time.monotonic() - self._saved_at

    def has_evaluation(self) -> bool:
        """Whether this step's evaluation is already logged."""
        is_here = any(line["step"] == self.position.step and "loss" not in line for line in self.folder.lines)
        return self.launch.gather(is_here)[0]

    @_on_first_rank
    def log(self, phase: Phase, figures: Line) -> None:
        self._record(phase.policy_model, phase.name, figures)

    def _record(self, model: VQBeT, phase: str, figures: Line) -> None:
        line = {"step": self.position.step, "phase": phase} | figures
        self.folder.log(line)
        for callback in self._callbacks:
            hook = callback.on_log if "loss" in line else callback.on_evaluation
            hook(self._info, copy.deepcopy(line))
        if self.position.step < self.plan.config.steps:
            self._report.refresh(model, self.folder.lines, self.position.step, is_urgent=False)

    @_on_first_rank
    def log_evaluation(self, model: VQBeT, evaluation: Evaluation) -> None:
        step = self.position.step
        figures: Line = dict(evaluation.errors)
        if figures:
            console.say(f"Step {step}: {scores.headline(evaluation.errors)}")
        if evaluation.rollouts:
            outcomes = rollouts.score(evaluation.rollouts)
            origin = provenance.of_an_evaluation(model.device, self.folder.path, step, self.plan.config.env)
            results = {"step": step, "provenance": origin} | outcomes
            with self.folder.writing():
                rollouts.write_results(self.folder.path, results, evaluation.rollouts)
            console.say(f"Step {step}: {rollouts.describe(outcomes)}")
            figures = figures | {name: value for name, value in outcomes.items() if name != "episodes"}
        self._record(model, "transformer", figures)
        self.folder.mark_and_prune(self.plan.config.keep_checkpoints, self.position.run_id, self.plan.saves_at)

    @_on_first_rank
    def save(self, phase: Phase) -> None:
        if self.plan.config.save_checkpoint:
            trained: Trained
            if phase.observes:
                trained = "policy"
            elif self.position.step == phase.steps[-1]:
                trained = "tokenizer"
            else:
                trained = "nothing"
            policy = SavedPolicy(phase.model.config, self.plan.features, phase.policy_model.state_dict(), trained)
            raw = None if phase.policy_model is phase.model else phase.model.state_dict()
            state = optimizers.state_of(phase.optimizers, phase.model)
            self.folder.save(Snapshot(self.position, policy, raw, state), self._saved_config)
            for callback in self._callbacks:
                callback.on_save(self._info, checkpoint_folder(self.folder.path, self.position.step))
        self.folder.mark_and_prune(self.plan.config.keep_checkpoints, self.position.run_id, self.plan.saves_at)
        self._saved_at = time.monotonic()

    def _check_episodes(self, model: VQBeT) -> None:
        split = self.plan.split
        try:
            add_policy_errors(split, held_out.episode_errors(model.eval(), split), split.dataset.findings)
            write_check(self.folder.path, split.dataset.as_recorded, split.dataset.findings)
        except (OSError, RunError) as error:
            console.warn(f"{CHECK_PAGE} could not be written ({first_line(error)}). The policy is not affected.")

    def finish(self, model: VQBeT) -> None:
        # An upload may take long.
        with self.launch.together():
            if self.launch.is_main:
                self._finish(model)

    def _finish(self, model: VQBeT) -> None:
        config = self.plan.config
        folder = self.folder
        step = self.position.step
        self._check_episodes(model)
        self._report.refresh(model, folder.lines, step, is_urgent=True)
        rows = [["report", str(self._report.path)]]
        is_uploaded = True
        if unusual_episodes := self.plan.split.dataset.findings.unusual_episodes():
            rows.append(["unusual", f"{folder.path / CHECK_PAGE} ({name_episodes(unusual_episodes)})"])
        if config.save_checkpoint and folder.last_good:
            rows.append(["policy", str(folder.last_good / POLICY)])
            if best := folder.best():
                rows.append(["best", f"{folder.path / 'checkpoints/best'} (step {best['step']})"])
            if config.policy.push_to_hub:
                is_uploaded = upload.push(folder.last_good / POLICY, config.policy, config.dataset, step, folder.lines)
        # If the upload failed, the run stays unfinished, so the next --resume=true tries it again.
        if is_uploaded:
            folder.mark_finished(step)
        console.say(f"Finished in {time.monotonic() - self._began_at:,.0f} s.\n{console.table(rows)}")
        console.say(f"\n{verdict.judge_run(folder.lines).as_text()}")
        if numbers := scores.as_text(verdict.newest_scores(folder.lines)):
            console.say(f"\n{numbers}")
