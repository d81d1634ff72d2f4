"""`vqtrain check`: all that training would find out about the data, at once and without training."""

from dataclasses import replace

import torch

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings
from vqtrain.data.loading import survey_dataset
from vqtrain.errors import UsageError
from vqtrain.evaluation.environments import Environment
from vqtrain.evaluation.pictures import contact_sheet
from vqtrain.export import upload
from vqtrain.files import cache_folder, dated_folder, replace_file, writing_to
from vqtrain.policy.normalization import is_constant
from vqtrain.training import preparation, resume
from vqtrain.training.batches import Batches
from vqtrain.training.launch import launched
from vqtrain.training.preparation import Data
from vqtrain.training.trackers import Trackers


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
    dataset.open_frames(request.threads, findings)
    if dataset.caches and not dataset.frames:
        # Some frames were damaged. Without their episodes, the rest can still be looked at.
        rest = replace(request.dataset, exclude_episodes=sorted({*findings.already_excluded, *findings.bad_episodes}))
        findings.is_any_episode_sound = not findings.bad_episodes.issuperset(dataset.episodes)
        if findings.is_any_episode_sound:
            dataset = survey_dataset(replace(request, dataset=rest), Findings())
            dataset.open_frames(request.threads, findings)
    findings.warnings += _constant_joints(dataset)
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
    if config.output_dir and (checkpoint := resume.find_checkpoint(config, config.output_dir)):
        resume.reconcile(config, checkpoint)
        resume.check_data(resume.read_position(checkpoint).data, data.identity())
    Trackers(config)
    if config.policy.push_to_hub:
        upload.check_credentials(config.policy)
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
