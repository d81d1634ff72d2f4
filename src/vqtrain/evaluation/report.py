"""report.html: one file that tells how a run is going."""

import json
import time
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from vqtrain import console
from vqtrain.data.dataset import Split
from vqtrain.data.findings import name_episodes
from vqtrain.errors import first_line
from vqtrain.evaluation import page, rollouts, saliency, scores, trials, verdict
from vqtrain.evaluation.check_page import CHECK_PAGE
from vqtrain.evaluation.prediction_video import prediction_video
from vqtrain.evaluation.scores import Scores
from vqtrain.files import inside, read_json, replace_file
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.cameras import is_black

Line = dict[str, Any]

_SECONDS_BEFORE_FIRST_REFRESH = 10
# Drawing takes a second or two, and may cost this share of the run's time.
_SHARE_OF_TIME = 0.015
_NOT_DRAWN = ("step", "phase", "samples", "step_seconds", "n_episodes", "share_of_default_steps", "share_trained")


def _verdict(judged: verdict.Verdict) -> str:
    colour = judged.level.split()[0].lower()
    reasons = page.bullets(list(map(str, judged.reasons)), "ol")
    return f'<section class="verdict {colour}"><h2>{judged.level}</h2>{reasons}<p>{verdict.CAVEAT}</p></section>'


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
            console.warn(f"The report could not be written ({first_line(error)}). The run continues.")
        finally:
            model.train(was_training)
        self._due_at = started + (time.monotonic() - started) / _SHARE_OF_TIME

    def _page(self, model: VQBeT, lines: list[Line], step: int) -> bytes:
        config = self._config
        dataset = self._dataset
        newest = verdict.newest_scores(lines)
        is_finished = step == config["steps"]
        parts = [f"<p>{escape(dataset.name)}, {console.count(len(dataset.episodes), 'episode')}</p>"]
        if newest or is_finished:
            parts.append(_verdict(verdict.judge_run(lines)))
        if is_finished:
            parts += [self._video(model), self._what_to_record(newest)]
        parts.append(trials.section_for(self.path.parent))
        if "success_rate" in newest:
            parts.append(self._rollouts())
        if "joints" in newest:
            caption = f"Step {newest['step']:,}: {scores.headline(newest)}."
            parts.append(page.section("Held-out episodes", caption, *map(page.table, scores.tables(newest))))
        parts += self._plots(model, lines, has_transformer=step > config["policy"]["n_vqvae_training_steps"])
        if dataset.cameras:
            parts += self._cameras(model, is_finished)
        parts.append(f"<h2>Config</h2><pre>{escape(json.dumps(config, indent=2, ensure_ascii=False))}</pre>")
        return page.document(f"{config['job_name']}: step {step:,} of {config['steps']:,}", parts)

    def _example(self) -> tuple[int, str]:
        """An episode to show, and its caption. If possible it is held out, not unusual, and not black."""
        dataset = self._dataset
        unusual = dataset.findings.unusual_episodes()

        def flaws(episode: int) -> tuple[bool, bool]:
            timesteps = dataset.episodes[episode]
            return any(map(is_black, dataset.images_at(np.array([timesteps[len(timesteps) // 2]])))), episode in unusual

        episode = min((self._split.held_out or self._split.training)[:10], key=flaws)
        return episode, f"Episode {episode} ({'held out' if self._split.held_out else 'used in training'})."

    def _video(self, model: VQBeT) -> str:
        episode, caption = self._example()
        caption += " Grey is the demonstrated motion. Orange is the policy's plan for the same observations."
        video = page.video(prediction_video(model, self._dataset, episode), "autoplay")
        return page.section("Predicted and demonstrated motion", caption, video)

    def _what_to_record(self, newest: Scores) -> str:
        from vqtrain.evaluation import pictures

        advice = []
        if unusual := self._dataset.findings.unusual_episodes():
            advice.append(
                f"Look at the unusual {name_episodes(unusual)}. If something went wrong in an episode, record it again."
            )
        if verdict.lacks_episodes(newest):
            advice.append("More episodes would help. Put the objects in places that you have not used yet.")
            if tasks := newest.get("tasks"):
                advice.append(f"Begin with the weakest task: {max(tasks, key=lambda t: t['chunk_error'])['task']!r}.")
        else:
            advice.append("The scores suggest that more episodes like these would not help.")
        advice.append("When the policy fails on the robot, take control and record a correction.")
        parts = [page.bullets(advice), f'<p><a href="{CHECK_PAGE}">Details for each episode</a></p>']
        overlays = zip(self._dataset.cameras, saliency.where_objects_lay(self._split), strict=True)
        # A moving camera sees something else in each episode.
        if fixed := {camera.key: overlay for camera, overlay in overlays if camera.mount != "moving"}:
            parts.append(
                "<p>The first images of all training episodes, overlaid. Areas that look empty never had an object.</p>"
            )
            parts.append(page.image("Where the objects were", pictures.sheet(fixed)))
        return f"<h2>What to record next</h2>{''.join(parts)}"

    def _plots(self, model: VQBeT, lines: list[Line], has_transformer: bool) -> list[str]:
        from vqtrain.evaluation import pictures  # Matplotlib is slow to import, and step 1 should not wait for it.

        parts = []
        if has_transformer:
            episode, caption = self._example()
            plots = page.tiles(pictures.predictions(model, self._dataset, episode))
            parts.append(page.section("Predicted and recorded actions", caption, plots))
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
                parts.append(page.section(heading, "", page.tiles(pictures.curves(group, list(names)))))
        caption = "How often each code is used, and the action chunk that each first-layer code decodes to."
        warnings = [page.remark(text, is_warning=True) for text in _collapses(model)]
        parts.append(page.section("Codes", caption, *warnings, page.tiles(pictures.codes(model))))
        return parts

    def _cameras(self, model: VQBeT, is_finished: bool) -> list[str]:
        from vqtrain.evaluation import pictures

        title = "What the policy sees"
        parts = [page.section(title, "", page.strip(title, pictures.contact_sheet(self._dataset)))]
        if is_finished:
            strips = saliency.where_it_looks(model, self._split, self._example()[0], pictures.SHEET_IMAGES)
            looks = pictures.sheet({c.key: strip for c, strip in zip(self._dataset.cameras, strips, strict=True)})
            caption = "The highlighted pixels affect the policy's actions the most."
            parts.append(page.section("Where it looks", caption, page.strip("Where it looks", looks)))
        return parts

    def _rollouts(self) -> str:
        run = self.path.parent
        if not (run / rollouts.RESULTS).exists():
            return ""
        results = read_json(run / rollouts.RESULTS)
        videos = [path.read_bytes() for name in results["videos"][:6] if (path := inside(run, name)).is_file()]
        caption = f"Step {results.get('step', 0):,}: {rollouts.describe(results)}."
        return page.section("Rollouts", caption, *(page.video(video, 'class="small"') for video in videos))
