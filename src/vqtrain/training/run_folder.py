"""The run's folder. Only the first rank writes to it, and only while it holds the lock."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout
from torch import Tensor

from vqtrain import checkpoints
from vqtrain.checkpoints import CHECKPOINTS, METRICS, POLICY, TRAIN_CONFIG, checkpoint_folder, read_metrics, saved_steps
from vqtrain.errors import RunError, UsageError
from vqtrain.evaluation.tally import tried_steps
from vqtrain.files import PARTIAL, flush, json_bytes, read_json, rename, replace_file
from vqtrain.locks import lock_at
from vqtrain.policy_io import native
from vqtrain.policy_io.native import SavedPolicy

_FINISHED = ".finished"
_LOCK = ".lock"
_PROVENANCE = "provenance.jsonl"
# How long a virus scanner may keep a new checkpoint open.
_PATIENCE_SECONDS = 30

Line = dict[str, Any]


@dataclass
class Position:
    """How far a run has come. A resume needs only this, the weights and the optimizers' state."""

    run_id: str
    step: int
    n_samples: int
    global_batch_size: int
    data: dict[str, Any]  # what identifies the data
    branched_from: str | None = None
    format_version: int = checkpoints.FORMAT_VERSION

    @property
    def name(self) -> str:
        return f"{self.run_id}@{self.step}"


@dataclass
class Snapshot:
    position: Position
    policy: SavedPolicy
    raw_weights: dict[str, Tensor] | None  # the trained weights, if the policy's are a moving average
    optimizer_state: dict[str, Tensor]


def holds_run(path: Path) -> bool:
    return any(os.path.exists(path / name) for name in (TRAIN_CONFIG, METRICS)) or bool(saved_steps(path))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: list[Line] = []
        self.last_good: Path | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The lock ends with the process, so a dead run blocks nothing."""
        made = [folder for folder in (self.path, *self.path.parents) if not os.path.exists(folder)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = lock_at(self.path / _LOCK)
            lock.acquire()
        except Timeout as error:
            raise UsageError(
                f"Another run is writing to {self.path}. Stop it, or choose another --output_dir."
            ) from error
        except (OSError, NotImplementedError) as error:
            raise UsageError(f"Cannot write to {self.path}: {error}. Choose another --output_dir.") from error
        try:
            yield
        finally:
            lock.release()
            # A run that was refused leaves nothing behind.
            if made and not holds_run(self.path):
                with contextlib.suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.path}: {error.strerror or error}. {self.describe_last_good()} "
                "Free some disk space or restore write access, then run the command again with --resume=true."
            ) from error

    def describe_last_good(self) -> str:
        return f"The last good checkpoint is {self.last_good}." if self.last_good else "There is no checkpoint yet."

    def begin(self, config: dict[str, Any], step: int, checkpoint: Path | None) -> None:
        """Reset the folder to its state at `step`. Any later checkpoint is damaged, and is renamed."""
        self.last_good = checkpoint
        with self.writing():
            if checkpoint and checkpoint.parent.name == CHECKPOINTS:
                self.lines = read_metrics(checkpoint.parent.parent, step)
            (self.path / _FINISHED).unlink(missing_ok=True)
            for folder in (self.path, self.path / CHECKPOINTS, self.path / "videos"):
                for leftover in folder.glob(f".*{PARTIAL}"):
                    if leftover.is_dir():
                        shutil.rmtree(leftover)
                    else:
                        leftover.unlink()
            later_steps = [saved_step for saved_step in saved_steps(self.path) if saved_step > step]
            for later_step in later_steps:
                later = checkpoint_folder(self.path, later_step)
                n_earlier = len(list(later.parent.glob(f"{later.name}.damaged*")))
                rename(later, later.with_name(f"{later.name}.damaged{n_earlier or ''}"))
            replace_file(self.path / TRAIN_CONFIG, json_bytes(config))
            self._reset_metrics()

    def record_launch(self, launch: dict[str, Any]) -> None:
        """One line for each start or resume."""
        with self.writing(), (self.path / _PROVENANCE).open("a", newline="\n") as file:
            file.write(json.dumps(launch) + "\n")

    def _reset_metrics(self) -> None:
        """Truncates the file if possible, because Windows cannot replace a file that a viewer has open."""
        path = self.path / METRICS
        content = "".join(json.dumps(line) + "\n" for line in self.lines).encode()
        if path.is_file() and path.read_bytes().startswith(content):
            os.truncate(path, len(content))
        else:
            replace_file(path, content)

    def log(self, line: Line) -> None:
        self.lines.append(line)
        with self.writing(), (self.path / METRICS).open("a", newline="\n") as file:
            file.write(json.dumps(line) + "\n")

    def save(self, snapshot: Snapshot, config: dict[str, Any]) -> None:
        """Write to a temporary folder, flush, then rename, so that a checkpoint is either complete or absent."""
        final = checkpoint_folder(self.path, snapshot.position.step)
        temporary = final.with_name(f".{final.name}{PARTIAL}")
        try:
            with self.writing():
                (temporary / checkpoints.STATE).mkdir(parents=True)
                native.write_policy(temporary / POLICY, snapshot.policy)
                (temporary / POLICY / TRAIN_CONFIG).write_bytes(json_bytes(config))
                (temporary / checkpoints.POSITION).write_bytes(json_bytes(dataclasses.asdict(snapshot.position)))
                native.write_tensors(temporary / checkpoints.OPTIMIZERS, snapshot.optimizer_state)
                if snapshot.raw_weights:
                    native.write_tensors(temporary / checkpoints.RAW_WEIGHTS, snapshot.raw_weights)
                checkpoints.write_checksums(temporary)
                for path in [self.path / METRICS, *temporary.rglob("*"), temporary]:
                    flush(path)
                rename(temporary, final, _PATIENCE_SECONDS)
                flush(final.parent)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        self.last_good = final

    def best(self) -> Line | None:
        """The evaluation of the best checkpoint: by success, else offline. The later one wins a tie."""
        saved = set(saved_steps(self.path))
        for measure, sign in (("success_rate", 1), ("drift", -1), ("held_out_relative_error", -1)):
            if scored := [line for line in self.lines if line["step"] in saved and line.get(measure) is not None]:
                best = max(scored, key=lambda line: (sign * line[measure], line["step"]))
                return {"step": best["step"], measure: best[measure]}
        return None

    def mark_and_prune(self, keep: int, run_id: str, is_scheduled: Callable[[int], bool]) -> None:
        """Mark the best and the last checkpoint. Unless `keep` is 0, remove all but the best and that many newest.

        Scheduled checkpoints are also counted separately, so that timed saves and saves on a signal cannot displace
        them. A checkpoint that the run finished with, or that was tried on a robot, is always kept.
        """
        steps = saved_steps(self.path)
        best = self.best()
        marker = self.path / CHECKPOINTS / checkpoints.BEST
        with self.writing():
            if best:
                replace_file(marker, json_bytes(best))
            else:
                marker.unlink(missing_ok=True)
            self._link("best", best["step"] if best else None, run_id)
            self._link("last", max(steps, default=None), run_id)
            scheduled = [step for step in steps if is_scheduled(step)]
            for step in sorted(set(steps[:-keep]) - set(scheduled[-keep:])):
                folder = checkpoint_folder(self.path, step)
                is_valued = (best and step == best["step"]) or step in tried_steps(self.path)
                if not is_valued and _is_ours_alone(folder, run_id) and not _was_final(folder, step):
                    # Windows cannot move a folder in which a file is open. The next pruning tries again.
                    with contextlib.suppress(PermissionError):
                        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}{PARTIAL}")))

    def _link(self, name: str, step: int | None, run_id: str) -> None:
        link = self.path / CHECKPOINTS / name
        with contextlib.suppress(OSError):
            if link.is_symlink():
                link.unlink()
            elif _is_ours_alone(link, run_id):  # `cp -rL` turned the link into a copy, which would go stale.
                shutil.rmtree(link.rename(link.with_name(f".{name}{PARTIAL}")))
            if step is not None:
                link.symlink_to(checkpoint_folder(self.path, step).name, target_is_directory=True)

    def mark_finished(self, step: int) -> None:
        with self.writing():
            replace_file(self.path / _FINISHED, json_bytes(step))

    def is_finished_at(self, step: int) -> bool:
        return os.path.exists(self.path / _FINISHED) and (self.path / _FINISHED).read_bytes() == json_bytes(step)


def _was_final(checkpoint: Path, step: int) -> bool:
    with contextlib.suppress(UsageError):
        return bool(read_json(checkpoint / POLICY / TRAIN_CONFIG).get("steps") == step)
    return False


def _is_ours_alone(checkpoint: Path, run_id: str) -> bool:
    """Whether this run wrote the checkpoint and every file in it."""
    try:
        written = {*read_json(checkpoint / checkpoints.CHECKSUMS), checkpoints.CHECKSUMS}
        is_ours = read_json(checkpoint / checkpoints.POSITION).get("run_id") == run_id
    except UsageError:
        return False
    present = {path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if not path.is_dir()}
    return is_ours and present <= written and not checkpoint.is_symlink()
