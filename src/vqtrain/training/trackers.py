"""TensorBoard, Weights & Biases and Trackio. A tracker that fails is dropped, and the run continues."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.config.privacy import without_local_paths
from vqtrain.errors import first_line, import_extra
from vqtrain.training.callbacks import Callback, RunInfo

# Without a network, a client would wait forever to send its data.
_CLOSING_SECONDS = 30
# Shown next to the hyperparameters, in TensorBoard's table of runs.
_TABLE_SCORES = ("eval/success_rate", "eval/chunk_error", "eval/drift", "transformer/loss")


class Tracker(Callback):
    """Each one needs the extra of its `name`."""

    name: str
    _is_open = False

    def open(self, run: RunInfo) -> None:
        raise NotImplementedError

    def log(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def close(self, has_failed: bool) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def _dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_open = False
            console.warn(f"{self.name} failed ({first_line(error)}). The run continues without it. See metrics.jsonl.")

    def on_start(self, run: RunInfo) -> None:
        with self._dropped_on_error():
            self.open(run)
            self._is_open = True

    def on_log(self, run: RunInfo, metrics: dict[str, Any]) -> None:
        self._send(metrics["phase"], metrics)

    def on_evaluation(self, run: RunInfo, scores: dict[str, Any]) -> None:
        self._send("eval", scores)

    def _send(self, group: str, line: dict[str, Any]) -> None:
        if self._is_open:
            with self._dropped_on_error():
                values = dict(_numbers(group, {name: value for name, value in line.items() if name != "step"}))
                self.log(line["step"], values)

    def on_end(self, run: RunInfo, has_failed: bool) -> None:
        if self._is_open:
            with self._dropped_on_error():
                self.close(has_failed)


def _numbers(path: str, value: Any) -> Iterator[tuple[str, float]]:
    """Every number, by a path such as `eval/joints/elbow/policy`."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _numbers(f"{path}/{name}", member)
    elif isinstance(value, list):
        for member in value:
            if isinstance(member, dict):
                yield from _numbers(f"{path}/{member.get('name') or member.get('task')}", member)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path, value


class TensorBoard(Tracker):
    name = "tensorboard"
    writer: Any

    def open(self, run: RunInfo) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        # Hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.step + 1)
        settings = {name: _as_hyperparameter(value) for name, value in _leaves(without_local_paths(run.saved_config))}
        # Not `add_hparams`, which starts a second run and logs a false value for each score.
        assert self.writer.file_writer
        for summary in hparams(settings, dict.fromkeys(_TABLE_SCORES, 0.0)):
            self.writer.file_writer.add_summary(summary, run.step + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def close(self, has_failed: bool) -> None:
        self.writer.close()


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _as_hyperparameter(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else json.dumps(value)


class WandB(Tracker):
    name = "wandb"

    def open(self, run: RunInfo) -> None:
        flags = run.config.wandb
        wandb = import_extra("wandb", "wandb")
        self.run = wandb.init(
            id=flags.run_id or run.run_id,
            resume="allow",
            name=run.config.job_name,
            project=flags.project,
            entity=flags.entity,
            notes=flags.notes,
            mode=flags.mode,
            dir=run.folder.absolute(),
            config=without_local_paths(run.saved_config),
            # The command line and what the run prints hold local paths.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, finish_timeout=_CLOSING_SECONDS
            ),
        )
        # A custom x axis, because the client's own step must increase, and a resume may repeat steps.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step} | values)

    def close(self, has_failed: bool) -> None:
        self.run.finish(exit_code=int(has_failed))


class Trackio(Tracker):
    name = "trackio"

    def open(self, run: RunInfo) -> None:
        flags = run.config.trackio
        self.run = import_extra("trackio", "trackio").init(
            project=flags.project,
            name=flags.run_name or f"{run.config.job_name}-{run.run_id}",
            resume="allow",
            space_id=flags.space_id,
            private=flags.private is not False,
            config=without_local_paths(run.saved_config),
            embed=False,
            capture_console=False,
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log(values, step=step)

    def close(self, has_failed: bool) -> None:
        self.run.finish()


def trackers_for(config: TrainConfig) -> list[Tracker]:
    """Raises if a tracker's package is missing."""
    known: list[Tracker] = [TensorBoard(), WandB(), Trackio()]
    trackers = [tracker for tracker in known if getattr(config, tracker.name).enable]
    for tracker in trackers:
        import_extra(tracker.name, tracker.name)
    return trackers
