"""`vqtrain check`: runs all of training's checks on the data, without training. A recording is diagnosed instead."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.data.assembly import Request, survey_dataset, with_images_inspected
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.data.unusual.ranking import add_policy_errors
from vqtrain.diagnosis.command import diagnose_recording
from vqtrain.errors import UsageError
from vqtrain.evaluation.check_page import CHECK_PAGE, write_check
from vqtrain.evaluation.held_out import episode_errors
from vqtrain.evaluation.pictures import contact_sheet
from vqtrain.evaluation.policy_data import find_training_data, saved_config
from vqtrain.files import cache_folder, dated_folder, replace_file, writing_to
from vqtrain.policy.weights import load_model, restore
from vqtrain.policy_io.lookup import find_policy
from vqtrain.recorder.folder import RecordingFolder, is_recording
from vqtrain.recorder.layout import policy_digest
from vqtrain.training import preparation, resume
from vqtrain.training.launch import launched
from vqtrain.training.plan import RunPlan, layered


def check_dataset(config: TrainConfig, dataset: object = None) -> dict[str, Any]:
    """Do what `vqtrain check` does, and return check.json's content. Training will start if it has no `problems`."""
    config = layered(config, is_handed_data=dataset is not None)
    roots = config.dataset.root if isinstance(config.dataset.root, list) else [config.dataset.root]
    if len(roots) == 1 and roots[0] and is_recording(roots[0]):
        if config.policy.path:
            return _diagnose(config, RecordingFolder(roots[0]), config.policy.path)
        console.say("Note: This is a recording. To find out why episodes failed, add --policy.path=RUN.")
    inspection = _Inspection(config)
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


def _diagnose(config: TrainConfig, recording: RecordingFolder, policy: str) -> dict[str, Any]:
    folder = find_policy(policy)
    model = load_model(folder)
    if (demonstrations := find_training_data(model, folder, may_download=True)) is None:
        saved = saved_config(folder)
        fix = f"Restore it, unchanged: {saved.dataset.root}" if saved else "Name the run, and not a copy or an export"
        raise UsageError(
            f"A recording is compared with the data that {policy} was trained on, which was not found. {fix}."
        )
    wanted = recording.indices if config.dataset.episodes is None else config.dataset.episodes
    chosen = [episode for episode in wanted if episode not in config.dataset.exclude_episodes]
    if missing := set(chosen) - set(recording.indices):
        raise UsageError(f"{recording.root} has no {name_episodes(missing)}. Change --dataset.episodes.")
    digest = policy_digest(model.state_dict())
    if of_others := [episode for episode in chosen if recording.entry(episode)["policy"] != digest]:
        console.warn(
            f"Another policy recorded {name_episodes(of_others)}. If its data differs, the causes may be wrong."
        )
    output = config.output_dir or dated_folder("check")
    return diagnose_recording(recording, chosen, demonstrations.load(), model.features, output)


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
