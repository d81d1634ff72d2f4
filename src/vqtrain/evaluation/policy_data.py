"""Recorded episodes as a policy sees them, and the data that it was trained on, if that is at hand."""

from dataclasses import dataclass, replace
from pathlib import Path

from vqtrain.checkpoints import POSITION, TRAIN_CONFIG
from vqtrain.config.commands import DatasetConfig, TrainConfig
from vqtrain.config.parsing import SettingsReader, build
from vqtrain.data.assembly import Request, survey_dataset, with_images
from vqtrain.data.dataset import Dataset, Split
from vqtrain.data.findings import Findings
from vqtrain.demo.dataset import with_demo_written
from vqtrain.errors import UsageError
from vqtrain.files import read_json
from vqtrain.learning.feature_cache.features import needs_few_images
from vqtrain.policy.model import VQBeT


def saved_config(folder: Path) -> TrainConfig | None:
    """Of the run that a policy folder belongs to."""
    if not (folder.parent / POSITION).exists():
        return None
    return build(TrainConfig, SettingsReader(TrainConfig).read_file(folder / TRAIN_CONFIG))


@dataclass(frozen=True)
class Surveyed:
    """A dataset whose images are not decoded yet."""

    request: Request
    dataset: Dataset

    @classmethod
    def of(
        cls, model: VQBeT, config: DatasetConfig, rename_map: dict[str, str], n_workers: int | None = None
    ) -> "Surveyed":
        request = Request(with_demo_written(config), model.config, rename_map, n_workers, model.features)
        request = replace(request, thins_images=needs_few_images(model.config), finds_unusual=False)
        dataset = survey_dataset(request, Findings())
        dataset.findings.raise_problems()
        return cls(request, dataset)

    def load(self) -> Dataset:
        return with_images(self.dataset, self.request)


def find_training_data(
    model: VQBeT, folder: Path, named: Surveyed | None = None, may_download: bool = False
) -> Surveyed | None:
    """The data of the policy's run: the `named` dataset or a part of it, or else what is at its old place on disk."""
    if (saved := saved_config(folder)) is None:
        return None
    fingerprint = read_json(folder.parent / POSITION).get("data", {}).get("fingerprint")
    if named and named.dataset.fingerprint == fingerprint:
        return named
    own = saved.dataset
    candidates = [(own, saved.rename_map)] if own.root or own.is_demo or (own.repo_id and may_download) else []
    if named:
        config = named.request.dataset
        config = replace(
            config, episodes=own.episodes, exclude_episodes=own.exclude_episodes, tasks=own.tasks, trim_end=own.trim_end
        )
        candidates.insert(0, (config, named.request.rename_map))
    for config, rename_map in candidates:
        try:
            found = Surveyed.of(model, config, rename_map)
        except UsageError:
            continue  # It was moved or changed.
        if found.dataset.fingerprint == fingerprint:
            return found
    return None


def split_as_in_training(dataset: Dataset, folder: Path) -> Split:
    """`dataset` is what `find_training_data` found."""
    trained_on = read_json(folder.parent / POSITION)["data"]
    episodes = list(dataset.episodes)
    last = range(len(episodes) - trained_on["held_out_episodes"], len(episodes))  # Format 1 saved only how many.
    return dataset.holding_out([episodes[index] for index in trained_on.get("held_out_places", last)])
