"""How well a policy's status told successes from failures in rollouts."""

from dataclasses import dataclass
from statistics import mean, median
from typing import Any

from vqtrain.runtime.status import Status

_LABELS = {
    "successes_called_finished": "of the successes reported 'finished' on time (within 1 s)",
    "successes_called_lost": "of the successes reported 'lost'",
    "failures_called_finished": "of the failures reported 'finished'",
    "failures_called_lost": "of the failures reported 'lost'",
}


@dataclass
class StatusTimes:
    """The first control steps at which an episode was called finished and lost."""

    fps: float
    seconds_after_success: float = 0  # how long the demonstrations continue after a success
    finished_at: int | None = None
    lost_at: int | None = None

    def note(self, step: int, status: Status) -> None:
        if status.is_finished and self.finished_at is None:
            self.finished_at = step
        if status.is_lost and self.lost_at is None:
            self.lost_at = step


def score(episodes: list[tuple[bool | None, int, StatusTimes]]) -> dict[str, Any]:
    """Each episode is given as its success, its length and its status times."""
    successes = [(length, times) for success, length, times in episodes if success]
    failures = [(length, times) for success, length, times in episodes if not success]
    calls = {
        "successes_called_finished": [
            times.finished_at is not None
            and abs((times.finished_at - length) / times.fps - times.seconds_after_success) <= 1
            for length, times in successes
        ],
        "successes_called_lost": [times.lost_at is not None and times.lost_at < length for length, times in successes],
        "failures_called_finished": [times.finished_at is not None for _, times in failures],
        "failures_called_lost": [times.lost_at is not None for _, times in failures],
    }
    scores = {name: mean(map(float, flags)) for name, flags in calls.items() if flags}
    lost_after = [times.lost_at / length for length, times in failures if times.lost_at is not None]
    if lost_after:
        scores["lost_after"] = median(lost_after)
    return scores


def describe(scores: dict[str, Any]) -> str:
    parts = [f"{scores[name]:.0%} {label}" for name, label in _LABELS.items() if name in scores]
    when = f", typically after {scores['lost_after']:.0%} of the episode" if "lost_after" in scores else ""
    return f"\nThe policy's status: {'; '.join(parts)}{when}" if parts else ""
