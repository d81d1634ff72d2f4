"""All that is read, built and checked before step 1."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig
from vqtrain.config.schema import given_settings
from vqtrain.data.assembly import Request, survey_dataset
from vqtrain.data.dataset import Dataset, Windows
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.demo.dataset import with_demo_written
from vqtrain.errors import UsageError
from vqtrain.formats.lookup import load_policy
from vqtrain.formats.native import SavedPolicy
from vqtrain.policy.frozen import FrozenEncoder
from vqtrain.policy.model import VQBeT
from vqtrain.policy.vision import CameraEncoder
from vqtrain.policy.weights import load_pretrained_backbones, restore, with_tasks_added
from vqtrain.training import resume
from vqtrain.training.launch import Launch
from vqtrain.training.plan import RunPlan, resolve, with_schedule
from vqtrain.training.run_folder import Snapshot

_MOST_VALUES_FOR_STATISTICS = 2_000_000
_FRAMES_FOR_THE_SCENERY = 151
_TASKS_LISTED = 50


class Start(NamedTuple):
    """What a run starts from: a checkpoint, a policy to fine-tune, or neither."""

    policy: SavedPolicy | None = None
    snapshot: Snapshot | None = None
    config: TrainConfig | None = None  # the checkpoint's

    @classmethod
    def read(cls, config: TrainConfig, checkpoint: Path | None) -> "Start":
        if checkpoint:
            snapshot, saved = resume.read_snapshot(checkpoint), resume.read_config(checkpoint)
            return cls(snapshot.policy, snapshot, saved)
        if not config.policy.path:
            return cls()
        policy = load_policy(config.policy.path)
        resume.check_architecture(
            dataclasses.replace(policy.config, use_tasks=config.policy.use_tasks),
            config.policy,
            "Drop those flags, or drop --policy.path to train afresh.",
        )
        return cls(policy)

    @property
    def features(self) -> Features | None:
        return self.policy.features if self.policy else None

    def policy_for(self, plan: RunPlan) -> SavedPolicy | None:
        """The saved weights, under the run's settings."""
        changes: dict[str, Any] = {"config": plan.config.policy, "features": plan.features}
        return self.policy and with_tasks_added(dataclasses.replace(self.policy, **changes))

    def model_to_fine_tune(self, plan: RunPlan) -> VQBeT | None:
        """The policy as it was saved, if this run is about to begin from one."""
        policy = None if self.snapshot else self.policy_for(plan)
        return restore(policy) if policy else None


def data_request(config: TrainConfig, start: Start, handed: object) -> Request:
    if "steps" in given_settings(config):
        with_schedule(config, start.config)  # Refuses an impossible schedule before the data is decoded.
    named = with_demo_written(config.dataset)
    return Request(named, config.policy, config.rename_map, config.num_workers, start.features, handed)


def check_same_data(config: TrainConfig, checkpoint: Path, handed: object) -> None:
    """For a finished run, whose own data may be gone."""
    start, findings = Start.read(config, checkpoint), Findings()
    try:
        dataset = survey_dataset(data_request(config, start, handed), findings)
        findings.raise_problems()
    except UsageError:
        if handed is None and start.config and config.dataset.anchored() == start.config.dataset:
            return
        raise
    split = dataset.split(config.dataset.eval_split, config.policy.tells_tasks_apart)
    resume.check_data(resume.read_position(checkpoint).data, split.identity())


def plan_run(config: TrainConfig, start: Start, dataset: Dataset, launch: Launch) -> RunPlan:
    split = dataset.split(config.dataset.eval_split, config.policy.tells_tasks_apart)
    if start.snapshot:
        resume.check_data(start.snapshot.position.data, split.identity())
    return resolve(config, start.config, start.features, split, launch)


def make_models(plan: RunPlan, start: Start) -> tuple[VQBeT, VQBeT | None]:
    """The model to train and, if the checkpoint has one, the average of its weights. Both on the CPU."""
    policy = start.policy_for(plan)
    if not (policy and start.snapshot):
        return _new_model(plan, policy), None
    if raw := start.snapshot.raw_weights:
        return restore(dataclasses.replace(policy, weights=raw)), restore(policy)
    return restore(policy), None


def _new_model(plan: RunPlan, start: SavedPolicy | None) -> VQBeT:
    config, dataset, rows = plan.config, plan.split.dataset, plan.split.training_rows
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        fresh = VQBeT(config.policy, plan.features)
    model = restore(start) if start else fresh
    actions = torch.from_numpy(dataset.actions[rows])
    model.targets.lowest.copy_(actions.amin(dim=0))
    model.targets.highest.copy_(actions.amax(dim=0))
    windows = _sampled_windows(dataset, rows, config.policy)
    window_state, window_actions = windows.observation.state, windows.actions
    if not start:
        load_pretrained_backbones(model)
        model.state.fit(torch.from_numpy(dataset.state[rows]), window_state)
    shown = rows[np.linspace(0, len(rows) - 1, _FRAMES_FOR_THE_SCENERY).astype(int)]
    for encoder, frames in zip(model.cameras, dataset.frames_at(shown), strict=True):
        cast(CameraEncoder | FrozenEncoder, encoder).fit(torch.from_numpy(frames))
    if plan.tokenizer_steps:
        model.tokenizer.load_state_dict(fresh.tokenizer.state_dict())
        targets = model.targets
        targets.scaler.fit(targets.unscaled(window_actions, window_state) if targets.any_relative else actions)
    return model


def _sampled_windows(dataset: Dataset, rows: NDArray[np.int64], config: PolicyConfig) -> Windows:
    values_per_row = len(config.query_steps) * config.action_chunk_size * dataset.actions.shape[1]
    values_per_row += config.n_obs_steps * dataset.state.shape[1]
    sampled = rows[:: len(rows) * values_per_row // _MOST_VALUES_FOR_STATISTICS + 1]
    # Add the rows of each column's extremes, or a column that rarely changes could pass for constant.
    tables = (dataset.actions[rows], dataset.state[rows])
    extremes = rows[np.concatenate([find(table, axis=0) for table in tables for find in (np.argmin, np.argmax)])]
    return dataset.windows(np.union1d(sampled, extremes), config, False)


def describe(plan: RunPlan) -> list[list[str]]:
    """Rows for a table of what the policy will learn from."""
    data, dataset, features = plan.split, plan.split.dataset.as_recorded, plan.features
    size = f"{console.count(len(dataset.episodes), 'episode')}, {len(dataset.actions):,} frames at {dataset.fps:g} fps"
    rows = [
        ["data", f"{dataset.name}: {size}"],
        ["held out", name_episodes(data.held_out) if data.held_out else "nothing"],
    ]
    rows += _task_rows(dataset)
    for camera in features.cameras:
        sizes = zip(("", "resized to ", "cropped to "), (camera.recorded, camera.resized, camera.cropped), strict=True)
        steps = {size: f"{verb}{size[0]}x{size[1]}" for verb, size in reversed(list(sizes))}
        depths = ", depths from {:g} to {:g}".format(*camera.depth_range) if camera.depth_range else ""
        rows.append(["camera", f"{camera.key}: {', '.join(reversed(steps.values()))}{depths}; {camera.mount}"])
    for title, vectors in (("state", features.states), ("action", features.actions)):
        rows.append([title, ", ".join(f"{vector.key} ({vector.width})" for vector in vectors) or "none"])
    pairs = [
        name if name == features.state_names[anchor] else f"{name} to {features.state_names[anchor]}"
        for name, anchor in zip(features.action_names, features.anchors, strict=True)
        if anchor is not None
    ]
    relative = f"predicted as distances from the state that they command: {', '.join(pairs)}"
    rows.append(["relative", relative if pairs else "none: no action is predicted as a distance from the state"])
    rows += [["derived", derivation] for derivation in plan.derivations]
    return rows


def _task_rows(dataset: Dataset) -> list[list[str]]:
    counts = [
        len(np.unique(dataset.episode_places(np.flatnonzero(dataset.task_numbers == number + 1))))
        for number in range(min(len(dataset.tasks), _TASKS_LISTED))
    ]
    rows = [
        ["task", f"{task!r}: {console.count(n, 'episode')}"] for task, n in zip(dataset.tasks, counts, strict=False)
    ]
    return rows + [["task", f"and {len(dataset.tasks) - len(rows):,} more"]] * (len(dataset.tasks) > len(rows))
