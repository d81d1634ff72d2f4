"""`vqtrain check`: runs all of training's checks on the data, without training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.data.assembly import Request, survey_dataset, with_images_inspected
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings
from vqtrain.data.unusual.ranking import add_policy_errors
from vqtrain.errors import UsageError
from vqtrain.evaluation.check_page import CHECK_PAGE, write_check
from vqtrain.evaluation.held_out import episode_errors
from vqtrain.evaluation.pictures import contact_sheet
from vqtrain.files import cache_folder, dated_folder, replace_file, writing_to
from vqtrain.policy.weights import restore
from vqtrain.training import preparation, resume
from vqtrain.training.launch import launched
from vqtrain.training.plan import RunPlan, layered


def check_dataset(config: TrainConfig, dataset: object = None) -> dict[str, Any]:
    """Do what `vqtrain check` does, and return check.json's content. Training will start if it has no `problems`."""
    inspection = _Inspection(layered(config, is_handed_data=dataset is not None))
    config = inspection.config
    findings = inspection.findings
    try:
        inspection.run(dataset)
    except UsageError as error:
        # This error ended the inspection. It may only repeat the problems that are already recorded.
        if not (findings.problems and findings.problems[0] in str(error)):
            findings.problem(str(error))
    for label, texts in (("Assumed", findings.notes), ("Warning", findings.warnings)):
        for text in texts:
            console.say(f"{label}: {console.one_line(text)}")
    unusual_episodes = {
        e: reasons for e, reasons in findings.unusual_episodes().items() if e not in findings.bad_episodes
    }
    for episode, reasons in unusual_episodes.items():
        console.say(f"Unusual: episode {episode}. {console.one_line(' '.join(reasons))}")
    if unusual_episodes:
        console.say(f"To train without the unusual episodes: {findings.flag_without_unusual()}")
    if config.output_dir or unusual_episodes:
        with writing_to(inspection.folder):
            write_check(inspection.folder, inspection.dataset, findings)
        console.say(f"Wrote {inspection.folder / CHECK_PAGE}")
    return findings.as_json()


class _Inspection:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.findings = Findings()
        self.folder = config.output_dir or dated_folder("check")
        self.dataset: Dataset | None = None

    def run(self, handed: object) -> None:
        config = self.config
        findings = self.findings
        run = self.config.output_dir
        checkpoint = resume.find_checkpoint(run, config.resume, config.checkpoint_path) if run else None
        start = preparation.Start.read(config, checkpoint)
        request, dataset = preparation.survey(config, start, handed, findings)
        self.dataset = dataset = _undamaged_part(request, dataset)
        if not dataset.frames.is_open:
            return
        self.dataset = dataset = with_images_inspected(dataset, request, findings)
        with launched(config) as launch:
            plan = preparation.plan_run(config, start, request, dataset, launch)
            _describe(plan, self.folder)
            if findings.problems:
                return
            preparation.build(plan, start, launch)
            if (saved := start.policy_for(plan)) and saved.trained == "policy":
                errors = episode_errors(restore(saved).to(launch.device).eval(), plan.split)
                add_policy_errors(plan.split, errors, findings)


def _undamaged_part(request: Request, dataset: Dataset) -> Dataset:
    findings = dataset.findings
    dataset.frames.open(request.threads, findings)
    if not dataset.frames.is_open:
        # Some images were damaged. The episodes without damage can still be checked.
        rest = replace(request.dataset, exclude_episodes=sorted({*findings.already_excluded, *findings.bad_episodes}))
        findings.is_any_episode_usable = not findings.bad_episodes.issuperset(dataset.episodes)
        if findings.is_any_episode_usable:
            dataset = survey_dataset(replace(request, dataset=rest), Findings())
            dataset.frames.open(request.threads, findings)
    return dataset


def _describe(plan: RunPlan, folder: Path) -> None:
    dataset = plan.split.dataset.as_recorded
    lengths = [len(timesteps) for timesteps in dataset.episodes.values()]
    rows = [*preparation.describe(plan), ["lengths", f"{min(lengths)} to {max(lengths)} timesteps per episode"]]
    if dataset.cameras:
        rows.append(["cache", f"{console.size_in_words(dataset.frames.n_bytes)} in {cache_folder()}"])
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            replace_file(sheet := folder / "contact_sheet.png", contact_sheet(dataset))
        rows.append(["contact sheet", str(sheet)])
    console.say(console.table(rows))
