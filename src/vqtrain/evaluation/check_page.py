"""check.json and check.html: what was found in the data, and the episodes to look at."""

from html import escape
from pathlib import Path

from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings
from vqtrain.evaluation import page
from vqtrain.files import json_bytes, replace_file

CHECK_JSON = "check.json"
CHECK_PAGE = "check.html"
_MOST_PICTURED = 20


def write_check(folder: Path, dataset: Dataset | None, findings: Findings) -> None:
    """`dataset` is None where none of it could be read."""
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(folder / CHECK_JSON, json_bytes(findings.as_json()))
    parts = [page.remark(text, is_warning=True) for text in (*findings.problems, *findings.remedy())]
    if unusual_episodes := findings.unusual_episodes():
        parts.append(
            "<p>The most unusual episodes are listed first. An unusual episode is not always a bad one, so look at it "
            f"before you exclude it. To exclude all of them:</p><pre>{escape(findings.flag_without_unusual())}</pre>"
        )
    elif dataset:
        parts.append("<p>No unusual episodes found.</p>")
    for rank, (episode, reasons) in enumerate(unusual_episodes.items()):
        parts += [f"<h2>Episode {episode}</h2>", *(page.remark(reason, is_warning=True) for reason in reasons)]
        if dataset and episode in dataset.episodes and rank < _MOST_PICTURED:
            parts += _pictures(dataset, episode, set(unusual_episodes))
    if findings.episode_errors:
        errors = sorted(findings.episode_errors.items(), key=lambda pair: -pair[1])
        parts += [
            "<h2>The policy's error on each episode</h2><p>Errors are relative to a baseline that always predicts the "
            "mean action. It is normal for held-out episodes to have larger errors.</p>",
            page.table([["episode", "error"], *([str(episode), f"{error:.1%}"] for episode, error in errors)]),
        ]
    for heading, texts in (("Warnings", findings.warnings), ("Assumed", findings.notes)):
        if texts:
            parts.append(f"<h2>{heading}</h2>")
        parts += [page.remark(text, is_warning=False) for text in texts]
    replace_file(folder / CHECK_PAGE, page.document(f"Check of {dataset.name if dataset else 'the data'}", parts))


def _pictures(dataset: Dataset, episode: int, unusual_episodes: set[int]) -> list[str]:
    from vqtrain.evaluation import pictures  # Matplotlib is slow to import.

    peers = next(group for group in dataset.episodes_by_task.values() if episode in group)
    normal = [e for e in peers if e not in unusual_episodes]
    if not normal:
        normal = [e for e in dataset.episodes if e not in unusual_episodes]
    parts = [page.tiles(pictures.episode_curves(dataset, episode, normal))]
    if dataset.cameras and dataset.frames.is_open:
        sheet = pictures.contact_sheet(dataset, [episode, *normal[:1]])
        parts.append(page.strip("Top: this episode. Bottom: a normal episode.", sheet))
    return parts
