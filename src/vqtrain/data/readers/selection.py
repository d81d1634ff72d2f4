"""Which episodes and columns to use."""

import re
from dataclasses import dataclass, field

import pyarrow as pa

from vqtrain.config.commands import DatasetConfig
from vqtrain.data.findings import Findings, as_flag
from vqtrain.data.forces import is_force_sensor
from vqtrain.data.readers import parquet
from vqtrain.errors import UsageError, did_you_mean
from vqtrain.runtime.sentences import words_of

BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
USUAL_STATES = ("observation.state", "observation.environment_state")


class MissingFeature(UsageError):
    def __init__(self, text: str, key: str, known: list[str]) -> None:
        super().__init__(text)
        self.key = key
        self.known = known


class EpisodeChoice:
    """The user's choice, for one of several datasets, whose episodes are numbered from `offset`."""

    def __init__(self, config: DatasetConfig, offset: int) -> None:
        self.offset = offset
        self._only = None if config.episodes is None else set(config.episodes)
        self._excluded = set(config.exclude_episodes)
        self._tasks = None if config.tasks is None else set(map(words_of, config.tasks))
        self.sentences_seen: set[str] = set()

    def wants(self, sentences: list[str]) -> bool:
        """Whether an episode with these task sentences belongs to a chosen task."""
        self.sentences_seen.update(sentences)
        return self._tasks is None or not self._tasks.isdisjoint(map(words_of, set(sentences)))

    def __contains__(self, episode: int) -> bool:
        number = self.offset + episode
        return (self._only is None or number in self._only) and number not in self._excluded


Keys = dict[str, str]
"""Maps the policy's name for a feature to the dataset's name."""


@dataclass
class Choice:
    states: Keys
    actions: Keys
    cameras: Keys
    unused_forces: list[str] = field(default_factory=list)


def choose_columns(
    types: dict[str, pa.DataType], declared: list[str], config: DatasetConfig, name: str, findings: Findings
) -> Choice:
    numeric = [key for key, kind in types.items() if parquet.nesting(kind) in (0, 1, 2) and key not in BOOKKEEPING]

    def candidates(word: str) -> list[str]:
        return [key for key in numeric if word in key.lower()] or numeric

    actions = config.action_keys
    states = config.state_keys
    if not actions and "action" not in numeric:
        example = as_flag("dataset.action_keys", candidates("action")[:1] or ["NAME"])
        raise UsageError(
            f"{name} has no numeric 'action' column. Choose one or more, as in {example}, from: "
            f"{', '.join(candidates('action')) or 'none'}."
        )
    if states is None:
        states = [key for key in USUAL_STATES if key in types]
        if absent := [key for key in USUAL_STATES if key in declared and key not in types]:
            findings.warn(f"{name} declares {', '.join(absent)}, but has no such column. Continuing without it.")
        if not states and (others := [key for key in numeric if "state" in key or key.startswith("observation")]):
            findings.note(f"No state is used. --dataset.state_keys can choose from: {', '.join(others)}.")
    grids = [key for key, kind in types.items() if (parquet.nesting(kind) or 0) > 2]
    check_keys("state_keys", states, numeric + grids, name)
    check_keys("action_keys", actions := actions or ["action"], numeric, name)
    forces = [key for key in numeric + grids if is_force_sensor(key) and key not in states + actions]
    return Choice({key: key for key in states}, {key: key for key in actions}, {}, forces)


def is_named_depth(key: str) -> bool:
    """Not `depthai`, nor the colour stream of a camera that is named for its depth."""
    return bool(re.search(r"(?<![a-z])depths?(map)?(?![a-z])", key.lower())) and not re.search("rgb|colou?r", key)


def check_keys(flag: str, keys: list[str], known: list[str], name: str) -> None:
    if len(set(keys)) < len(keys):
        raise UsageError(f"--dataset.{flag} names a key twice: {keys}. Name each once.")
    for key in keys:
        if key not in known:
            raise MissingFeature(
                f"{name} has no usable '{key}' for --dataset.{flag}.{did_you_mean(key, known)} "
                f"It has: {', '.join(known) or 'none'}.",
                key,
                known,
            )
