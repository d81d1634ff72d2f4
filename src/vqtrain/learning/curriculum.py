"""Which timesteps are imitated, and how often."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.console import count
from vqtrain.data.dataset import Dataset, Split
from vqtrain.data.recording import Role
from vqtrain.errors import UsageError
from vqtrain.learning import settings
from vqtrain.learning.pauses import active_stretches
from vqtrain.learning.waits import without_waits

_LEFT_OUT = {
    Role.POLICY: "driven by a policy",
    Role.FAILURE: "marked as failed",
    Role.DISCARDED: "marked as discarded, or in no mask",
    Role.OTHER_RATE: "recorded at another rate",
    Role.NO_IMAGE: "without an image",
    Role.UNWRITTEN: "of zeros",
}


def imitated(split: Split, config: DatasetConfig, may_remember: bool = True) -> Split:
    """Drops the timesteps that are marked as not to be imitated, single ones between two gaps, and the waits."""
    dataset = split.dataset
    if config.keep_all_rows:
        return split
    first, last = dataset.stretch_bounds(np.arange(len(dataset.actions)))
    is_kept = dataset.is_imitated & (first < last)
    if is_kept.any() and not is_kept.all():
        dataset = dataset.keeping(is_kept)
    if config.skip_waits:
        dataset = without_waits(dataset, may_remember)
    filtered = split.on(dataset)
    if not filtered.training:
        raise UsageError(
            "All usable timesteps are in held-out episodes, so there is nothing to train on. Pass "
            "--dataset.eval_split=0."
        )
    return filtered


def with_new_episodes(split: Split, known: set[str]) -> Split:
    """Marks the new episodes: corrections, and any episode whose digest is not in `known`."""
    dataset = split.dataset
    digests = split.dataset.as_recorded.digests
    new = [e for e in dataset.episodes if not dataset.is_whole(e) or (known and digests[e] not in known)]
    return replace(split, new=new if set(split.training) - set(new) else [])


@dataclass(frozen=True)
class Curriculum:
    split: Split
    stretches: dict[int, list[range]]  # by episode, the timesteps at which a sample may start
    start_repeats: int

    @classmethod
    def of(cls, split: Split, config: DatasetConfig, policy: PolicyConfig) -> "Curriculum":
        """`split` has only imitated timesteps."""
        dataset = split.dataset
        if config.skip_leading_pauses and not config.keep_all_rows:
            return cls(split, active_stretches(dataset, policy), config.start_repeats)
        return cls(split, {episode: dataset.stretches(episode) for episode in dataset.episodes}, config.start_repeats)

    def timesteps(self, episode: int) -> NDArray[np.int64]:
        return np.concatenate([np.arange(timesteps.start, timesteps.stop) for timesteps in self.stretches[episode]])

    def _once(self, episodes: list[int]) -> NDArray[np.int64]:
        """Each timestep once, plus repeats of each demonstration's first fifth, where only the scene shows the goal."""
        demonstrations = [self.timesteps(episode) for episode in episodes if self.split.dataset.is_whole(episode)]
        starts = [timesteps[: len(timesteps) // 5] for timesteps in demonstrations]
        repeated_starts = starts * (self.start_repeats - 1)
        return np.concatenate([np.arange(0), *map(self.timesteps, episodes), *repeated_starts])

    @property
    def _new_demonstrations(self) -> set[int]:
        return set(filter(self.split.dataset.is_whole, self.split.new))

    def _old_and_new(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        new = self._new_demonstrations
        old_timesteps = self._once([episode for episode in self.split.training if episode not in new])
        new_timesteps = self._once([episode for episode in self.split.training if episode in new])
        wanted = min(
            len(old_timesteps) * settings.NEW_SHARE / (1 - settings.NEW_SHARE),
            settings.MAX_REPEATS * len(new_timesteps),
        )
        n_shown = max(len(new_timesteps), round(wanted))
        return old_timesteps, new_timesteps[np.arange(n_shown) * len(new_timesteps) // max(1, n_shown)]

    def epoch(self) -> NDArray[np.int64]:
        return np.concatenate(self._old_and_new())

    def describe(self) -> list[str]:
        dataset = self.split.dataset
        recorded = self.split.dataset.as_recorded
        lines = [
            f"{_amount(recorded, role)} {why}: not imitated"
            for role, why in _LEFT_OUT.items()
            if role in recorded.roles
        ]
        if Role.CORRECTION in recorded.roles:
            lines.append(f"{_amount(recorded, Role.CORRECTION)} of corrections")
        old, new = map(len, self._old_and_new())
        if new:
            lines.append(
                f"{count(len(self._new_demonstrations), 'new demonstration')}: {new / (old + new):.0%} of the samples"
            )
        if n_waited := int(recorded.is_imitated.sum()) - len(dataset.actions):
            lines.append(f"{n_waited / dataset.fps:,.1f} s of waiting during the task is skipped")
        pauses = [kept[0].start - dataset.episodes[episode].start for episode, kept in self.stretches.items()]
        if paused := [length for length in pauses if length]:
            lines.append(
                f"a pause at the start (up to {max(paused) / dataset.fps:.2g} s) is skipped in {len(paused)} of the "
                "episodes"
            )
        return lines


def _amount(dataset: Dataset, role: Role) -> str:
    timesteps = np.flatnonzero(dataset.roles == role)
    n_episodes = len(np.unique(dataset.episode_indices(timesteps)))
    return f"{count(len(timesteps), 'timestep')} in {count(n_episodes, 'episode')}"
