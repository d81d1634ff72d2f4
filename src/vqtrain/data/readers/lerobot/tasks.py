"""Each timestep's task: by its task_index and the table of tasks, or else as the table of episodes lists it."""

import numpy as np

from vqtrain.data.findings import name_episodes
from vqtrain.data.readers.lerobot.metadata import RECORD_ERRORS, records, whole
from vqtrain.data.readers.lerobot.tables import TableReader
from vqtrain.errors import UsageError, first_line
from vqtrain.runtime.sentences import words_of

_TABLES = ("meta/tasks.jsonl", "meta/tasks.parquet")


def add_sentences(tables: TableReader) -> None:
    by_index = _table_of_tasks(tables)
    conflicting = []
    for episode, episode_data in tables.episodes.items():
        listed = tables.metadata.listed_tasks.get(episode, [])
        indexes = episode_data.clock("task_index")
        indexes = np.full(len(tables.places[episode][1]), np.nan) if indexes is None else indexes
        distinct, places = np.unique(indexes, return_inverse=True)
        sentences = [by_index.get(whole(index)) or _fallback(whole(index), listed) for index in distinct]
        if listed and not set(map(words_of, sentences)) <= set(map(words_of, listed)):
            conflicting.append(tables.choice.offset + episode)
        episode_data.sentences = [sentences[place] for place in places]
    if conflicting:
        tables.findings.warn(
            f"The task_index of {name_episodes(conflicting)} disagrees with the episode table. This can happen after "
            "merging datasets. vqtrain uses task_index, as LeRobot does. Check the tasks and their episode counts.",
            conflicting,
        )


def _fallback(index: int | None, listed: list[str]) -> str:
    """The sentence for a timestep that the table of tasks does not cover."""
    if listed and (index is None or len(listed) == 1):
        return listed[0]
    return "" if index is None else f"task {index}"


def _table_of_tasks(tables: TableReader) -> dict[int | None, str]:
    # Where a conversion left both kinds behind, the data files tell which one is current.
    is_shared = any(tables.metadata.episode_in_name(file, "data_path") is None for file in tables.files)
    for file in (file for file in _TABLES[:: -1 if is_shared else 1] if file in tables.source.files):
        tables.source.fetch([file])
        try:
            # pandas saves the sentences as its index, under a special name.
            pairs = [
                (whole(record.get("task_index")), record.get("task", record.get("__index_level_0__")))
                for record in records(tables.source, file)
            ]
        except UsageError:
            raise
        except RECORD_ERRORS as error:
            tables.findings.note(f"{file} cannot be read ({first_line(error)}), so tasks are taken from the episodes.")
            continue
        return {index: task for index, task in pairs if index is not None and isinstance(task, str)}
    return {}
