"""The loop: update, log, save, evaluate, stop."""

import time

from vqtrain import console
from vqtrain.errors import RunError
from vqtrain.learning.batches import Batches
from vqtrain.learning.phases import Phase
from vqtrain.learning.status_table import build_status_table
from vqtrain.training.cuda_graph import updater_for
from vqtrain.training.evaluator import Evaluator
from vqtrain.training.journal import Journal
from vqtrain.training.signals import StopRequest, stopped

# Ranks poll each other for signals and saves this often. Polling at every step would make them wait for each other.
_SECONDS_BETWEEN_POLLS = 0.5
_MAX_STEPS_BETWEEN_POLLS = 25


class Loop:
    """Runs the remaining steps of one phase."""

    def __init__(
        self, phase: Phase, batches: Batches, evaluator: Evaluator, journal: Journal, stop: StopRequest
    ) -> None:
        self.phase = phase
        self.batches = batches
        self.evaluator = evaluator
        self.journal = journal
        self.stop = stop
        self.plan = journal.plan
        self.launch = journal.launch
        self.position = journal.position
        self.updater = updater_for(phase, self.launch, self.plan)
        self._saved_step = self.position.step
        self._logged = (self.position.step, time.perf_counter())
        self._polled = self._logged
        self._next_poll = 0

    def run(self) -> None:
        phase = self.phase
        plan = self.plan
        position = self.position
        # The run may have been stopped between a save and its evaluation.
        if plan.evaluates_at(position.step) and not self.journal.has_evaluation():
            self._evaluate()
        steps = range(position.step + 1, phase.steps.stop)
        with console.progress(phase.name, phase.steps[-1], position.step, self.batches.encoding_seconds) as show:
            stream = self.batches.stream(steps, position.n_samples, phase.observes)
            for step, batches in zip(steps, stream, strict=True):
                self.updater.update(step, batches)
                position.step = step
                position.n_samples += self.batches.global_size
                show(step, self._log() if plan.logs_at(step) else "")
                if step == plan.config.steps:
                    self._build_status_table()
                self.journal.after_step()
                if step >= self._next_poll or plan.saves_at(step):
                    self._save_or_stop()
                if plan.evaluates_at(step):
                    self._evaluate()

    def _log(self) -> str:
        self._refuse_divergence()
        step = self.position.step
        metrics = self.updater.metrics()
        now = time.perf_counter()
        seconds = (now - self._logged[1]) / (step - self._logged[0])
        rate = float(self.phase.pace(step).rate)
        self._logged = (step, now)
        progress = {"lr": rate, "samples": self.position.n_samples, "step_seconds": round(seconds, 6)}
        self.journal.log(self.phase, metrics | progress)
        return f"loss {metrics['loss']:.4g}  lr {rate:.2g}"

    def _build_status_table(self) -> None:
        model = self.phase.policy_model
        model.status_table = build_status_table(model.eval(), self.batches, self.launch.gather)

    def _save_or_stop(self) -> None:
        """Save if the plan, the clock or a signal says so. After a signal to any rank, stop too."""
        step = self.position.step
        signal, is_overdue = self._poll()
        if (signal or is_overdue or self.plan.saves_at(step)) and step != self._saved_step:
            self._refuse_divergence()
            self.journal.save(self.phase)
            self._saved_step = step
        if signal:
            raise stopped(signal, step, self.journal.folder.path, self.plan, self.launch)

    def _poll(self) -> tuple[int, int]:
        """Any rank's signal, and whether a save is overdue. The ranks also agree on when to ask next."""
        step = self.position.step
        now = time.perf_counter()
        step_microseconds = round(1e6 * (now - self._polled[1]) / max(1, step - self._polled[0]))
        signal, is_overdue, slowest = self.launch.max_over_ranks(
            self.stop.number, self.journal.is_save_overdue(), step_microseconds
        )
        self._polled = (step, now)
        if self.launch.n_ranks > 1:
            n_steps = int(1e6 * _SECONDS_BETWEEN_POLLS / max(1, slowest))
            self._next_poll = step + min(n_steps, _MAX_STEPS_BETWEEN_POLLS)
        return signal, is_overdue

    def _evaluate(self) -> None:
        self._refuse_divergence()
        evaluation = self.evaluator.evaluate(
            self.position.step, self.phase.policy_model, lambda: self.launch.is_stopping(bool(self.stop.number))
        )
        if evaluation:
            self.journal.log_evaluation(self.phase.policy_model, evaluation)
        else:
            self._save_or_stop()

    def _refuse_divergence(self) -> None:
        if (step := self.updater.first_bad_step(self.position.step)) is not None:
            rate_flag = "--policy.optimizer_lr" if self.phase.observes else "--policy.optimizer_vqvae_lr"
            raise self.launch.told_once(
                RunError(
                    f"The run diverged: a loss, gradient or weight was non-finite at step {step}, and was not saved. "
                    f"{self.journal.folder.describe_last_good()} Continue with --resume=true and a lower {rate_flag}."
                )
            )
