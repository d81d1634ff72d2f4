"""Where a dataset's files are: a folder, one file, or a Hub repository whose files are fetched as they are needed."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from vqtrain import console, hub
from vqtrain.config.commands import DatasetConfig
from vqtrain.errors import UsageError
from vqtrain.files import cache_folder, inside, json_bytes, read_json, replace_file

INFO = "meta/info.json"
_FORMAT_TAGS = ("v3.0", "v2.1", "v2.0", "main")
_ZARR = (".zarray", ".zattrs")
_MOST_FILES = 5_000_000


@dataclass
class Source:
    name: str
    root: Path
    files: list[str]  # relative to the root, with forward slashes

    def path(self, file: str) -> Path:
        return inside(self.root, file)

    def fetch(self, files: Iterable[str]) -> None:
        """Make sure that these files are on disk."""


class FileSource(Source):
    """A file that the user named, wherever a link to it leads."""

    def path(self, file: str) -> Path:
        return self.root / file if file in self.files else super().path(file)


@dataclass
class HubSource(Source):
    commit: str

    def fetch(self, files: Iterable[str]) -> None:
        missing = [file for file in files if not self.path(file).exists() and file in self.files]
        if not missing:
            return
        with console.progress(f"Downloading {self.name}", len(missing)) as update, ThreadPoolExecutor(8) as pool:
            for done, _ in enumerate(pool.map(lambda file: _download(self.name, self.commit, file), missing), 1):
                update(done)


def open_sources(config: DatasetConfig) -> list[Source]:
    if config.root:
        roots = config.root if isinstance(config.root, list) else [config.root]
        return [_open_path(root, config) for root in roots]
    repo_ids = [config.repo_id] if isinstance(config.repo_id, str) else config.repo_id or []
    return [_open_repository(repo_id, config.revision) for repo_id in repo_ids]


def _open_path(root: Path, config: DatasetConfig | None = None) -> Source:
    if os.path.isfile(root):
        return FileSource(str(root), root.parent, [root.name])
    if not os.path.isdir(root):
        download = f", or remove it to download {config.repo_id}" if config and config.repo_id else ""
        raise UsageError(f"There is no folder or file {root}. Point --dataset.root at the dataset{download}.")
    files: list[str] = []
    # Follow links, so that a file outside the dataset is refused by name and not missed. Skip links that loop.
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if os.path.islink(folder) and _leads_back(Path(folder), root):
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        prefix = Path(folder).relative_to(root)
        files += [(prefix / name).as_posix() for name in names if not name.startswith(".") or name in _ZARR]
        if len(files) > _MOST_FILES:
            raise UsageError(f"{root} holds more than the limit of {_MOST_FILES:,} files. Split the dataset.")
    return Source(str(root), root, sorted(files))


def _leads_back(link: Path, root: Path) -> bool:
    way = [parent for parent in link.parents if parent.is_relative_to(root)]
    return any(parent.resolve().is_relative_to(link.resolve()) for parent in way)


def _open_repository(repo_id: str, revision: str | None) -> Source:
    from huggingface_hub import constants

    if os.path.isdir(repo_id):
        raise UsageError(f"{repo_id} is a folder. Pass it as --dataset.root, not as --dataset.repo_id.")
    if not hub.is_hub_id(repo_id) or "@" in repo_id:
        raise UsageError(f"--dataset.repo_id takes USER/NAME, not '{repo_id}'. For a folder, use --dataset.root.")
    lerobot_home = Path(os.environ.get("HF_LEROBOT_HOME") or Path(constants.HF_HOME, "lerobot")).expanduser()
    # LeRobot also leaves copies that contain only the metadata.
    has_copy = (lerobot_home / repo_id / INFO).exists() and any((lerobot_home / repo_id).glob("data/**/*.parquet"))
    if has_copy and revision is None:
        console.say(
            f"Using LeRobot's copy in {lerobot_home / repo_id}. To use the Hub's copy, pass --dataset.revision."
        )
        return _open_path(lerobot_home / repo_id)

    # The listing is kept, so that offline a file that was never fetched is not mistaken for one that does not exist.
    kept = cache_folder() / "hub" / f"{hashlib.sha256(f'{repo_id}@{revision}'.encode()).hexdigest()[:32]}.json"
    try:
        commit, files = _list_repository(repo_id, revision)
        with contextlib.suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            replace_file(kept, json_bytes({"commit": commit, "files": files}))
    except hub.HubUnreachable:
        if not kept.exists():
            if snapshot := _snapshot(repo_id, revision, [lerobot_home / "hub", Path(constants.HF_HUB_CACHE)]):
                return _open_path(snapshot)
            if has_copy and read_json(lerobot_home / repo_id / INFO).get("codebase_version") == revision:
                return _open_path(lerobot_home / repo_id)
            raise
        listing = read_json(kept)
        commit = listing["commit"]
        files = listing["files"]
    if not files:
        raise UsageError(f"{repo_id} is empty. Check the name and --dataset.revision.")
    lerobot_copy = _snapshot(repo_id, commit, [lerobot_home / "hub"])
    if lerobot_copy and all(
        (lerobot_copy / file).exists() for file in files if file.startswith(("meta/", "data/", "videos/"))
    ):
        return _open_path(lerobot_copy)
    first = INFO if INFO in files else files[0]  # Where it is put shows where the others will be.
    return HubSource(repo_id, _download(repo_id, commit, first).parents[first.count("/")], files, commit)


def _list_repository(repo_id: str, revision: str | None) -> tuple[str, list[str]]:
    from huggingface_hub import HfApi, errors

    with hub.explained(f"Dataset {repo_id}"):
        *earlier, last = [revision] if revision else _FORMAT_TAGS
        for tag in earlier:
            with contextlib.suppress(errors.RevisionNotFoundError):
                info = HfApi().dataset_info(repo_id, revision=tag, timeout=30)
                break
        else:
            info = HfApi().dataset_info(repo_id, revision=last, timeout=30)
        # Not `info.siblings`, which the Hub cuts short for a large repository.
        return str(info.sha), sorted(HfApi().list_repo_files(repo_id, revision=info.sha, repo_type="dataset"))


def _snapshot(repo_id: str, revision: str | None, caches: list[Path]) -> Path | None:
    """A copy that another program downloaded."""
    from huggingface_hub import try_to_load_from_cache

    for cache in caches:
        for tag in [revision] if revision else _FORMAT_TAGS:
            with hub.explained(f"Dataset {repo_id}"):
                found = try_to_load_from_cache(repo_id, INFO, cache, tag, repo_type="dataset")
            if isinstance(found, str):
                return Path(found).parent.parent
    return None


def _download(repo_id: str, commit: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    with hub.explained(f"{file} of the dataset {repo_id}"):
        return Path(hf_hub_download(repo_id, file, repo_type="dataset", revision=commit))
