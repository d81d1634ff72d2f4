"""`train`: from a config to a finished run."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.config.parsing import checked_copy
from vqtrain.data.loading import load_dataset
from vqtrain.errors import RunError, UsageError, VQTrainError, first_line
from vqtrain.evaluation.report import Report
from vqtrain.export import upload
from vqtrain.files import dated_folder
from vqtrain.formats.checkpoints import POLICY, checkpoint_folder
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_weights, restore
from vqtrain.training import optimizers, preparation, resume
from vqtrain.training.batches import Batches
from vqtrain.training.evaluator import Evaluator
from vqtrain.training.launch import Launch, keep_freed_memory, launched
from vqtrain.training.loop import Loop
from vqtrain.training.phases import tokenizer_phase, transformer_phase
from vqtrain.training.preparation import Data
from vqtrain.training.run_folder import Position, RunFolder, Snapshot, repeatable
from vqtrain.training.trackers import Trackers


def train(config: TrainConfig) -> Path:
    """Train, or resume, as `config` says, and return the run's folder. `config` is left as it is."""
    config = checked_copy(config)
    config.validate()
    _make_paths_absolute(config)
    with _failures_explained(), launched(config) as launch, contextlib.ExitStack() as held:
        folder = RunFolder(launch.gather(config.output_dir or dated_folder("train", config.job_name))[0])
        checkpoint = None
        with launch.together():
            if launch.is_main:
                held.enter_context(folder.locked())
                checkpoint = resume.find_checkpoint(config, folder.path)
        checkpoint = launch.gather(checkpoint)[0]
        with launch.together():
            _adopt_launcher_settings(config, launch)
            changes = resume.reconcile(config, checkpoint) if checkpoint else []
            config.fill_schedule()
            step = resume.read_position(checkpoint).step if checkpoint else 0
        end = max(step, config.steps)
        has_its_policy = step == end or not config.save_checkpoint
        if launch.gather(has_its_policy and folder.is_finished_at(end))[0]:
            console.say(f"The run in {folder.path} is complete at step {end}. For more, raise --steps.")
            return folder.path
        with launch.together():
            if step > config.steps:
                raise UsageError(f"The run is unfinished, but at step {step}, past --steps={config.steps}. Raise that.")
        for change in changes:
            console.say(change)
        _Run(config, launch, folder, checkpoint).finish()
        return folder.path


def _make_paths_absolute(config: TrainConfig) -> None:
    """So that a resume works from any directory."""
    root = config.dataset.root
    config.dataset.root = [path.absolute() for path in root] if isinstance(root, list) else root and root.absolute()


def _adopt_launcher_settings(config: TrainConfig, launch: Launch) -> None:
    """So that a resume or a repeat without that launcher computes alike."""
    if launch.accelerator.mixed_precision == "bf16":
        config.mixed_precision = config.mixed_precision or "bf16"
    if launch.is_compiled:
        config.compile = True


@contextlib.contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except VQTrainError:
        raise
    except (RuntimeError, MemoryError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
            raise RunError(
                f"Out of memory ({first_line(error)}). Lower --batch_size, and raise --gradient_accumulation_steps to "
                "keep the global batch; then --resume=true goes on. --mixed_precision=bf16 and, in a new run, a "
                "smaller --policy.image_size help too."
            ) from error
        if isinstance(error, torch.distributed.DistError) or "gloo" in text:
            raise RunError(
                f"Lost contact with another rank ({first_line(error)}). Its own output has the cause; "
                "--resume=true goes on from the last checkpoint."
            ) from error
        raise


class _Run:
    def __init__(self, config: TrainConfig, launch: Launch, folder: RunFolder, checkpoint: Path | None) -> None:
        self.config, self.launch, self.folder, self.checkpoint = config, launch, folder, checkpoint
        with launch.together():
            self.trackers = Trackers(config)
            if config.policy.push_to_hub and launch.is_main:
                upload.check_credentials(config.policy)
            self.saved = resume.read_snapshot(checkpoint) if checkpoint else None
            self.data, self.model = self._resumed(self.saved) if self.saved else self._begun()
            self.model.to(launch.device)
            self.batches = Batches(
                config, self.data.dataset, self.data.rows, launch.device, launch.rank, launch.n_ranks
            )
            self.evaluator = Evaluator(config, launch, folder, self.data, self.model)
            preparation.rehearse(self.model, self.batches, launch.accelerator.mixed_precision)
        self.position = self._position()
        self.report = Report(folder.path, repeatable(config), self.data.dataset, self.data.held_out)

    def _begun(self) -> tuple[Data, VQBeT]:
        start = preparation.starting_policy(self.config)
        data = Data.split(load_dataset(preparation.data_request(self.config, start)), self.config)
        return data, preparation.new_model(self.config, data, start)

    def _resumed(self, saved: Snapshot) -> tuple[Data, VQBeT]:
        data = Data.split(load_dataset(preparation.data_request(self.config, saved.policy)), self.config)
        resume.check_data(saved.position.data, data.identity())
        saved.policy = dataclasses.replace(saved.policy, config=self.config.policy)
        model = restore(saved.policy)
        if saved.raw_weights:
            load_weights(model, saved.raw_weights, "The saved weights")
        return data, model

    def _position(self) -> Position:
        identity, size = self.data.identity(), self.batches.global_size
        run_id, first_identity = self.launch.gather((secrets.token_hex(6), identity))[0]
        with self.launch.together():
            if identity != first_identity:
                raise UsageError(f"The ranks read different data: {first_identity} and {identity}. Copy it afresh.")
        if not self.saved:
            return Position(run_id, 0, 0, size, identity)
        saved = self.saved.position
        if saved.global_batch_size != size:
            console.warn(
                f"The global batch was {saved.global_batch_size} and is now {size}. The samples go on in the same "
                "order, at the same learning rate. --batch_size or --gradient_accumulation_steps can restore it."
            )
        if self.checkpoint != checkpoint_folder(self.folder.path, saved.step):
            saved = dataclasses.replace(saved, run_id=run_id, branched_from=saved.name)
        return dataclasses.replace(saved, global_batch_size=size)

    def _summarize(self) -> None:
        config, launch, boundary = self.config, self.launch, self.config.policy.n_vqvae_training_steps or 0
        precision = "bf16" if launch.accelerator.mixed_precision == "bf16" else "float32"
        factors = f"{config.batch_size} x {launch.n_ranks} ranks x {config.gradient_accumulation_steps} accumulated"
        rows = [
            ["device", f"{launch.device} ({launch.device_reason}), {precision}{', compiled' * launch.is_compiled}"],
            *preparation.describe(self.data, self.model.features),
            ["parameters", f"{sum(parameter.numel() for parameter in self.model.parameters()):,}"],
            ["global batch", f"{self.batches.global_size} = {factors}"],
            ["steps", f"{boundary:,} for the tokenizer, then {config.steps - boundary:,} for the transformer"],
            ["output", str(self.folder.path)],
        ]
        if self.checkpoint:
            rows.append(["resuming", f"after step {self.position.step}, from {self.checkpoint}"])
        elif config.policy.path:
            rows.append(
                ["fine-tuning", f"{config.policy.path}, {'with a new' if boundary else 'keeping its'} tokenizer"]
            )
        console.say(console.table(rows))

    def _refresh_report(self, model: VQBeT, is_urgent: bool) -> None:
        with self.launch.together():
            if self.launch.is_main:
                self.report.refresh(model, self.folder.lines, self.position.step, is_urgent)

    def finish(self) -> None:
        config, launch, folder, position, model = self.config, self.launch, self.folder, self.position, self.model
        started = time.monotonic()
        loop = Loop(
            config, launch, folder, model, position, self.batches, self.evaluator, self.trackers, self._refresh_report
        )
        with loop.stop.listening(), contextlib.ExitStack() as held:
            self._summarize()
            keep_freed_memory()
            with launch.together():
                if launch.is_main:
                    folder.begin(config, position.step, self.checkpoint)
                    held.enter_context(self.trackers.opened(folder.path, position))
            loop.tidy(prune=False)
            self._run_phases(loop)
            with launch.together():
                if launch.is_main:
                    self._hand_over(time.monotonic() - started)

    def _run_phases(self, loop: Loop) -> None:
        config, model, step = self.config, self.model, self.position.step
        state = self.saved.optimizer_state if self.saved else {}
        average = restore(self.saved.policy).to(model.device) if self.saved and self.saved.raw_weights else None
        self.saved = None
        if step < (config.policy.n_vqvae_training_steps or 0):
            phase = tokenizer_phase(model, config, self.batches)
            optimizers.load_state(phase.optimizers, model, state)
            loop.run(phase)
        phase = transformer_phase(model, config, average)
        optimizers.load_state(phase.optimizers, model, state)
        del state
        was_evaluated = any(line["step"] == step and "loss" not in line for line in self.folder.lines)
        if (
            self.evaluator.is_due(step)
            and not self.launch.gather(was_evaluated)[0]
            and (stop := loop.evaluate(phase.published))
        ):
            raise loop.stopped(stop)
        if step < config.steps:
            loop.run(phase)
        self._refresh_report(phase.published, is_urgent=True)

    def _hand_over(self, seconds: float) -> None:
        config, folder = self.config, self.folder
        rows = [["report", str(self.report.path)]]
        is_uploaded = True
        if config.save_checkpoint and folder.last_good:
            rows.append(["policy", str(folder.last_good / POLICY)])
            if best := folder.best():
                rows.append(["best", f"{folder.path / 'checkpoints/best'} (step {best['step']})"])
            if config.policy.push_to_hub:
                is_uploaded = upload.push(folder.last_good / POLICY, config, folder.lines)
        # A failed upload is tried again by the next --resume=true.
        if is_uploaded:
            folder.mark_finished(self.position.step)
        console.say(f"Finished in {seconds:,.0f} s.\n{console.table(rows)}")
