"""The loop: update, log, save, evaluate, stop."""

import os
import shlex
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.errors import RunError, Stopped, VQTrainError
from vqtrain.formats.native import SavedPolicy, Trained
from vqtrain.policy.model import VQBeT
from vqtrain.training import optimizers
from vqtrain.training.batches import Batches
from vqtrain.training.evaluator import Evaluator, is_due
from vqtrain.training.launch import Launch
from vqtrain.training.phases import Phase
from vqtrain.training.run_folder import Line, Position, RunFolder, Snapshot
from vqtrain.training.signals import StopRequest
from vqtrain.training.trackers import Trackers
from vqtrain.training.update import Updater


@dataclass
class Loop:
    config: TrainConfig
    launch: Launch
    folder: RunFolder
    model: VQBeT
    position: Position
    batches: Batches
    evaluator: Evaluator
    trackers: Trackers
    refresh_report: Callable[[VQBeT, bool], None]
    stop: StopRequest = field(default_factory=StopRequest)
    _saved_at: float = field(default_factory=time.monotonic)
    _logged_at: tuple[int, float] = (0, 0.0)

    def run(self, phase: Phase) -> None:
        """Take the steps of `phase` that are left."""
        config, position = self.config, self.position
        steps = range(position.step + 1, phase.steps.stop)
        updater = Updater(phase, self.launch, config.seed, config.optimizer.grad_clip_norm)
        self._logged_at = (position.step, time.monotonic())
        with console.progress(phase.name, steps[-1], position.step) as show:
            for step, batches in zip(
                steps, self.batches.stream(steps, position.n_samples, phase.observes), strict=True
            ):
                updater.update(step, batches)
                position.step, position.n_samples = step, position.n_samples + self.batches.global_size

                stop, is_time_to_save = self.launch.largest(self.stop.number, self._is_time_to_save())
                logs = step == phase.steps.start or is_due(step, config.log_freq, steps[-1])
                saves = stop or is_time_to_save or is_due(step, config.save_freq, steps[-1])
                evaluates = self.evaluator.is_due(step)
                if logs or saves or evaluates:
                    self._refuse_divergence(updater, check_weights=bool(saves or evaluates))
                show(step, self._log(phase, updater) if logs else "")
                if saves:
                    self._save(phase)
                if evaluates and not stop:
                    stop = self.evaluate(phase.published)
                if stop:
                    if not saves:
                        self._save(phase)
                    raise self.stopped(stop)
                if (logs or saves or evaluates) and step < config.steps:
                    self.refresh_report(phase.published, False)

    def _is_time_to_save(self) -> bool:
        return 0 < 60 * self.config.save_minutes < time.monotonic() - self._saved_at

    def _refuse_divergence(self, updater: Updater, check_weights: bool) -> None:
        step = updater.first_bad_step()
        if step is None and check_weights:
            # The last update's gradient can be finite and its result not.
            tensors = [tensor for name, tensor in self.model.state_dict().items() if not name.startswith("targets.")]
            is_finite = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
            step = self.position.step if self.launch.largest(not is_finite)[0] else None
        if step is not None:
            good = self.folder.last_good
            rate_flag = "--policy.optimizer_lr" if updater.phase.observes else "--policy.optimizer_vqvae_lr"
            raise self._told_once(
                RunError(
                    f"The run diverged: a loss, gradient or weight was non-finite at step {step}, and was not saved. "
                    f"{f'The last good checkpoint is {good}.' if good else 'There is no checkpoint yet.'} "
                    f"Go on with --resume=true and a lower {rate_flag}."
                )
            )

    def _log(self, phase: Phase, updater: Updater) -> str:
        step, metrics, now = self.position.step, updater.metrics(), time.monotonic()
        seconds = (now - self._logged_at[1]) / (step - self._logged_at[0])
        self._logged_at = (step, now)
        self._record(
            {"step": step, "phase": phase.name}
            | metrics
            | {"lr": phase.rate(step), "samples": self.position.n_samples, "step_seconds": round(seconds, 6)}
        )
        return f"loss {metrics['loss']:.4g}  lr {phase.rate(step):.2g}"

    def _record(self, line: Line) -> None:
        with self.launch.together():
            if self.launch.is_main:
                self.folder.log(line)
                self.trackers.log(line)

    def _save(self, phase: Phase) -> None:
        with self.launch.together():
            if self.launch.is_main and self.config.save_checkpoint:
                is_last = self.position.step == phase.steps[-1]
                trained: Trained = "policy" if phase.observes else "tokenizer" if is_last else "nothing"
                policy = SavedPolicy(self.config.policy, self.model.features, phase.published.state_dict(), trained)
                raw = None if phase.published is self.model else self.model.state_dict()
                state = optimizers.state_of(phase.optimizers, self.model)
                self.folder.save(Snapshot(self.position, policy, raw, state), self.config)
        self.tidy()
        self._saved_at = time.monotonic()

    def tidy(self, prune: bool = True) -> None:
        with self.launch.together():
            if self.launch.is_main:
                self.folder.tidy(self.config.keep_checkpoints if prune else 0, self.position.run_id)

    def evaluate(self, model: VQBeT) -> int:
        """Returns the signal that cut the evaluation short, or 0. A resume makes up for one that was."""
        step = self.position.step
        figures = self.evaluator.evaluate(step, model, lambda: self.launch.is_stopping(bool(self.stop.number)))
        if figures is None:
            return self.launch.largest(self.stop.number)[0]
        self._record({"step": step, "phase": "transformer"} | figures)
        self.tidy()
        return 0

    def stopped(self, number: int) -> VQTrainError:
        config, n_ranks = self.config, self.launch.n_ranks
        what = f"Stopped by {signal.Signals(number).name} at step {self.position.step}"
        if not config.save_checkpoint:
            return self._told_once(Stopped(f"{what}. Nothing was saved, as --save_checkpoint=false.", number))
        command = ["vqtrain"] if n_ranks == 1 else ["torchrun", f"--nproc_per_node={n_ranks}", "-m", "vqtrain"]
        command += ["--resume=true", f"--output_dir={self.folder.path}"]
        if self.launch.device_reason == "as asked":
            command.append(f"--policy.device={'cpu' if self.launch.device.type == 'cpu' else config.policy.device}")
        if ":" in (config.env.type or ""):
            command.append(f"--env.type={config.env.type}")
        how = shlex.join(command)
        if int(os.environ.get("LOCAL_WORLD_SIZE", n_ranks)) != n_ranks:
            how = "the same command on each machine, with --resume=true"
        return self._told_once(Stopped(f"{what}, and saved. To go on:\n  {how}", number))

    def _told_once(self, error: VQTrainError) -> VQTrainError:
        error.is_told_elsewhere = not self.launch.is_main
        return error
