"""How well a policy's status told successes from failures in rollouts."""

from dataclasses import dataclass
from statistics import mean, median
from typing import Any

from vqtrain.runtime.status import Status

_LABELS = {
    "successes_called_finished": "of the successes were called finished within a second of the demonstrated end",
    "successes_called_lost": "of the successes were called lost",
    "failures_called_finished": "of the failures were called finished",
    "failures_called_lost": "of the failures were called lost",
}


@dataclass
class StatusTimes:
    """The first ticks at which an episode was called finished and lost."""

    fps: float
    seconds_after_success: float = 0  # for which the demonstrations go on
    finished_at: int | None = None
    lost_at: int | None = None

    def note(self, step: int, status: Status) -> None:
        if status.is_finished and self.finished_at is None:
            self.finished_at = step
        if status.is_lost and self.lost_at is None:
            self.lost_at = step


def score(episodes: list[tuple[bool | None, int, StatusTimes]]) -> dict[str, Any]:
    """Of each episode: its success, its length and its course."""
    successes, failures = ([(n, c) for success, n, c in episodes if bool(success) == own] for own in (True, False))
    calls = {
        "successes_called_finished": [
            c.finished_at is not None and abs((c.finished_at - n) / c.fps - c.seconds_after_success) <= 1
            for n, c in successes
        ],
        "successes_called_lost": [c.lost_at is not None and c.lost_at < n for n, c in successes],
        "failures_called_finished": [c.finished_at is not None for _, c in failures],
        "failures_called_lost": [c.lost_at is not None for _, c in failures],
    }
    early = [c.lost_at / n for n, c in failures if c.lost_at is not None]
    return {name: mean(map(float, own)) for name, own in calls.items() if own} | (
        {"lost_after": median(early)} if early else {}
    )


def describe(scores: dict[str, Any]) -> str:
    parts = [f"{scores[name]:.0%} {label}" for name, label in _LABELS.items() if name in scores]
    when = f", after {scores['lost_after']:.0%} of their time" if "lost_after" in scores else ""
    return f". Status: {'; '.join(parts)}{when}" if parts else ""
