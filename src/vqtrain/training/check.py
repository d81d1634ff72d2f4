"""`vqtrain check`: all that training would find out about the data, at once and without training."""

import numpy as np
import torch

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings, brief
from vqtrain.data.loading import survey_dataset
from vqtrain.errors import UsageError
from vqtrain.evaluation.environments import Environment
from vqtrain.evaluation.pictures import contact_sheet
from vqtrain.files import cache_folder, dated_folder, replace_file, writing_to
from vqtrain.policy.normalization import is_constant
from vqtrain.training import preparation
from vqtrain.training.batches import Batches
from vqtrain.training.launch import launched
from vqtrain.training.preparation import Data

_FRAMES_SAMPLED = 8
# In levels of 255.
_BLACK_BELOW, _FROZEN_BELOW = 10, 6


def check(config: TrainConfig) -> None:
    config.validate()
    config.fill_schedule()
    findings = Findings()
    try:
        _inspect(config, findings)
    except UsageError as error:
        # Past some problems nothing more can be learned; the ones before still count.
        if not (findings.problems and findings.problems[0] in str(error)):
            findings.problem(str(error))
    for label, texts in (("Assumed", findings.notes), ("Warning", findings.warnings)):
        for text in texts:
            console.say(f"{label}: {text}")
    if findings.problems:
        problems = [f"Problem: {text}" for text in findings.problems]
        raise UsageError("\n".join(["Training would not start.", *problems, *findings.remedy()]))
    console.say("No problems: training will start.")


def _inspect(config: TrainConfig, findings: Findings) -> None:
    start = preparation.starting_policy(config)
    request = preparation.data_request(config, start)
    dataset = survey_dataset(request, findings)
    findings.warnings += _constant_joints(dataset)
    dataset.open_frames(request.threads, findings)
    data = Data.split(dataset, config)
    model = preparation.new_model(config, data, start)

    lengths = [len(rows) for rows in dataset.episodes.values()]
    rows = [
        *preparation.describe(data, model.features),
        ["lengths", f"{min(lengths)} to {max(lengths)} frames an episode"],
    ]
    if dataset.caches:
        rows.append(["cache", f"{console.size_in_words(sum(c.n_bytes for c in dataset.caches))} in {cache_folder()}"])
    if dataset.frames:
        findings.warnings += _dead_cameras(dataset)
        sheet = (config.output_dir or dated_folder("check")) / "contact_sheet.png"
        with writing_to(sheet.parent):
            sheet.parent.mkdir(parents=True, exist_ok=True)
            replace_file(sheet, contact_sheet(dataset))
        rows.append(["contact sheet", str(sheet)])
    console.say(console.table(rows))
    if findings.problems:
        return
    if config.env.type and config.env_eval_freq:
        Environment(config.env, model.features).rehearse()
    with launched(config) as launch:
        batches = Batches(config, dataset, data.rows, launch.device, launch.rank, launch.n_ranks)
        preparation.rehearse(model.to(launch.device), batches, launch.accelerator.mixed_precision)


def _constant_joints(dataset: Dataset) -> list[str]:
    found = []
    for vectors, values, effect in (
        (dataset.state_vectors, dataset.state, "Constant state columns, which the policy will ignore"),
        (dataset.action_vectors, dataset.actions, "Constant action columns, which the policy will repeat"),
    ):
        names = [name for vector in vectors for name in vector.names]
        flags = is_constant(torch.from_numpy(values.min(axis=0)), torch.from_numpy(values.max(axis=0))).tolist()
        if constant := [name for name, flag in zip(names, flags, strict=True) if flag]:
            found.append(f"{effect}: {', '.join(constant)}.")
    return found


def _dead_cameras(dataset: Dataset) -> list[str]:
    found = []
    for camera, frames in zip(dataset.cameras, dataset.frames, strict=True):
        states: dict[str, list[int]] = {"black": [], "frozen": []}
        for episode, rows in dataset.episodes.items():
            sample = frames[np.linspace(rows[0], rows[-1], _FRAMES_SAMPLED).astype(int)]
            if np.percentile(sample, 99.9) < _BLACK_BELOW:
                states["black"].append(episode)
            elif len(rows) > 1 and np.ptp(sample, axis=0).max() < _FROZEN_BELOW:
                states["frozen"].append(episode)
        found += [f"{camera.key} is {state} in {brief(episodes)}." for state, episodes in states.items() if episodes]
    return found
