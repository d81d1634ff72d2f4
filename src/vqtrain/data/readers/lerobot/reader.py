"""From a LeRobot dataset's files to a `Recording`."""

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import Vector
from vqtrain.data.findings import Findings
from vqtrain.data.readers.arrays.archive import Archive
from vqtrain.data.readers.arrays.reader import chosen_episodes, read_episodes
from vqtrain.data.readers.lerobot.cameras import CameraFinder
from vqtrain.data.readers.lerobot.metadata import read_metadata
from vqtrain.data.readers.lerobot.tables import TableReader
from vqtrain.data.readers.lerobot.tasks import add_sentences
from vqtrain.data.readers.marks import INTERVENTION, SUCCESS
from vqtrain.data.readers.numbers import episode_numbers, rate
from vqtrain.data.readers.selection import EpisodeChoice, choose_columns
from vqtrain.data.readers.source import INFO, Source
from vqtrain.data.recording import Recording, Role
from vqtrain.errors import UsageError

_DISCARDED = "discarded_episode_indices"


def read_lerobot(
    source: Source, config: DatasetConfig, choice: EpisodeChoice, n_threads: int, findings: Findings
) -> tuple[Recording | None, set[int]]:
    """The chosen episodes, if any is usable, and the numbers of all episodes, chosen or not."""
    metadata = read_metadata(source, findings)
    tables = TableReader(source, metadata, choice, findings)
    numbers = {choice.offset + episode for episode in tables.lengths}
    if not tables.episodes:
        return None, numbers
    keys = choose_columns(tables.column_types, list(metadata.features), config, source.name, findings)
    tables.add_columns([*keys.states, *keys.actions, *SUCCESS, *INTERVENTION])
    add_sentences(tables)
    discarded = episode_numbers(metadata.info.get(_DISCARDED), f"{_DISCARDED} in {INFO} of {source.name}")
    for index, episode in tables.episodes.items():
        episode.is_success = metadata.successes.get(index)
        episode.is_discarded = index in discarded
    archive = Archive(source.name, tables.episodes, rate(metadata.info.get("fps"), f"fps in {INFO} of {source.name}"))
    chosen = chosen_episodes(archive, choice, findings)
    if not (recording := chosen and read_episodes(archive, chosen, keys, config, choice, findings)):
        return None, numbers
    tables.episodes = {n - choice.offset: chosen[n] for n in recording.episodes}
    finder = CameraFinder(tables, recording.fps, n_threads)
    recording.cameras = finder.find(finder.choose(config.camera_keys))
    for files in recording.cameras.values():
        for file in files:
            for number, timesteps in file.missing.items():
                recording.marks[number].roles[timesteps] = Role.NO_IMAGE
    if not (recording.cameras or keys.states or findings.problems):
        raise UsageError(
            f"{source.name} would give the policy no input. Set --dataset.state_keys or --dataset.camera_keys."
        )
    for vectors in (recording.states, recording.actions):
        vectors[:] = [Vector(v.key, metadata.names(v.key, v.width) or v.names) for v in vectors]
    return recording, numbers
