"""What reading a dataset turned up: assumptions to mention, and problems that stop training."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from vqtrain.errors import UsageError

_PROBLEMS_SHOWN = 5


def as_flag(name: str, values: Iterable[object]) -> str:
    """A list flag that can be pasted into any shell."""
    return f"--{name}='[" + ",".join(map(str, values)).replace("'", "'\\''") + "]'"


def name_episodes(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    listed = ", ".join(map(str, ordered[:8])) + (f" and {len(ordered) - 8} more" if len(ordered) > 8 else "")
    return f"episode{'s' if len(ordered) > 1 else ''} {listed}"


@dataclass
class Findings:
    """Collects instead of raising, so that the user hears of everything at once."""

    already_excluded: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    bad_episodes: set[int] = field(default_factory=set)
    reasons: dict[int, list[str]] = field(default_factory=dict)  # by episode, the warnings and problems that name it
    cameras: list[str] = field(default_factory=list)
    bad_cameras: set[str] = field(default_factory=set)
    is_any_episode_sound: bool = True
    has_lost_episodes: bool = False

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str, episodes: Collection[int] = ()) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self._suspect(episodes, text)

    def problem(self, text: str, episodes: Collection[int] = (), camera: str | None = None) -> None:
        self.problems.append(text)
        self.bad_episodes.update(episodes)
        self._suspect(episodes, text)
        self.bad_cameras.update([camera] if camera else [])

    def _suspect(self, episodes: Iterable[int], reason: str) -> None:
        for episode in episodes:
            self.reasons.setdefault(episode, []).append(reason)

    def remedy(self) -> list[str]:
        ways = []
        if self.bad_episodes and self.is_any_episode_sound:
            skipped = sorted({*self.already_excluded, *self.bad_episodes})
            ways.append(f"To go on without those episodes: {as_flag('dataset.exclude_episodes', skipped)}")
        if self.bad_cameras:
            sound = [camera for camera in self.cameras if camera not in self.bad_cameras]
            ways.append(f"To go on without those cameras: {as_flag('dataset.camera_keys', sound)}")
        if self.bad_episodes and not ways:
            ways.append("No episode is sound. Fetch or mend the files.")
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
