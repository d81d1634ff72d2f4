"""Which episodes are kept out of training, to score the policy on."""

import math

from vqtrain.config.commands import DatasetConfig
from vqtrain.data.dataset import Dataset, Split
from vqtrain.errors import UsageError

_FEWEST_EPISODES = 5
# With 10% held out, this picks the third of every ten episodes. It avoids the first, which is often clumsy.
_PHASE = 0.7


def split_episodes(dataset: Dataset, config: DatasetConfig, by_task: bool) -> Split:
    """Hold out a share of each dataset and, with `by_task`, of each task that has two episodes or more."""
    if (share := config.eval_split) is None:
        if 0 < len(dataset.own_held_out) < len(dataset.episodes):
            return dataset.holding_out(dataset.own_held_out)
        share = 0.1 if len(dataset.episodes) >= _FEWEST_EPISODES else 0
    tasks = list(dataset.episodes_by_task.values()) if by_task else [list(dataset.episodes)]
    held_out = (_spread if config.eval_episodes == "spread" else _last)(dataset, tasks, share)
    if len(held_out) == len(dataset.episodes):
        raise UsageError(
            f"--dataset.eval_split={share} leaves none of {len(dataset.episodes)} episode(s) to train on. "
            "Lower it, or pass 0."
        )
    return dataset.holding_out(held_out)


def _spread(dataset: Dataset, tasks: list[list[int]], share: float) -> list[int]:
    """The choice depends only on an episode's position in its task and dataset, so adding data never changes it."""

    def picks(episodes: list[int]) -> list[int]:
        counts = [math.floor(round(n * share + _PHASE, 6)) for n in range(len(episodes) + 1)]
        return [episode for n, episode in enumerate(episodes) if counts[n + 1] > counts[n]]

    is_imitated = dataset.is_imitated
    usable = {
        episode
        for episode, timesteps in dataset.episodes.items()
        if is_imitated[timesteps.start : timesteps.stop].any()
    }
    held_out = []
    for task in tasks:
        sources = [sorted({*task} & {*source}) for source in dataset.sources]
        groups = [[e for e in source if e in usable] for source in sources]
        everyone = [episode for group in groups for episode in group]
        chosen = [e for group in groups for e in picks(group)]
        if share and not chosen:
            chosen = everyone[1:3][-1:]  # The third episode, or else the second.
        if len(tasks) > 1 and len(chosen) == len(everyone):
            chosen = chosen[1:]  # Every task keeps an episode to train on.
        held_out += chosen
    if share and not held_out:
        return picks(sorted(usable)) or sorted(usable)[-1:]
    return held_out


def _last(dataset: Dataset, tasks: list[list[int]], share: float) -> list[int]:
    lateness = {episode: n / len(source) for source in dataset.sources for n, episode in enumerate(source)}

    def last_of(episodes: list[int], n_kept: int) -> list[int]:
        n_training = len(episodes) - math.ceil(round(share * len(episodes), 6))
        return sorted(episodes, key=lateness.__getitem__)[max(n_kept, n_training) :]

    return [e for task in tasks if len(tasks) > 1 for e in last_of(task, 1)] or last_of(list(dataset.episodes), 0)
