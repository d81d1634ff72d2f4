"""What the offline scores say, in words. docs/evaluation.md lists the thresholds."""

import textwrap
from typing import Any, NamedTuple

import numpy as np

from vqtrain import console

Line = dict[str, Any]

LABELS = {
    "heading": "heading",
    "lookup_heading": "the same, of a lookup that sees only the joints",
    "drift": "drift",
    "chunk_error": "error over a chunk",
    "pushed_error": "the same, with the state perturbed",
    "training_chunk_error": "the same, on training episodes",
    "held_out_relative_error": "error of the executed actions",
    "new_error": "error over a chunk, on new or corrected episodes",
    "old_error": "the same, on the others",
    "dry_run_stalls": "share of offline replays that stall",
    "dry_run_runaways": "share that run away",
}
# How some stored names of baselines and scene changes are shown.
_DISPLAY_NAMES = {
    "mean_action": "mean action",
    "staying": "hold still",
    "moving_on": "constant velocity",
    "other light": "different lighting",
    "added things": "added objects",
}
_MOST_RUNAWAYS = 0.25
_MOST_STALLS = 0.5
_MOST_DRIFT = 0.6
# Each of these is a multiple of the error over a chunk.
_BRITTLE_ABOVE = 4
_USES_CAMERA_ABOVE = 1.1
_MEMORIZING_BELOW = 0.7
_NOT_ROBUST_ABOVE = 1.4
_FOLLOWS_TASK_ABOVE = 1.2
_NEGLIGIBLE_ERROR = 0.01
# Relative to the lookup's heading. A good policy can score lower, by taking another valid route than the person did.
_LEAST_LEAD = 0.05
_MOST_LAG = 0.1
_NO_BETTER = 0.95
# A fine-tune is worse if its error, or else its drift, grows by this factor. With little held-out data, less is noise.
_WORSE_ERROR = 1.6
_WORSE_DRIFT = 1.25
_CAVEAT = (
    "No offline score can know whether a grasp holds, or what happens in a place that no episode shows. "
    "Only trials on the robot tell the success rate: start slowly."
)


class Remark(NamedTuple):
    text: str
    is_warning: bool = False


def label_of(name: str) -> str:
    return _DISPLAY_NAMES.get(name, name)


def judge(errors: Line, start: Line | None = None) -> list[Remark]:
    """Warnings first. `start` holds the scores of the policy that a fine-tune began with."""
    if "joints" not in errors:
        return [*_change(errors, start), Remark("Nothing was scored on held-out episodes, so there is no more to say.")]
    checks = (_learning, _replay, _cameras, _scene_changes, _task_following, _what_helps)
    remarks = [*(remark for check in checks for remark in check(errors)), *_change(errors, start)]
    return [*sorted(remarks, key=lambda remark: not remark.is_warning), Remark(_CAVEAT)]


def judge_run(lines: list[Line]) -> list[Remark]:
    """Judge by the newest offline scores among a run's metrics, or else by its newest rollouts."""
    scored = [line for line in lines if "joints" in line] or [line for line in lines if "success_rate" in line]
    start = scored[0] if scored and scored[0]["step"] == 0 < scored[-1]["step"] else None
    return judge(scored[-1] if scored else {}, start)


def _factor(error: float, usual: float) -> float:
    """The ratio of two errors. Both have a floor, because a multiple of a negligible error is still negligible."""
    return max(error, _NEGLIGIBLE_ERROR) / max(usual, _NEGLIGIBLE_ERROR)


def _lacks_episodes(errors: Line) -> bool:
    return _factor(errors.get("training_chunk_error", np.inf), errors.get("chunk_error", 0)) < _MEMORIZING_BELOW


def _remedy(errors: Line) -> str:
    """Every remark uses the same remedy, so that they never contradict each other."""
    return "Record more episodes, or corrections." if _lacks_episodes(errors) else "Train for more --steps."


def _learning(errors: Line) -> list[Remark]:
    remedy = f"{_remedy(errors)} Look at the data with `vqtrain check`."
    # Use the median over joints, not the mean: a gripper is easy, and would hide an arm that has learned nothing.
    shares = [
        joint["policy"] / joint["mean_action"]
        for joint in errors["joints"]
        if joint["mean_action"] and joint.get("is_arm", True)
    ]
    ratios = [joint["policy"] / joint["staying"] for joint in errors["joints"] if joint["staying"]]
    lead = errors.get("heading", 0) - errors.get("lookup_heading", 0)
    # A person's timing can inflate the per-step error, even for a policy that moves in the right direction.
    has_right_direction = lead > _LEAST_LEAD
    if (
        max(errors["held_out_relative_error"], float(np.median(shares or [0]))) >= _NO_BETTER
        and not has_right_direction
    ):
        return [Remark(f"The policy is no better than always taking the mean action. {remedy}", True)]
    if ratios and np.median(ratios) >= 1 and not has_right_direction:
        return [Remark(f"The policy is no better than holding still. {remedy}", True)]
    if lead < -_MOST_LAG:
        return [
            Remark(
                f"It moves in the right direction less often than a lookup that sees only the joints. {remedy}", True
            )
        ]
    if (factor := _factor(errors.get("pushed_error", 0), errors.get("chunk_error", 0))) > _BRITTLE_ABOVE:
        text = (
            f"The policy does not recover: a small perturbation of the state makes its error {factor:.0f} times as "
            f"large, so its low error is misleading. {_remedy(errors)}"
        )
        return [Remark(text, True)]
    return []


def _replay(errors: Line) -> list[Remark]:
    if "dry_run_stalls" not in errors:
        text = "The state follows too few of the actions, so there was no offline replay to find stalls or runaways."
        return [Remark(text)]
    stalls = errors["dry_run_stalls"]
    runaways = errors["dry_run_runaways"]
    remarks = []
    if runaways > _MOST_RUNAWAYS:
        text = f"On its own actions, it runs away from the demonstrated range in {runaways:.0%} of offline replays."
        remarks.append(Remark(f"{text} Do not put it on a robot. {_remedy(errors)}", True))
    elif errors["dry_run_departure"] > _MOST_DRIFT:
        text = "On its own actions, it strays far from the demonstrations."
        remarks.append(Remark(f"{text} That is fine if the task has many routes. {_remedy(errors)}", True))
    if stalls > _MOST_STALLS:
        text = f"On its own actions, it stalls in {stalls:.0%} of offline replays."
        remedy = "Correct it where it stops, or make --policy.action_chunk_size longer than the waits that were kept."
        remarks.append(Remark(f"{text} {remedy}", True))
    if remarks:
        return remarks
    if stalls or runaways:
        return [Remark(f"In offline replays, {stalls:.0%} stall and {runaways:.0%} run away: watch for that.")]
    return [Remark("In offline replays on its own actions, it neither stalls nor runs away.")]


def _cameras(errors: Line) -> list[Remark]:
    factors = {c["name"]: _factor(c["shuffled_error"], errors["chunk_error"]) for c in errors.get("cameras", [])}
    is_blind = all(factor < _USES_CAMERA_ABOVE for factor in factors.values())
    advice = (
        "If the scene differs between episodes, it will miss: check that objects show, or raise --policy.image_size."
        if is_blind
        else "Leaving it out of --dataset.camera_keys would save time."
    )
    remarks = []
    for name, factor in factors.items():
        if factor >= _USES_CAMERA_ABOVE:
            remarks.append(
                Remark(f"It uses {name}: another episode's images make its error {factor:.1f} times as large.")
            )
        else:
            text = f"It hardly uses {name}: another episode's images work about as well."
            remarks.append(Remark(f"{text} {advice}", is_blind))
    return remarks


def _scene_changes(errors: Line) -> list[Remark]:
    harmful: list[str] = []
    harmless: list[str] = []
    for change in errors.get("changes", []):
        factor = _factor(change["chunk_error"], errors["chunk_error"])
        group = harmful if factor > _NOT_ROBUST_ABOVE else harmless
        group.append(f"{label_of(change['name'])} ({factor:.1f} times the error)")
    remarks = []
    if harmful:
        remedy = "Keep those as they were recorded, or record episodes with them changed, and use the default encoder."
        remarks.append(Remark(f"It is not robust to {', '.join(harmful)}. {remedy}", True))
    if harmless:
        remarks.append(Remark(f"It is robust to {', '.join(harmless)}."))
    return remarks


def _task_following(errors: Line) -> list[Remark]:
    if "start_error" not in errors:
        return []
    factor = _factor(errors["wrong_task_start_error"], errors["start_error"])
    evidence = f"at an episode's start, another task's sentence makes its error {factor:.1f} times as large."
    if factor >= _FOLLOWS_TASK_ABOVE:
        return [Remark(f"It follows its task: {evidence}")]
    remedy = "Unless the scene alone tells the task, it will do the wrong one: record more of each, in the same scenes."
    return [Remark(f"It hardly follows its task: {evidence} {remedy}", True)]


def _what_helps(errors: Line) -> list[Remark]:
    if "training_chunk_error" not in errors:
        return []
    known = errors["training_chunk_error"]
    new = errors["chunk_error"]
    text = f"Its error is {known:.1%} on the episodes that it trained on and {new:.1%} on new ones, so"
    if _lacks_episodes(errors):
        return [Remark(f"{text} more episodes would help more than more steps. Vary the positions of the objects.")]
    return [Remark(f"{text} it is not short of episodes like these. If it fails, try twice the --steps.")]


def _change(errors: Line, start: Line | None) -> list[Remark]:
    if not start:
        return []
    if errors.get("success_rate") is not None and start.get("success_rate") is not None:
        is_worse = errors["success_rate"] < start["success_interval"][0]
        change = f"success went from {start['success_rate']:.0%} to {errors['success_rate']:.0%}"
    elif "new_error" in start and "new_error" in errors:
        is_worse = any(errors[k] > _WORSE_ERROR * start[k] + 0.05 for k in ("new_error", "old_error") if k in start)
        change = f"its error on new held-out data went from {start['new_error']:.3g} to {errors['new_error']:.3g}"
        if "old_error" in start:
            change += f", and on the rest from {start['old_error']:.3g} to {errors['old_error']:.3g}"
    elif "drift" in start and "drift" in errors:
        # A policy that has learned to recover follows the old paths less closely, so a small rise means nothing.
        is_worse = errors["drift"] > _WORSE_DRIFT * start["drift"] + 0.05
        change = f"drift went from {start['drift']:.3g} to {errors['drift']:.3g}"
    else:
        return []
    if is_worse:
        remedy = "Keep the starting policy, or try a lower --policy.optimizer_lr."
        return [Remark(f"The fine-tune ended worse than it began: {change}. {remedy}", True)]
    return [Remark(f"The fine-tune shows no harm: {change}. `vqtrain trials` tells which policy is better.")]


def as_text(remarks: list[Remark]) -> str:
    lines = [("Warning: " if remark.is_warning else "") + remark.text for remark in remarks]
    wrapping: dict[str, Any] = {"initial_indent": "  - ", "subsequent_indent": "    ", "break_on_hyphens": False}
    return "\n".join(["Verdict:", *(textwrap.fill(line, 118, break_long_words=False, **wrapping) for line in lines)])


def joint_table(errors: Line) -> list[list[str]]:
    predictors = [
        predictor for predictor in ("policy", "mean_action", "staying", "moving_on") if predictor in errors["joints"][0]
    ]
    rows = [
        [joint["name"], *("-" if joint[predictor] is None else f"{joint[predictor]:.4g}" for predictor in predictors)]
        for joint in errors["joints"]
    ]
    return [["joint", *map(label_of, predictors)], *rows]


def task_table(errors: Line) -> list[list[str]]:
    rows = [[repr(task["task"]), f"{task['chunk_error']:.3g}"] for task in errors.get("tasks", [])]
    return [["task", LABELS["chunk_error"]], *rows] if rows else []


def describe(errors: Line, per_joint: bool) -> str:
    headline = ""
    if "heading" in errors:
        headline += (
            f"heading {errors['heading']:.2f} of 1, against {errors['lookup_heading']:.2f} by the joints alone; "
        )
    if "drift" in errors:
        headline += f"drift {errors['drift']:.3g} (lower is better); "
    headline += (
        f"held-out action error {errors['held_out_error']:.4g} in the dataset's units, "
        f"{errors['held_out_relative_error']:.0%} of the mean action's"
    )
    tables = [joint_table(errors), task_table(errors)] if per_joint else []
    return "\n".join([headline, *(console.table(rows) for rows in tables if rows)])
