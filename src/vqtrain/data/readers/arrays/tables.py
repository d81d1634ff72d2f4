"""Plain tables with a column of episodes: a Hugging Face `Dataset`, in memory or saved, or Parquet files."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vqtrain.data.findings import Findings
from vqtrain.data.readers import parquet
from vqtrain.data.readers.arrays.archive import Archive, Episode
from vqtrain.data.readers.arrays.columns import Columns, Table, Timesteps
from vqtrain.data.readers.numbers import LARGEST_EPISODE_NUMBER
from vqtrain.data.readers.timing import STEPS
from vqtrain.errors import UsageError

_EPISODE = re.compile(r"(episode|ep|traj|trajectory|demo)(_?(index|idx|id|number))?")
_SENTENCES = ("task", "language_instruction", "instruction", "prompt")


def open_table(table: Table, findings: Findings) -> Archive:
    try:
        return _as_archive(table, Columns(table), findings)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{table.name}: {error}. Restore it from a good copy.") from error


def _as_archive(table: Table, columns: Columns, findings: Findings) -> Archive:
    if not table.n_rows:
        raise UsageError(f"{table.name} has no rows. Check how it was filtered.")
    owner = min(filter(_EPISODE.fullmatch, columns.types), key=lambda name: name != "episode_index", default=None)
    if not owner:
        raise UsageError(
            f"{table.name} has no column that identifies its episodes. It has: {', '.join(columns.types)}. Name that "
            "column episode_index, as with Dataset.rename_column."
        )
    clock = columns.clock(*STEPS, "timestamp")
    sentences = _sentences(columns)
    names = [name for name in columns.types if name not in (owner, "task_index", *_SENTENCES)]
    if videos := [name for name in names if columns.feature(name).get("_type") == "Video"]:
        findings.warn(f"Videos in a table are not read: {', '.join(videos)}. Store each row's image as an Image.")

    episodes = {}
    for index, rows in _rows_by_episode(columns, owner, findings).items():
        order = rows if clock is None else clock[rows]
        damage = ""
        if clock is None and rows[-1] - rows[0] >= len(rows):
            damage = "its rows are not adjacent, and no frame_index or timestamp gives their order"
        elif len(np.unique(order[np.isfinite(order)])) < len(rows):
            damage = "a step or a timestamp is missing, or occurs twice"
        rows = rows[np.argsort(order, kind="stable")]
        tasks = "" if sentences is None else sentences[rows].tolist()
        episodes[index] = Episode(Path(table.name), {n: columns.column(n, rows) for n in names}, tasks, damage=damage)
    if len(episodes) == table.n_rows:
        raise UsageError(
            f"{table.name} has one row for each episode, but a row must be one timestep. Split the rows, as with "
            "pandas' DataFrame.explode."
        )
    return Archive(table.name, episodes)


def _rows_by_episode(columns: Columns, name: str, findings: Findings) -> dict[int, Timesteps]:
    column = columns.whole(name)
    column = pc.list_flatten(column) if parquet.is_list(column.type) else column
    if len(column) != columns.table.n_rows or column.null_count or pa.types.is_nested(column.type):
        raise UsageError(
            f"{columns.table.name}: {name} is not one value in every row. Fill it in, or remove those rows."
        )
    values = column.to_numpy(zero_copy_only=False)
    distinct, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    if values.dtype.kind in "iuf" and ((values >= 0) & (values <= LARGEST_EPISODE_NUMBER) & (values % 1 == 0)).all():
        numbers = distinct.astype(np.int64)
    else:
        findings.note(
            f"{name} does not hold small whole numbers, so episodes are numbered in the order in which they appear."
        )
        numbers = np.argsort(np.argsort(firsts))
    groups = np.split(np.argsort(places, kind="stable"), np.cumsum(np.bincount(places))[:-1])
    return dict(sorted(zip(numbers.tolist(), groups, strict=True), key=lambda pair: pair[0]))


def _sentences(columns: Columns) -> NDArray[np.object_] | None:
    for name in (name for name in (*_SENTENCES, "task_index") if name in columns.types):
        labels = dict(enumerate(columns.feature(name).get("names") or []))
        values = [value[0] if isinstance(value, list) and value else value for value in columns.whole(name).to_pylist()]
        texts = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
        numbered = [labels.get(text, f"task {text}") if isinstance(text, int) else text for text in texts]
        return np.array([text if isinstance(text, str) else "" for text in numbered], object)
    return None
