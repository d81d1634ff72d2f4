"""The data, and the settings for it, that a fine-tune inherits from the run that trained its policy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from xxhash import xxh32_hexdigest

from vqtrain import console
from vqtrain.checkpoints import TRAIN_CONFIG
from vqtrain.config import layers
from vqtrain.config.commands import DatasetConfig, TrainConfig
from vqtrain.config.features import Features
from vqtrain.config.schema import flags_of, given_settings, under
from vqtrain.data.assembly import Request, with_required_keys
from vqtrain.data.dataset import Split
from vqtrain.data.findings import Findings, as_flag, name_episodes
from vqtrain.data.readers.formats import read_each
from vqtrain.errors import UsageError
from vqtrain.files import read_json
from vqtrain.policy_io.lookup import find_policy

# These describe how the person drives the robot, so they hold for new recordings too.
_FOR_ANY_DATA = ("skip_leading_pauses", "skip_waits", "start_repeats", "mend_wild_values")
_FOR_THE_SAME_DATA = ("fps", "trim_end", "exclude_joints", "keep_all_rows", "eval_split", "eval_episodes", "revision")
_UNREADABLE = ""


def roots_with_demonstrations(config: TrainConfig, handed: object) -> list[Path]:
    """For data that has only corrections: its roots, followed by those of the policy's demonstrations."""
    saved = _saved_config(config).get("dataset", {})
    given = _paths(config.dataset.root)
    inherited = [root for root in _paths(saved.get("root")) if root not in given]
    is_partial = config.dataset.episodes or any(saved.get(name) for name in ("episodes", "exclude_episodes", "tasks"))
    if handed is not None or is_partial or not (given and inherited and all(map(Path.exists, inherited))):
        raise UsageError(
            "The data has only corrections, so the policy would forget the rest of its task. Name its "
            "demonstrations too, as in --dataset.root=[DEMOS,CORRECTIONS], or pass --dataset.keep_all_rows=true."
        )
    return given + inherited


def with_settings_kept(config: TrainConfig) -> TrainConfig:
    """`config` with the data settings of the policy's run, unless this run gives other values."""
    saved = _saved_config(config)
    flags = flags_of(TrainConfig)
    chosen = saved.get("dataset", {})
    shares_data = not set(_sources(chosen.get("root"), chosen.get("repo_id"))).isdisjoint(_named(config))
    names = (*_FOR_ANY_DATA, *_FOR_THE_SAME_DATA) if shares_data else _FOR_ANY_DATA
    found = {f"dataset.{name}": chosen[name] for name in names if name in chosen}
    if shares_data and "rename_map" in saved:
        found["rename_map"] = saved["rename_map"]
    given = given_settings(config)
    kept = {name: value for name, value in found.items() if name not in given and value != flags[name].default}
    if kept:
        listed = ", ".join(f"--{name}={value}" for name, value in kept.items())
        console.say(f"Note: These settings are kept from the policy's run: {listed}.")
    return layers.under(config, kept)


def derived_by_its_run(config: TrainConfig) -> list[str]:
    """The settings under `--policy.` that the policy's run derived from its data."""
    return list(under("policy", _saved_config(config).get("derived", {})))


def _digests(request: Request) -> tuple[dict[int, str], list[int]]:
    """The digest of every episode by its number, selected or not, and where each dataset's numbers end."""
    config = replace(with_required_keys(request), episodes=None, exclude_episodes=[], tasks=None)
    if request.required and request.required.states:
        config.camera_keys = []
    digests: dict[int, str] = {}
    ends = []
    for recording, numbers, _ in read_each(config, request.handed, request.threads, Findings(), request.required):
        digests |= dict.fromkeys(numbers, _UNREADABLE)
        if recording:
            for number, columns in recording.episodes.items():
                actions = b"".join(columns[vector.key].tobytes() for vector in recording.actions)
                digests[number] = xxh32_hexdigest(actions)
        ends.append(max(digests, default=-1) + 1)
    return digests, ends


def left_out_digests(request: Request, used: list[int], inherited: list[str] | None) -> list[str] | None:
    """The digests of the episodes that the flags exclude. None for data on the Hub, which would need a download."""
    chosen = request.dataset
    if chosen.episodes is None and not chosen.exclude_episodes and chosen.tasks is None:
        return inherited or []
    if not chosen.root and request.handed is None:
        return None
    try:
        digests = _digests(request)[0]
    except UsageError:  # Those episodes may be left out because they make the whole dataset unreadable.
        return None
    kept = {digests.get(number) for number in used}
    excluded = [digest for number, digest in digests.items() if number not in used and digest not in kept]
    return sorted({*excluded, *(inherited or [])} - kept)


def with_episodes_left_out(config: TrainConfig, request: Request) -> DatasetConfig:
    """Excludes the episodes that the policy's run excluded. They would otherwise count as new, and be oversampled."""
    assert request.required
    chosen = config.dataset
    given = given_settings(config)
    takes_all = "dataset.exclude_episodes" in given and not chosen.exclude_episodes
    if takes_all or chosen.episodes is not None or chosen.tasks is not None:
        return chosen
    if (left_out := request.required.left_out) is None:
        numbers = _left_out_by_number(config, request)
    else:
        numbers = [n for n, digest in _digests(request)[0].items() if digest in left_out] if left_out else []
    if not (added := set(numbers) - set(chosen.exclude_episodes)):
        return chosen
    console.say(
        f"Note: The policy's run excluded {name_episodes(added)}, so this run does too. To use every episode, pass "
        f"{as_flag('dataset.exclude_episodes', [])}."
    )
    return replace(chosen, exclude_episodes=sorted({*chosen.exclude_episodes, *added}))


def _left_out_by_number(config: TrainConfig, request: Request) -> list[int]:
    """For a policy that stores no digests of them. The numbers are valid only if its data comes first, unchanged."""
    assert request.required
    saved = _saved_config(config).get("dataset", {})
    original = _sources(saved.get("root"), saved.get("repo_id"))
    named = _named(config)
    excluded = saved.get("exclude_episodes") or []
    only = saved.get("episodes")
    if set(original).isdisjoint(named) or not (excluded or only) or config.dataset.exclude_episodes:
        return []
    flag = as_flag("dataset.episodes", only) if only else as_flag("dataset.exclude_episodes", excluded)
    refusal = UsageError(
        f"The policy's run used {flag}, but those numbers may mean different episodes in this data. List the run's "
        f"data first ({', '.join(original)}), or pass --dataset.exclude_episodes yourself. Use [] to keep every "
        "episode."
    )
    if named[: len(original)] != original:
        raise refusal
    digests, ends = _digests(request)
    if only:
        excluded = [n for n in digests if n < ends[len(original) - 1] and (n not in only or n in excluded)]
    if any(digests.get(number) in request.required.episodes for number in excluded):
        raise refusal
    return list(excluded)


def without_trained_episodes(split: Split, policy: Features) -> Split:
    """Holds out no episode that the policy was trained on, because its score would be too good."""
    if policy.held_out is None or not split.held_out:
        return split
    digests = split.dataset.digests
    kept_out = [episode for episode, digest in digests.items() if digest in policy.held_out]
    held_out = kept_out + [episode for episode in split.held_out if digests[episode] not in policy.episodes]
    return split.dataset.holding_out(held_out if len(held_out) < len(digests) else split.held_out)


def _saved_config(config: TrainConfig) -> dict[str, Any]:
    file = find_policy(config.policy.path or "") / TRAIN_CONFIG
    return read_json(file) if file.exists() else {}


def _named(config: TrainConfig) -> list[str]:
    return _sources(config.dataset.root, config.dataset.repo_id)


def _sources(root: Any, repo_id: Any) -> list[str]:
    return [str(path.resolve()) for path in _paths(root)] or _listed(repo_id)


def _paths(root: Any) -> list[Path]:
    return [Path(one).absolute() for one in _listed(root)]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []
