"""`vqtrain check`: all that training would find out about the data, at once and without training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.data.assembly import Request, survey_dataset
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings
from vqtrain.errors import UsageError
from vqtrain.evaluation.pictures import contact_sheet
from vqtrain.export import upload
from vqtrain.files import cache_folder, dated_folder, json_bytes, replace_file, writing_to
from vqtrain.training import preparation, resume
from vqtrain.training.batches import Batches
from vqtrain.training.evaluator import Evaluator
from vqtrain.training.fine_tuning import unit_warnings
from vqtrain.training.launch import launched
from vqtrain.training.plan import RunPlan, layered
from vqtrain.training.trackers import Trackers


def check_dataset(config: TrainConfig) -> dict[str, Any]:
    """Do what `vqtrain check` does, and return check.json's content. Training will start if it has no `problems`."""
    config, findings = layered(config), Findings()
    try:
        _inspect(config, findings)
    except UsageError as error:
        # This one ended the inspection. It may only be a list of those that are already recorded.
        if not (findings.problems and findings.problems[0] in str(error)):
            findings.problem(str(error))
    for label, texts in (("Assumed", findings.notes), ("Warning", findings.warnings)):
        for text in texts:
            console.say(f"{label}: {console.one_line(text)}")
    worst_first = sorted(findings.reasons, key=lambda e: (e not in findings.bad_episodes, -len(findings.reasons[e]), e))
    content = {
        "problems": findings.problems,
        "remedies": findings.remedy(),
        "warnings": findings.warnings,
        "assumptions": findings.notes,
        "suspects": [{"episode": int(episode), "reasons": findings.reasons[episode]} for episode in worst_first],
    }
    if config.output_dir:
        _write(config.output_dir / "check.json", json_bytes(content))
    return content


def _write(path: Path, content: bytes) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content)


def _inspect(config: TrainConfig, findings: Findings) -> None:
    run = config.output_dir
    checkpoint = resume.find_checkpoint(run, config.resume, config.checkpoint_path) if run else None
    if checkpoint:
        resume.check_resumable(resume.read_config(checkpoint), config)
    start = preparation.Start.read(config, checkpoint)
    dataset = _sound_part(preparation.data_request(config, start), findings)
    with launched(config) as launch:
        plan = preparation.plan_run(config, start, dataset, launch)
        _describe(plan)
        if original := start.model_to_fine_tune(plan):
            findings.warnings += unit_warnings(original, dataset)
        if findings.problems:
            return
        Trackers(plan)
        if config.policy.push_to_hub:
            upload.check_credentials(config.policy)
        model = preparation.make_models(plan, start)[0].to(launch.device)
        Evaluator(plan, launch, model)
        preparation.rehearse(model, Batches(plan, launch.device, launch.rank, launch.n_ranks), launch.is_bf16)


def _sound_part(request: Request, findings: Findings) -> Dataset:
    dataset = survey_dataset(request, findings)
    dataset.frames.open(request.threads, findings)
    if not dataset.frames.is_open:
        # Some frames were damaged. Without their episodes, the rest can still be looked at.
        rest = replace(request.dataset, exclude_episodes=sorted({*findings.already_excluded, *findings.bad_episodes}))
        findings.is_any_episode_sound = not findings.bad_episodes.issuperset(dataset.episodes)
        if findings.is_any_episode_sound:
            dataset = survey_dataset(replace(request, dataset=rest), Findings())
            dataset.frames.open(request.threads, findings)
    return dataset


def _describe(plan: RunPlan) -> None:
    dataset = plan.split.dataset
    lengths = [len(rows) for rows in dataset.episodes.values()]
    rows = [*preparation.describe(plan), ["lengths", f"{min(lengths)} to {max(lengths)} frames an episode"]]
    if dataset.cameras:
        rows.append(["cache", f"{console.size_in_words(dataset.frames.n_bytes)} in {cache_folder()}"])
    if dataset.cameras and dataset.frames.is_open:
        sheet = (plan.config.output_dir or dated_folder("check")) / "contact_sheet.png"
        _write(sheet, contact_sheet(dataset))
        rows.append(["contact sheet", str(sheet)])
    console.say(console.table(rows))
