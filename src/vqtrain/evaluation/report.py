"""report.html: one file that tells how a run is going."""

import json
import time
from html import escape
from pathlib import Path
from typing import Any

from vqtrain import console
from vqtrain.data.dataset import Split
from vqtrain.errors import first_line
from vqtrain.evaluation import page, rollouts, saliency, trials, verdict
from vqtrain.evaluation.check_page import CHECK_PAGE
from vqtrain.files import inside, read_json, replace_file
from vqtrain.policy.model import VQBeT

Line = dict[str, Any]

_SECONDS_BEFORE_FIRST_REFRESH = 10
# Drawing takes a second or two, and may cost this share of the run's time.
_SHARE_OF_TIME = 0.015
_NOT_DRAWN = ("step", "phase", "samples", "step_seconds", "n_episodes")


def _picture(title: str, png: bytes, caption: str = "") -> str:
    return f"<h2>{title}</h2><p>{escape(caption)}</p>{page.image(title, png)}"


def _collapses(model: VQBeT) -> list[str]:
    in_use = model.tokenizer.quantizer.in_use()
    return [
        f"Codebook {layer} has collapsed: {n_used} of its {in_use.shape[1]} codes are in use. "
        "Train the tokenizer longer, with a larger batch, or lower --policy.vqvae_n_embed."
        for layer, n_used in enumerate(in_use.sum(dim=-1).tolist(), 1)
        if n_used < in_use.shape[1] / 2
    ]


class Report:
    def __init__(self, run: Path, config: dict[str, Any], split: Split) -> None:
        self.path = run / "report.html"
        self._config = config
        self._dataset = split.dataset
        self._held_out = split.held_out
        self._split = split
        self._due_at = time.monotonic() + _SECONDS_BEFORE_FIRST_REFRESH

    def refresh(self, model: VQBeT, lines: list[Line], step: int, is_urgent: bool) -> None:
        started = time.monotonic()
        if not is_urgent and started < self._due_at:
            return
        was_training = model.training
        try:
            replace_file(self.path, self._page(model.eval(), lines, step))
        except Exception as error:
            console.warn(f"The report could not be written ({first_line(error)}). The run goes on.")
        finally:
            model.train(was_training)
        self._due_at = started + (time.monotonic() - started) / _SHARE_OF_TIME

    def _page(self, model: VQBeT, lines: list[Line], step: int) -> bytes:
        from vqtrain.evaluation import pictures  # Matplotlib is slow to import, and step 1 should not wait for it.

        config = self._config
        dataset = self._dataset
        errors = next((line for line in reversed(lines) if "joints" in line), None)
        parts = [f"<p>{escape(dataset.name)}, {console.count(len(dataset.episodes), 'episode')}</p>"]
        remarks = [verdict.Remark(text, is_warning=True) for text in _collapses(model)]
        if errors or step == config["steps"]:
            remarks += verdict.judge_run(lines)
        if remarks:
            parts.append("<h2>Verdict</h2>")
        parts += [page.remark(*remark) for remark in remarks]
        parts.append(trials.section_for(self.path.parent))
        if step == config["steps"]:
            n_unusual = console.count(len(dataset.findings.unusual_episodes()), "unusual episode")
            parts.append(f'<p><a href="{CHECK_PAGE}">Which episodes to record again</a>: {n_unusual}.</p>')
        if any("success_rate" in line for line in lines):
            parts.append(self._rollouts())
        if errors:
            parts.append(
                f"<h2>Held-out episodes</h2><p>Step {errors['step']:,}: {escape(verdict.describe(errors, False))}.</p>"
            )
            scores = [[label, f"{errors[key]:.3g}"] for key, label in verdict.LABELS.items() if key in errors]
            for change in errors.get("changes", []):
                scores.append(
                    [f"error over a chunk, with {verdict.label_of(change['name'])}", f"{change['chunk_error']:.3g}"]
                )
            parts.append(page.table([["score", "value"], *scores]) + "<br>")
            parts += [
                page.table(rows) + "<br>" for rows in (verdict.joint_table(errors), verdict.task_table(errors)) if rows
            ]
        groups = {
            "Phase 1: the tokenizer": [line for line in lines if "loss" in line and line["phase"] == "vqvae"],
            "Phase 2: the transformer": [line for line in lines if "loss" in line and line["phase"] == "transformer"],
            "Evaluations": [line for line in lines if "loss" not in line],
        }
        for heading, group in groups.items():
            if len(group) > 1:
                names = dict.fromkeys(
                    n for line in group for n, v in line.items() if n not in _NOT_DRAWN and isinstance(v, int | float)
                )
                parts.append(_picture(heading, pictures.curves(group, list(names))))
        caption = "How often each code is used, then the chunk that each first-layer code decodes to."
        parts.append(_picture("Codes", pictures.codes(model), caption))
        if step > config["policy"]["n_vqvae_training_steps"]:
            episode = (self._held_out or list(dataset.episodes))[0]
            caption = f"Episode {episode}, which was {'held out' if self._held_out else 'trained on'}."
            parts.append(
                _picture("Predicted and recorded actions", pictures.predictions(model, dataset, episode), caption)
            )
        if dataset.cameras:
            parts += self._cameras(model, is_finished=step == config["steps"])
        parts.append(f"<h2>Config</h2><pre>{escape(json.dumps(config, indent=2, ensure_ascii=False))}</pre>")
        return page.document(f"{config['job_name']}: step {step:,} of {config['steps']:,}", parts)

    def _cameras(self, model: VQBeT, is_finished: bool) -> list[str]:
        from vqtrain.evaluation import pictures

        def by_camera(strips: list[saliency.Images]) -> bytes:
            return pictures.sheet({c.key: strip for c, strip in zip(self._dataset.cameras, strips, strict=True)})

        parts = [_picture("What the policy sees", pictures.contact_sheet(self._dataset))]
        if is_finished:
            looks = by_camera(saliency.where_it_looks(model, self._split, pictures.SHEET_IMAGES))
            parts.append(_picture("Where it looks", looks, "The highlighted pixels affect its actions the most."))
            caption = (
                "The first images of all training episodes, overlaid. Record episodes with objects in the empty areas."
            )
            overlay = by_camera(saliency.where_objects_lay(self._split))
            parts.append(_picture("Where the objects were", overlay, caption))
        return parts

    def _rollouts(self) -> str:
        run = self.path.parent
        if not (run / rollouts.RESULTS).exists():
            return ""
        scores = read_json(run / rollouts.RESULTS)
        videos = [path.read_bytes() for name in scores["videos"][:6] if (path := inside(run, name)).is_file()]
        tags = "".join(
            f'<video controls loop muted src="{page.embedded("video/mp4", video)}"></video>' for video in videos
        )
        return f"<h2>Rollouts</h2><p>Step {scores.get('step', 0):,}: {escape(rollouts.describe(scores))}.</p>{tags}"
