"""Everything that is read, built and checked before step 1."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig
from vqtrain.config.schema import given_settings
from vqtrain.data.action_space.space import describe_space
from vqtrain.data.assembly import Request, survey_dataset, with_required_keys
from vqtrain.data.dataset import Dataset, Split
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.holding_out import split_episodes
from vqtrain.demo.dataset import with_demo_written
from vqtrain.errors import UsageError
from vqtrain.export import upload
from vqtrain.learning.batches import Batches
from vqtrain.learning.defaults import with_schedule
from vqtrain.learning.feature_cache.features import needs_few_images
from vqtrain.learning.force_need import LEAST_GAIN, gain_from_forces
from vqtrain.learning.method import add_loss_terms
from vqtrain.learning.statistics import fit_statistics
from vqtrain.policy.encoders import encoder_named
from vqtrain.policy.model import VQBeT
from vqtrain.policy.pretrained import load_weights
from vqtrain.policy.weights import restore, with_tasks_added
from vqtrain.policy_io.lookup import load_policy
from vqtrain.policy_io.native import SavedPolicy
from vqtrain.training import resume, reuse
from vqtrain.training.evaluator import Evaluator
from vqtrain.training.failures import memory_explained
from vqtrain.training.launch import Launch
from vqtrain.training.own_data import (
    left_out_digests,
    roots_with_demonstrations,
    with_episodes_left_out,
    without_trained_episodes,
)
from vqtrain.training.plan import RunPlan, resolve
from vqtrain.training.preflight import preflight
from vqtrain.training.run_folder import Snapshot
from vqtrain.training.trackers import trackers_for

_TASKS_LISTED = 50


class Start(NamedTuple):
    """What a run starts from: a checkpoint, a policy to fine-tune, or neither."""

    policy: SavedPolicy | None = None
    snapshot: Snapshot | None = None
    config: TrainConfig | None = None  # the checkpoint's
    # In place of `policy`, if the run asks for another model: the policy whose parts are loaded where they fit.
    donor: SavedPolicy | None = None

    @classmethod
    def read(cls, config: TrainConfig, checkpoint: Path | None) -> "Start":
        if checkpoint:
            snapshot = resume.read_snapshot(checkpoint)
            saved = resume.read_config(checkpoint)
            resume.check_resumable(saved, config)
            return cls(snapshot.policy, snapshot, saved)
        if not config.policy.path:
            return cls()
        policy = load_policy(config.policy.path)
        return cls(donor=policy) if reuse.takes_parts(config, policy) else cls(policy)

    @property
    def features(self) -> Features | None:
        return self.policy.features if self.policy else None

    def policy_for(self, plan: RunPlan) -> SavedPolicy | None:
        """The saved weights, under the run's settings."""
        changes: dict[str, Any] = {"config": plan.config.policy, "features": plan.features}
        is_trained = self.snapshot and self.snapshot.position.step == plan.config.steps
        if self.policy and not is_trained:  # The status table belongs to weights that are about to change.
            changes["weights"] = {n: w for n, w in self.policy.weights.items() if not n.startswith("status_table.")}
        return self.policy and with_tasks_added(dataclasses.replace(self.policy, **changes))

    def model_to_fine_tune(self, plan: RunPlan) -> VQBeT | None:
        """The policy as it was saved, if this run is about to begin from one."""
        policy = None if self.snapshot else self.policy_for(plan)
        return restore(policy) if policy else None


def data_request(config: TrainConfig, start: Start, handed: object) -> Request:
    if "steps" in given_settings(config):
        with_schedule(config, start.config)  # Refuses an impossible schedule before the data is decoded.
    named = with_demo_written(config.dataset)
    thins = needs_few_images(config.policy)
    request = Request(named, config.policy, config.rename_map, config.num_workers, start.features, handed, thins)
    return dataclasses.replace(request, input_size=encoder_named(config.policy.vision_backbone).input_size)


def survey(config: TrainConfig, start: Start, handed: object, findings: Findings) -> tuple[Request, Dataset]:
    """Reads the data without its images. If it has only corrections, adds the policy's demonstrations to `config`.

    It also adds the force and touch columns that help.
    """
    if start.policy and not start.snapshot:
        config.dataset = with_episodes_left_out(config, data_request(config, start, handed))
    if start.donor and config.policy.strict:
        # It is the same robot, so the run takes the policy's columns and leaves out what the policy's run did.
        as_fine_tune = data_request(config, Start(start.donor), handed)
        config.dataset = with_episodes_left_out(config, as_fine_tune)
        config.dataset = with_required_keys(dataclasses.replace(as_fine_tune, dataset=config.dataset))
    dataset = survey_dataset(request := data_request(config, start, handed), findings)
    if (
        dataset.keys_with_forces
        and dataset.state_vectors
        and config.dataset.state_keys is None
        and not request.required
    ):
        helps, reason = _forces_help(request, dataset)
        if helps:
            config.dataset.state_keys = dataset.keys_with_forces
            findings.notes.clear()  # They describe the choice of columns that is now replaced.
            findings.problems.clear()
            dataset = survey_dataset(request := data_request(config, start, handed), findings)
        findings.note(reason)
    if config.policy.path and not any(map(dataset.is_whole, dataset.episodes)):
        config.dataset.root = roots_with_demonstrations(config, handed)
        findings.note(f"The data has only corrections, so the policy's dataset is added: {config.dataset.root[-1]}.")
        dataset = survey_dataset(request := data_request(config, start, handed), findings)
    return request, dataset


def _forces_help(request: Request, dataset: Dataset) -> tuple[bool, str]:
    added = ", ".join(dataset.keys_with_forces[len(dataset.state_vectors) :])
    chosen = dataclasses.replace(request.dataset, state_keys=dataset.keys_with_forces, camera_keys=[])
    policy = dataclasses.replace(request.policy, goal_keys=[])
    try:
        with_forces = survey_dataset(dataclasses.replace(request, dataset=chosen, policy=policy), Findings())
        with_forces.findings.raise_problems()
    except UsageError:
        return False, f"{added} is not used, because it cannot be read. To see why, name it in --dataset.state_keys."
    if (gain := gain_from_forces(with_forces, dataset.present_state.shape[1])) < LEAST_GAIN:
        return False, f"{added} is not used: it does not help on held-out episodes. --dataset.state_keys can add it."
    return True, f"{added} is used: on held-out episodes, it lowers a simple predictor's error by {gain:.0%}."


def _split(config: TrainConfig, start: Start, dataset: Dataset) -> Split:
    split = split_episodes(dataset, config.dataset, config.policy.tells_tasks_apart)
    if start.donor:
        return without_trained_episodes(split, start.donor.features)
    if not (config.policy.path and start.features):
        return split
    if not start.snapshot:
        return without_trained_episodes(split, start.features)
    # What a fine-tune holds out depends on the policy that it began with, so a resume takes it from the checkpoint.
    places = start.snapshot.position.data.get("held_out_places")
    return split if places is None else dataset.holding_out([e for n, e in enumerate(dataset.episodes) if n in places])


def check_same_data(config: TrainConfig, checkpoint: Path, handed: object) -> None:
    """For a finished run, whose own data may be gone."""
    start = Start.read(config, checkpoint)
    findings = Findings()
    try:
        dataset = survey(config, start, handed, findings)[1]
        findings.raise_problems()
    except UsageError:
        if handed is None and start.config and config.dataset.anchored() == start.config.dataset:
            return
        raise
    resume.check_data(resume.read_position(checkpoint).data, _split(config, start, dataset).identity())


def plan_run(config: TrainConfig, start: Start, request: Request, dataset: Dataset, launch: Launch) -> RunPlan:
    split = _split(config, start, dataset)
    if start.snapshot:
        resume.check_data(start.snapshot.position.data, split.identity())
    left_out = start.features.left_out if start.features else None
    if not start.snapshot:
        left_out = left_out_digests(request, list(dataset.episodes), left_out)
    return resolve(config, start.config, start.policy, split, launch, left_out, start.donor)


class Parts(NamedTuple):
    model: VQBeT
    average: VQBeT | None  # of its weights, if the checkpoint has one
    evaluator: Evaluator
    batches: Batches
    reuse: reuse.Reuse | None


def build(plan: RunPlan, start: Start, launch: Launch) -> Parts:
    """Builds the parts on the device, and runs the preflight check."""
    trackers_for(plan.config)
    if plan.config.policy.push_to_hub and launch.is_main:
        upload.check_credentials(plan.config.policy)
    with memory_explained("building the model", plan.config):
        average = None
        reused = None
        if start.snapshot:
            model, average = _resumed_models(plan, start)
            average = average and average.to(launch.device)
        else:
            model, reused = _first_model(plan, start)
        model.to(launch.device)
        evaluator = Evaluator(plan, launch, model)
    with memory_explained("training", plan.config):
        batches = Batches(plan.setup, model, launch.device, launch.rank, launch.n_ranks)
        preflight(model, batches, launch.is_bf16, plan.config.device_tolerance)
    return Parts(model, average, evaluator, batches, reused)


@contextlib.contextmanager
def _seeded(plan: RunPlan) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(plan.config.seed)
        yield


def _restored_for_training(plan: RunPlan, saved: SavedPolicy) -> VQBeT:
    """A loss term that the saved policy lacks starts from scratch."""
    model = restore(saved)
    with _seeded(plan):
        add_loss_terms(model)
    load_weights(model, model.state_dict() | saved.weights, "The saved weights")
    return model


def _resumed_models(plan: RunPlan, start: Start) -> tuple[VQBeT, VQBeT | None]:
    """The model that is trained, and any average of its weights."""
    policy = start.policy_for(plan)
    assert policy and start.snapshot
    saved = _restored_for_training(plan, policy)
    if raw := start.snapshot.raw_weights:
        return _restored_for_training(plan, dataclasses.replace(policy, weights=raw)), saved
    return saved, None


def _first_model(plan: RunPlan, start: Start) -> tuple[VQBeT, reuse.Reuse | None]:
    """For step 1 of a new run or a fine-tune."""
    has_new_tokenizer = bool(plan.tokenizer_steps)
    with _seeded(plan):
        fresh = VQBeT(plan.config.policy, plan.features)
        add_loss_terms(fresh)
    if policy := start.policy_for(plan):
        model = _restored_for_training(plan, policy)
        if has_new_tokenizer:
            model.tokenizer.load_state_dict(fresh.tokenizer.state_dict())
        fit_statistics(model, plan.split, is_new=False, has_new_tokenizer=has_new_tokenizer)
        return model, None

    donor = start.donor
    is_trained = donor is not None and donor.trained == "policy"
    loaded_cameras = reuse.camera_sources(donor, fresh) if donor and is_trained else {}
    for index, encoder in enumerate(fresh.encoders):
        if index not in loaded_cameras:
            encoder.load_pretrained()
    keeps_scales = bool(donor and is_trained and reuse.state_scales_fit(donor, fresh, plan.split))
    reused = reuse.load_parts(fresh, donor, not has_new_tokenizer, keeps_scales) if donor else None
    fit_statistics(fresh, plan.split, is_new=not keeps_scales, has_new_tokenizer=has_new_tokenizer)
    return fresh, reused


def describe(plan: RunPlan) -> list[list[str]]:
    """Rows for a table of what the policy will learn from."""
    data = plan.split
    dataset = plan.split.dataset.as_recorded
    features = plan.features
    size = (
        f"{console.count(len(dataset.episodes), 'episode')}, {len(dataset.actions):,} timesteps at {dataset.fps:g} fps"
    )
    rows = [
        ["data", f"{dataset.name}: {size}"],
        ["held out", name_episodes(data.held_out) if data.held_out else "nothing"],
    ]
    rows += _task_rows(dataset)
    for camera in features.cameras:
        sizes = zip(("", "resized to ", "cropped to "), (camera.recorded, camera.resized, camera.cropped), strict=True)
        steps = {size: f"{verb}{size[0]}x{size[1]}" for verb, size in reversed(list(sizes))}
        depths = ", depths from {:g} to {:g}".format(*camera.depth_range) if camera.depth_range else ""
        mount = "the camera is fixed" if camera.mount == "fixed" else "the camera moves with the robot"
        rows.append(["camera", f"{camera.key}: {', '.join(reversed(steps.values()))}{depths}; {mount}"])
    if dataset.frames.stride > 1:
        rows.append(
            ["images", f"one image in {dataset.frames.stride} is kept, because consecutive images are very similar"]
        )
    for title, vectors in (("state", features.states), ("action", features.actions)):
        rows.append([title, ", ".join(f"{vector.key} ({vector.width})" for vector in vectors) or "none"])
    rows += describe_space(features)
    pairs = [
        name if name == features.state_names[anchor] else f"{name} to {features.state_names[anchor]}"
        for name, anchor in zip(features.action_names, features.anchors, strict=True)
        if anchor is not None
    ]
    relative = f"these actions are predicted relative to the current state: {', '.join(pairs)}"
    if len(pairs) == len(features.action_names):
        relative = "all actions are predicted relative to the current state"
    rows.append(["relative", relative if pairs else "none: no action is predicted relative to the state"])
    if features.grippers:
        grippers = " or ".join(features.action_names[column] for column in features.grippers)
        rows.append(["waypoints", f"the policy aims for the pose of the next grasp or release (action: {grippers})"])
    policy = plan.config.policy
    seconds = policy.memory_steps * policy.memory_stride / dataset.fps
    rows.append(["memory", f"the states of the last {seconds:.0f} s" if seconds else "none"])
    rows += _chosen_part_rows(policy, features)
    rows += [["derived", derivation] for derivation in plan.derivations]
    return rows


def _chosen_part_rows(policy: PolicyConfig, features: Features) -> list[list[str]]:
    """The parts that a flag adds or replaces."""
    rows = [["loss term", f"{name}, with weight {weight:g}"] for name, weight in policy.loss_terms.items()]
    rows += [["transform", name] for name in policy.transforms]
    if policy.action_head:
        rows.append(["action head", policy.action_head])
    if features.cameras and not policy.has_default_encoder:
        rows.append(["encoder", policy.vision_backbone])
    return rows


def _task_rows(dataset: Dataset) -> list[list[str]]:
    counts = [
        len(np.unique(dataset.episode_indices(np.flatnonzero(dataset.task_numbers == number + 1))))
        for number in range(min(len(dataset.tasks), _TASKS_LISTED))
    ]
    rows = [
        ["task", f"{task!r}: {console.count(n, 'episode')}"] for task, n in zip(dataset.tasks, counts, strict=False)
    ]
    if n_more := len(dataset.tasks) - len(rows):
        rows.append(["task", f"and {n_more:,} more"])
    return rows
