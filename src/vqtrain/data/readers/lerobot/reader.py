"""From a LeRobot dataset's files to a `Recording`."""

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.features import Vector
from vqtrain.data.findings import Findings
from vqtrain.data.readers.lerobot.cameras import CameraFinder
from vqtrain.data.readers.lerobot.metadata import read_metadata
from vqtrain.data.readers.lerobot.tables import TableReader
from vqtrain.data.readers.lerobot.tasks import read_sentences
from vqtrain.data.readers.lerobot.timing import frame_rate, warn_of_gaps
from vqtrain.data.readers.selection import EpisodeChoice
from vqtrain.data.readers.source import Source
from vqtrain.data.recording import Recording
from vqtrain.errors import UsageError


def read_lerobot(
    source: Source, config: DatasetConfig, choice: EpisodeChoice, n_threads: int, findings: Findings
) -> tuple[Recording | None, set[int]]:
    """The chosen episodes, if any is sound, and the numbers of all episodes, chosen or not."""
    tables = TableReader(source, read_metadata(source, findings), choice, findings)
    tables.read(config)
    numbers = {choice.offset + episode for episode in tables.lengths}
    sentences = read_sentences(tables)
    tables.episodes = {index: rows for index, rows in tables.episodes.items() if choice.wants(sentences[index])}
    if not tables.episodes:
        return None, numbers
    fps = frame_rate(tables, config.fps)
    warn_of_gaps(tables)
    finder = CameraFinder(tables, fps, n_threads)
    cameras = finder.choose(config.camera_keys)
    if not (cameras or tables.columns.states or findings.problems):
        raise UsageError(
            f"{source.name} would give the policy no input. Set --dataset.state_keys or --dataset.camera_keys."
        )
    episodes = {choice.offset + index: episode.vectors for index, episode in tables.episodes.items()}

    def vector(key: str) -> Vector:
        width = next(iter(episodes.values()))[key].shape[1]
        names = tables.metadata.names(key, width)
        return Vector(key, names) if names else Vector.unnamed(key, width)

    states, actions = (list(map(vector, keys)) for keys in (tables.columns.states, tables.columns.actions))
    tasks = {choice.offset + index: sentences[index] for index in tables.episodes}
    return Recording(source.name, fps, states, actions, finder.find(cameras), episodes, tasks), numbers
