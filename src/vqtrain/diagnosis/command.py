"""Diagnoses a recording's episodes, and writes check.json and check.html."""

from pathlib import Path
from typing import Any

import numpy as np

from vqtrain import console
from vqtrain.config.features import Features
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings
from vqtrain.diagnosis.attempt import Attempt
from vqtrain.diagnosis.diagnoser import Diagnoser, Diagnosis
from vqtrain.errors import UsageError
from vqtrain.evaluation import page, pictures
from vqtrain.evaluation.check_page import CHECK_JSON, CHECK_PAGE
from vqtrain.files import json_bytes, replace_file, writing_to
from vqtrain.recorder.folder import RecordingFolder
from vqtrain.recorder.reading import RecordedEpisode

_MOST_PICTURED = 20


def _check_fit(recording: RecordingFolder, features: Features) -> None:
    declared = recording.info["features"]
    lacking = [camera.key for camera in features.cameras if camera.key not in declared]
    lacking += [v.key for v in features.states + features.actions if declared.get(v.key, {}).get("shape") != [v.width]]
    if lacking:
        raise UsageError(f"{recording.root} lacks the policy's {', '.join(lacking)}. Name the policy that recorded it.")


def _title(attempt: Attempt) -> str:
    if attempt.episode.success is False:
        return f"Episode {attempt.episode.index} failed"
    ending = "finished" if attempt.is_finished.any() else "did not finish"
    return f"Episode {attempt.episode.index} has no outcome, and its status says that it {ending}"


def diagnose_recording(
    recording: RecordingFolder, chosen: list[int], demonstrations: Dataset, features: Features, output: Path
) -> dict[str, Any]:
    """Of the `chosen` episodes, all but the known successes: the status may call a near miss finished."""
    _check_fit(recording, features)
    diagnoser = Diagnoser(demonstrations, features)
    diagnoses: list[dict[str, Any]] = []
    parts = []
    for index in chosen:
        if (episode := RecordedEpisode(recording, index)).success:
            continue
        diagnosis = diagnoser.diagnose(attempt := Attempt(episode, features))
        if episode.success is None and attempt.is_finished.any() and not (diagnosis.causes or attempt.is_lost.any()):
            continue
        diagnoses.append(diagnosis.as_json())
        console.say("\n  ".join([f"{_title(attempt)}.", *map(console.one_line, diagnosis.sentences)]))
        parts.append(f"<h2>{_title(attempt)}</h2>")
        parts += [page.remark(text, is_warning=n == 1) for n, text in enumerate(diagnosis.sentences)]
        if len(diagnoses) <= _MOST_PICTURED:
            parts += _beside_the_nearest(diagnosis, demonstrations, features)
    summary = f"{len(diagnoses)} of {console.count(len(chosen), 'episode')} failed, or may have failed."
    results = Findings().as_json() | {"diagnoses": diagnoses}
    with writing_to(output):
        output.mkdir(parents=True, exist_ok=True)
        replace_file(output / CHECK_JSON, json_bytes(results))
        replace_file(output / CHECK_PAGE, page.document(f"Check of {recording.root}", [f"<p>{summary}</p>", *parts]))
    console.say(f"{summary}\nWrote {output / CHECK_PAGE}")
    return results


def _beside_the_nearest(diagnosis: Diagnosis, dataset: Dataset, features: Features) -> list[str]:
    attempt = diagnosis.attempt
    nearest = diagnosis.departure.nearest
    last = len(attempt.state) - 1
    middle = diagnosis.departure.step or last // 2
    steps = sorted({0, max(0, middle - round(dataset.fps)), middle, min(last, middle + round(dataset.fps)), last})
    parts = []
    if features.cameras:
        shown = dataset.images_at(diagnosis.paths.matching_timesteps(attempt, steps, nearest))
        times = ", ".join(f"{attempt.times[step]:.1f}" for step in steps)
        strips = {}
        for camera, own, demonstrated in zip(features.cameras, attempt.images_at(steps), shown, strict=True):
            strips[f"{camera.key}: this episode at {times} s"] = own
            strips[f"{camera.key}: demonstration {nearest}"] = demonstrated
        parts.append(page.strip("Top: this episode. Bottom: the nearest demonstration.", pictures.sheet(strips)))
    columns = list(features.space.drives.values()) or list(range(len(features.state_names)))
    paths = {"this episode": attempt.state, f"demonstration {nearest}": dataset.state[dataset.episodes[nearest]]}
    if columns:
        mark = None if diagnosis.departure.step is None else diagnosis.departure.step / dataset.fps
        names = np.take(features.state_names, columns).tolist()
        by_label = {label: path[:, columns] for label, path in paths.items()}
        parts.append(page.tiles(pictures.compared_paths(names, by_label, dataset.fps, mark)))
    return parts
