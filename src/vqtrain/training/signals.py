"""Turning a signal into a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from vqtrain import shell
from vqtrain.errors import Stopped, VQTrainError
from vqtrain.training.launch import Launch
from vqtrain.training.plan import RunPlan

_STOPPING = ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"]


class StopRequest:
    """`number` is that of the first signal received, or 0."""

    def __init__(self) -> None:
        self.number = 0
        self._was_interrupted = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._was_interrupted:
                os._exit(128 + number)
            self._was_interrupted = True
            # Not print, which is not re-entrant.
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving, then stopping. A second Ctrl+C exits at once.\n")
        self.number = self.number or number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        names = _STOPPING if threading.current_thread() is threading.main_thread() else []
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        # Under nohup, closing the terminal must not stop the run.
        numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)


def stopped(number: int, step: int, run: Path, plan: RunPlan, launch: Launch) -> VQTrainError:
    """The error that ends a stopped run, with the command that resumes it."""
    config = plan.config
    n_ranks = launch.n_ranks
    what = f"Stopped by {signal.Signals(number).name} at step {step}"
    if not config.save_checkpoint:
        return launch.told_once(Stopped(f"{what}. Nothing was saved, because --save_checkpoint=false.", number))
    command = ["vqtrain"] if n_ranks == 1 else ["torchrun", f"--nproc_per_node={n_ranks}", "-m", "vqtrain"]
    command += ["--resume=true", f"--output_dir={run}"]
    if launch.device_reason == "as asked":
        command.append(f"--policy.device={'cpu' if launch.device.type == 'cpu' else config.policy.device}")
    if ":" in (config.env.type or ""):
        command.append(f"--env.type={config.env.type}")
    if config.discover_packages_path:
        command.append(f"--discover_packages_path={config.discover_packages_path}")
    how = shell.command(command)
    if int(os.environ.get("LOCAL_WORLD_SIZE", n_ranks)) != n_ranks:
        how = "the same command on each machine, with --resume=true"
    return launch.told_once(Stopped(f"{what}, and saved. To continue:\n  {how}", number))
