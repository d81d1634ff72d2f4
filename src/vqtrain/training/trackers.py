"""TensorBoard, Weights & Biases and Trackio. A tracker that fails is dropped, and the run goes on."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from vqtrain import console
from vqtrain.config.privacy import without_local_paths
from vqtrain.errors import first_line, import_extra
from vqtrain.training.plan import RunPlan
from vqtrain.training.run_folder import Line, Position

# Without a network, a client would wait for ever to send what it holds.
_CLOSING_SECONDS = 30


class Tracker(Protocol):
    def __init__(self, plan: RunPlan, run: Path, position: Position) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self, has_failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, plan: RunPlan, run: Path, position: Position) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a killed run logged after its last checkpoint.
        self.writer: Any = SummaryWriter(str(run / "tensorboard"), purge_step=position.step + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def close(self, has_failed: bool) -> None:
        self.writer.close()


class WandB:
    def __init__(self, plan: RunPlan, run: Path, position: Position) -> None:
        flags = plan.config.wandb
        wandb = import_extra("wandb", "wandb")
        self.run = wandb.init(
            id=flags.run_id or position.run_id,
            resume="allow",
            name=plan.config.job_name,
            project=flags.project,
            entity=flags.entity,
            notes=flags.notes,
            mode=flags.mode,
            dir=run.absolute(),
            config=without_local_paths(plan.repeatable),
            # The command line and what the run prints hold local paths.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, finish_timeout=_CLOSING_SECONDS
            ),
        )
        # An axis of our own, because the client's must only rise, and a resume may repeat steps.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step} | values)

    def close(self, has_failed: bool) -> None:
        self.run.finish(exit_code=int(has_failed))


class Trackio:
    def __init__(self, plan: RunPlan, run: Path, position: Position) -> None:
        flags = plan.config.trackio
        self.run = import_extra("trackio", "trackio").init(
            project=flags.project,
            name=flags.run_name or f"{plan.config.job_name}-{position.run_id}",
            resume="allow",
            space_id=flags.space_id,
            private=flags.private is not False,
            config=without_local_paths(plan.repeatable),
            embed=False,
            capture_console=False,
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log(values, step=step)

    def close(self, has_failed: bool) -> None:
        self.run.finish()


class Trackers:
    def __init__(self, plan: RunPlan) -> None:
        """Raises if a tracker's package is missing."""
        kinds: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WandB, "trackio": Trackio}
        self._plan = plan
        self._wanted = {name: kind for name, kind in kinds.items() if getattr(plan.config, name).enable}
        self._open: dict[str, Tracker] = {}
        for name in self._wanted:
            import_extra(name, name)

    @contextlib.contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            console.warn(f"{name} failed ({first_line(error)}). The run goes on without it; metrics.jsonl has it all.")

    @contextlib.contextmanager
    def opened(self, run: Path, position: Position) -> Iterator[None]:
        for name, kind in self._wanted.items():
            with self._forgiving(name):
                self._open[name] = kind(self._plan, run, position)
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            for name, tracker in list(self._open.items()):
                with self._forgiving(name):
                    tracker.close(has_failed)

    def log(self, line: Line) -> None:
        group = line["phase"] if "loss" in line else "eval"
        values = {f"{group}/{name}": v for name, v in line.items() if isinstance(v, int | float) and name != "step"}
        for name, tracker in list(self._open.items()):
            with self._forgiving(name):
                tracker.log(line["step"], values)
