"""What a dataset says about itself. Any of it may be wrong, so it is checked against the files."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import pyarrow as pa

from vqtrain.data.findings import Findings
from vqtrain.data.readers import parquet
from vqtrain.data.readers.marks import SUCCESS
from vqtrain.data.readers.numbers import LARGEST_EPISODE_NUMBER, mark, number
from vqtrain.data.readers.source import INFO, Source
from vqtrain.errors import UsageError, first_line
from vqtrain.files import LARGEST_JSON, read_json

RECORD_ERRORS = (OSError, ValueError, AttributeError, RecursionError, pa.ArrowException)
_EPISODES_JSONL = "meta/episodes.jsonl"
_VARIABLE = re.compile(r"\{([^{}:]*)(?::[^{}]*)?\}")


def whole(value: Any) -> int | None:
    found = number(value)
    return int(found) if found is not None and found.is_integer() else None


def _plain(name: str) -> str:
    """A column's name without its separators, which writers disagree on."""
    return re.sub(r"[/_.]", "", name)


@dataclass
class Metadata:
    info: dict[str, Any]
    features: dict[str, dict[str, Any]]
    episodes: dict[int, dict[str, Any]]
    listed_tasks: dict[int, list[str]]  # by episode
    successes: dict[int, bool]  # of the episodes that are marked

    def about(self, episode: int, column: str) -> float | None:
        return number(self.episodes.get(episode, {}).get(_plain(column)))

    def file_numbers(self, episode: int, prefix: str) -> tuple[int, ...] | None:
        """The chunk and file numbers of the shared file that is said to hold an episode."""
        chunk = whole(self.about(episode, f"{prefix}/chunk_index"))
        file = whole(self.about(episode, f"{prefix}/file_index"))
        return None if file is None else (chunk or 0, file)

    def shape(self, key: str) -> list[int | None]:
        shape = self.features.get(key, {}).get("shape")
        return [whole(size) for size in shape] if isinstance(shape, list) else []

    def names(self, key: str, width: int) -> list[str] | None:
        names = self.features.get(key, {}).get("names")
        if isinstance(names, dict):
            if all(isinstance(position, int) for position in names.values()):
                names = sorted(names, key=names.__getitem__)
            else:
                names = list(names.values())
        if not isinstance(names, list):
            return None
        flat = [name for group in names for name in (group if isinstance(group, list) else [group])]
        return flat if len(flat) == width and all(isinstance(name, str) for name in flat) else None

    def template(self, name: str) -> re.Pattern[str] | None:
        """A path template as a pattern. It is never formatted, so its variables may have any name."""
        template = self.info.get(name)
        if not isinstance(template, str) or len(template) > 1000 or len(_VARIABLE.findall(template)) > 8:
            return None
        pattern = ""
        has_episode = False
        for index, piece in enumerate(_VARIABLE.split(template.replace("\\", "/").removeprefix("./"))):
            if index % 2 == 0:
                pattern += re.escape(piece)
            elif re.fullmatch(r"ep(isode)?(_?(index|idx|id|num|number))?", piece) and not has_episode:
                pattern = pattern + r"(?P<episode>\d++)"
                has_episode = True
            else:
                pattern += r".+?" if re.search("key|cam", piece) and ".+?" not in pattern else r"[^\W_]++"
        return re.compile(pattern)

    def current_files(self, files: list[str], template_name: str, findings: Findings) -> list[str]:
        """The files whose paths fit the template, ignoring numbers. If none does, the template is wrong: take all."""
        template = self.template(template_name)
        described = [file for file in files if template and template.fullmatch(file)]
        forms = {re.sub(r"\d+", "0", file) for file in described}
        current = [file for file in files if re.sub(r"\d+", "0", file) in forms] or files
        if len(current) > len(described):
            findings.note(f"{template_name} does not match all the files, so the files that were found are used.")
        if ignored := sorted(set(files) - set(current)):
            findings.note(f"{len(ignored)} file(s) such as {ignored[0]} do not match {template_name}, and are ignored.")
        return current

    def episode_in_name(self, file: str, template_name: str) -> int | None:
        """The episode that a file is named for. None for a file that episodes share."""
        template = self.template(template_name)
        match = template.fullmatch(file) if template else None
        if match and len(match.groupdict().get("episode", "")) in range(1, 10):
            return int(match["episode"])
        found = re.findall(r"(?<![a-z])ep(?:isode)?[_-]?(\d{1,9})(?!\d)", file)
        return int(found[-1]) if found else None


def numbers_in_name(file: str) -> tuple[int, ...]:
    """The chunk and file numbers in a shared file's path."""
    return tuple([0, 0, *map(int, re.findall(r"\d+", file.rpartition(".")[0]))][-2:])


def read_metadata(source: Source, findings: Findings) -> Metadata:
    info = read_json(source.path(INFO))
    for name in ("data_path", "video_path", "image_path"):
        path = PureWindowsPath(str(info.get(name)))
        if path.anchor or ".." in path.parts:
            raise UsageError(f"{source.name}: {name} in {INFO} points outside the dataset ({info[name]}). Correct it.")
    version = re.match(r"v?(\d{1,9})", str(info.get("codebase_version")))
    if version and (int(version[1]) > 3 or (int(version[1]) < 2 and "features" not in info)):
        raise UsageError(
            f"{source.name} has LeRobot format {info['codebase_version']}; vqtrain reads v2.0, v2.1 and v3.0. "
            "Convert it with LeRobot, or upgrade vqtrain."
        )
    declared = info.get("features")
    features = {k: v for k, v in declared.items() if isinstance(v, dict)} if isinstance(declared, dict) else {}
    metadata = Metadata(info, features, {}, {}, {})

    tables = [file for file in source.files if re.fullmatch(r"meta/episodes(/.+)?\.parquet", file)]
    lines = [file for file in source.files if file == _EPISODES_JSONL]
    # Where a conversion left both kinds behind, the data files tell which one is current.
    frame_tables = table_files(source, metadata, findings)
    is_shared = any(metadata.episode_in_name(file, "data_path") is None for file in frame_tables)
    chosen = (tables or lines) if is_shared else (lines or tables)
    source.fetch(chosen)
    for file in chosen:
        try:
            for record in records(source, file):
                episode = whole(record.get("episode_index"))
                if episode is not None and 0 <= episode <= LARGEST_EPISODE_NUMBER:
                    numeric = {_plain(name): value for name, value in record.items() if number(value) is not None}
                    metadata.episodes[episode] = numeric
                    for name in (name for name in record if _plain(name).lower() in map(_plain, SUCCESS)):
                        if (is_success := mark(record[name], f"{name} of episode {episode} in {file}")) is not None:
                            metadata.successes.setdefault(episode, is_success)
                    listed = record["tasks"] if isinstance(record.get("tasks"), list) else [record.get("tasks")]
                    metadata.listed_tasks[episode] = [task for task in listed if isinstance(task, str)]
        except UsageError:
            raise
        except RECORD_ERRORS as error:
            findings.note(f"{file} cannot be read ({first_line(error)}), so the episodes are taken from the data.")
    if not chosen:
        findings.note("The dataset has no episode table, so the episodes are read from the data files.")
    return metadata


def table_files(source: Source, metadata: Metadata, findings: Findings) -> list[str]:
    candidates = [file for file in source.files if file.endswith(".parquet") and not file.startswith("meta/")]
    template = metadata.template("data_path")
    found = [file for file in candidates if file.startswith("data/") or (template and template.fullmatch(file))]
    return sorted(metadata.current_files(found or candidates, "data_path", findings), key=numbers_in_name)


def records(source: Source, file: str) -> Iterator[dict[str, Any]]:
    path = source.path(file)
    if file.endswith(".parquet"):
        with parquet.opened(path) as table:
            columns = [name for name in table.schema_arrow.names if not name.startswith("stats")]
            parquet.check_values(table, columns, range(table.num_row_groups))
            yield from table.read(columns, use_threads=False).to_pylist()
        return
    with path.open("rb") as lines:
        while line := lines.readline(LARGEST_JSON):
            if line.strip():
                yield _parsed(line, path)


def _parsed(line: bytes, path: Path) -> Any:
    """The episodes can be found without this table, but a mark in a line that cannot be read would be lost."""
    try:
        return json.loads(line)
    except ValueError as error:
        if b"success" in line.lower() and line.rstrip().endswith(b"}"):
            raise UsageError(
                f"Cannot read a line of {path} that marks a success or a failure ({first_line(error)}). Correct it: "
                "JSON writes true and false in lower case."
            ) from error
        raise
