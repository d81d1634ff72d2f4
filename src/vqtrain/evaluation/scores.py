"""A policy's scores, as metrics.jsonl and eval.json store them, and as text. See docs/reference/evaluation.md."""

from typing import NotRequired, TypedDict

from vqtrain import console

Table = list[list[str]]

_NEGLIGIBLE_ERROR = 0.01


class JointScores(TypedDict):
    """Mean absolute errors, in the joint's own units."""

    name: str
    is_arm: NotRequired[bool]
    policy: float
    mean_action: float
    staying: float | None  # the hold-still baseline
    moving_on: NotRequired[float]  # the constant-velocity baseline


class GraspScores(TypedDict):
    """Of one joint at grasps and releases, in its own units."""

    name: str
    error: float
    spread: float  # of the demonstrations


class TaskScores(TypedDict):
    task: str
    chunk_error: float


class CameraScores(TypedDict):
    name: str
    shuffled_error: float


class ChangeScores(TypedDict):
    name: str
    chunk_error: float


class Scores(TypedDict, total=False):
    """Each score is there only if the data allows it to be measured."""

    step: int
    share_of_default_steps: float
    share_trained: float
    joints: list[JointScores]
    held_out_error: float
    held_out_relative_error: float
    chunk_error: float
    training_chunk_error: float
    pushed_error: float
    new_error: float
    old_error: float
    start_error: float
    wrong_task_start_error: float
    explained_by_codes: float
    grasps: list[GraspScores]
    grasp_error: float
    heading: float
    lookup_heading: float
    drift: float
    dry_run_departure: float
    dry_run_stalls: float
    dry_run_runaways: float
    tasks: list[TaskScores]
    cameras: list[CameraScores]
    changes: list[ChangeScores]
    success_rate: float | None
    success_interval: list[float]


LABELS = {
    "heading": "heading (1 is perfect)",
    "lookup_heading": "heading of the joints-only baseline",
    "grasp_error": "error at grasps and releases, relative to the spread",
    "drift": "drift (0 is perfect)",
    "chunk_error": "chunk error",
    "pushed_error": "chunk error with a perturbed state",
    "training_chunk_error": "chunk error on training episodes",
    "held_out_relative_error": "error of the executed actions",
    "new_error": "chunk error on new or corrected episodes",
    "old_error": "chunk error on the earlier episodes",
    "explained_by_codes": "share of the motion that the tokenizer's codes explain",
    "dry_run_stalls": "share of offline replays that stall",
    "dry_run_runaways": "share of offline replays that run away",
}
_CHANGE_LABELS = {
    "other light": "different lighting",
    "added things": "added objects",
    "another tablecloth": "a different tablecloth",
}


def change_label(change: ChangeScores) -> str:
    return _CHANGE_LABELS.get(change["name"], change["name"])


def factor(error: float, usual: float) -> float:
    """The ratio of two errors. Both have a floor, because a multiple of a negligible error is still negligible."""
    return max(error, _NEGLIGIBLE_ERROR) / max(usual, _NEGLIGIBLE_ERROR)


def headline(scores: Scores) -> str:
    parts = []
    if "heading" in scores:
        parts.append(f"heading {scores['heading']:.2f} (best 1, baseline {scores['lookup_heading']:.2f})")
    if "drift" in scores:
        parts.append(f"drift {scores['drift']:.3g} (best 0)")
    parts.append(
        f"held-out action error {scores['held_out_error']:.4g} ({scores['held_out_relative_error']:.0%} of baseline)"
    )
    return ", ".join(parts)


def _number(value: object) -> str:
    return "-" if value is None else f"{value:.3g}"


def _sensitivities(scores: Scores) -> Table:
    """How many times as large each change of the input makes the error."""
    usual = scores.get("chunk_error", 0)
    factors = {
        f"images from another episode in {camera['name']}": factor(camera["shuffled_error"], usual)
        for camera in scores.get("cameras", [])
    }
    factors |= {change_label(change): factor(change["chunk_error"], usual) for change in scores.get("changes", [])}
    if "start_error" in scores:
        factors["the wrong task sentence"] = factor(scores["wrong_task_start_error"], scores["start_error"])
    return [[name, f"{value:.1f} times"] for name, value in factors.items()]


def tables(scores: Scores) -> list[Table]:
    """Each begins with its header."""
    grasps = [[joint["name"], _number(joint["error"]), _number(joint["spread"])] for joint in scores.get("grasps", [])]
    summary = [[label, _number(scores.get(key))] for key, label in LABELS.items() if key in scores]
    joints = [
        [
            joint["name"],
            *map(_number, (joint["policy"], joint["mean_action"], joint["staying"], joint.get("moving_on"))),
        ]
        for joint in scores.get("joints", [])
    ]
    tasks = [[repr(task["task"]), _number(task["chunk_error"])] for task in scores.get("tasks", [])]
    found = [
        [["at grasps and releases", "error", "spread in the demonstrations"], *grasps],
        [["score", "value"], *summary],
        [["change to the input", "effect on the error"], *_sensitivities(scores)],
        [["error per joint", "policy", "mean action", "hold still", "constant velocity"], *joints],
        [["task", LABELS["chunk_error"]], *tasks],
    ]
    return [table for table in found if len(table) > 1]


def as_text(scores: Scores) -> str:
    return "\n\n".join(map(console.table, tables(scores)))
