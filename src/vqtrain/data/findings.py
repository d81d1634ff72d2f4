"""What was found while reading a dataset: assumptions to mention, and problems that stop training."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from vqtrain import shell
from vqtrain.errors import UsageError

_PROBLEMS_SHOWN = 5


def as_flag(name: str, values: Iterable[object]) -> str:
    """A list flag, to be pasted."""
    return f"--{name}=" + shell.quoted(f"[{','.join(map(str, values))}]")


def name_episodes(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    listed = ", ".join(map(str, ordered[:8])) + (f" and {len(ordered) - 8} more" if len(ordered) > 8 else "")
    return f"episode{'s' if len(ordered) > 1 else ''} {listed}"


@dataclass
class Findings:
    """Collects instead of raising, so that the user sees every problem at once."""

    already_excluded: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    bad_episodes: set[int] = field(default_factory=set)
    # By episode, the reasons why it is unusual, each with its severity.
    reasons: dict[int, dict[str, float]] = field(default_factory=dict)
    n_episodes: int = 0  # of those that could be read
    episode_errors: dict[int, float] = field(default_factory=dict)  # under a trained policy
    cameras: list[str] = field(default_factory=list)
    bad_cameras: set[str] = field(default_factory=set)
    is_any_episode_usable: bool = True
    has_lost_episodes: bool = False

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str, episodes: Collection[int] = (), severity: float = 1) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            for episode in episodes:
                self.unusual(episode, text, severity)

    def problem(self, text: str, episodes: Collection[int] = (), camera: str | None = None) -> None:
        self.problems.append(text)
        self.bad_episodes.update(episodes)
        self.bad_cameras.update([camera] if camera else [])
        for episode in episodes:
            self.unusual(episode, text, math.inf)

    def unusual(self, episode: int, reason: str, severity: float) -> None:
        self.reasons.setdefault(int(episode), {})[reason] = severity

    def unusual_episodes(self) -> dict[int, list[str]]:
        """Each unusual episode's reasons, worst episode first. Warnings that name most episodes are ignored."""
        counts = Counter(reason for reasons in self.reasons.values() for reason in reasons)
        general = {text for text in self.warnings if counts[text] > max(1, self.n_episodes / 2)}
        specific = {
            e: {r: s for r, s in reasons.items() if r not in general} for e, reasons in sorted(self.reasons.items())
        }
        return {e: list(specific[e]) for e in sorted(specific, key=lambda e: -sum(specific[e].values())) if specific[e]}

    def flag_without_unusual(self) -> str:
        return as_flag("dataset.exclude_episodes", sorted({*self.already_excluded, *self.unusual_episodes()}))

    def as_json(self) -> dict[str, Any]:
        return {
            "problems": self.problems,
            "remedies": self.remedy(),
            "warnings": self.warnings,
            "assumptions": self.notes,
            "suspects": [
                {"episode": episode, "reasons": reasons} for episode, reasons in self.unusual_episodes().items()
            ],
            "episode_errors": [{"episode": episode, "error": error} for episode, error in self.episode_errors.items()],
        }

    def remedy(self) -> list[str]:
        ways = []
        if self.bad_episodes and self.is_any_episode_usable:
            skipped = sorted({*self.already_excluded, *self.bad_episodes})
            ways.append(f"To continue without those episodes: {as_flag('dataset.exclude_episodes', skipped)}")
        if self.bad_cameras:
            usable = [camera for camera in self.cameras if camera not in self.bad_cameras]
            ways.append(f"To continue without those cameras: {as_flag('dataset.camera_keys', usable)}")
        if self.bad_episodes and not ways:
            ways.append(
                "No episode is usable. If the problem is in a column that you do not need, name the others with "
                "--dataset.state_keys and --dataset.camera_keys. Otherwise download the files again, or repair them."
            )
        return ways

    def raise_problems(self) -> None:
        if not self.problems:
            return
        lines = self.problems[:_PROBLEMS_SHOWN]
        if hidden := len(self.problems) - len(lines):
            lines.append(f"... and {hidden} more; `vqtrain check` lists them all.")
        raise UsageError(
            "\n".join(["The data cannot be used as it is:", *(f"  {line}" for line in lines), *self.remedy()])
        )
