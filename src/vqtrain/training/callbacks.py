"""How other code follows a run. The trackers are callbacks too."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vqtrain.config.commands import TrainConfig
from vqtrain.policy.model import VQBeT


@dataclass
class RunInfo:
    config: TrainConfig  # with the derived settings filled in
    saved_config: dict[str, Any]  # the same, as train_config.json has it
    folder: Path
    run_id: str  # A resume keeps it.
    step: int  # the last one that is done, counting both phases
    model: VQBeT  # the weights that are being trained. Read them, and do not change them.


class Callback:
    """Define any of these methods. Only the first rank calls them, and an exception in one ends the run."""

    def on_start(self, run: RunInfo) -> None:
        """Before the first step, of a new run or of a resume."""

    def on_step(self, run: RunInfo) -> None:
        """After each update."""

    def on_log(self, run: RunInfo, metrics: dict[str, Any]) -> None:
        """With a line of training metrics, as metrics.jsonl gets it."""

    def on_evaluation(self, run: RunInfo, scores: dict[str, Any]) -> None:
        """With a line of held-out or rollout scores, likewise."""

    def on_save(self, run: RunInfo, checkpoint: Path) -> None:
        """After a checkpoint is completely written."""

    def on_end(self, run: RunInfo, has_failed: bool) -> None:
        """However the run ends, unless it is killed. A run that is stopped by a signal has failed too."""
