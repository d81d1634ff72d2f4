"""Whether a policy is ready, and what to do next. docs/reference/evaluation.md has the thresholds."""

import textwrap
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from vqtrain.evaluation.scores import Scores, change_label, factor

Level = Literal["Ready to try", "Try with care", "Not ready"]

CAVEAT = "Only trials on the robot show the success rate. Start slowly, and stay near the stop switch."
_MOST_REASONS = 3


class Bounds(NamedTuple):
    """Above the first value a policy needs care, and above the second it is not ready."""

    care: float
    not_ready: float = np.inf


_FAILURE_RATE = Bounds(0.3, 0.7)
_WRONG_HEADING = Bounds(0.2, 0.4)
_CHUNK_ERROR = Bounds(0.5, 0.95)
_GRASP_ERROR = Bounds(0.15, 0.5)  # Insertion policies that mostly fail have had 0.17.
_RUNAWAYS = Bounds(0.25, 0.25)
_STALLS = Bounds(0.5, 0.8)
# Each of these is the factor by which a change of the input raises the error.
_BRITTLE_ABOVE = 4
_USES_CAMERA_ABOVE = 1.1
_NOT_ROBUST_ABOVE = 1.4
_FOLLOWS_TASK_ABOVE = 1.2
# The policy's error in direction, as a share of that of the baseline that sees only the joints.
_LIKE_A_BLIND_POLICY_ABOVE = 0.6
# The causes of a large error.
_LEAST_EXPLAINED_BY_CODES = 0.15
_LEAST_SHARE_OF_STEPS = 0.5
_UNTRAINED_BELOW = 0.01
_MEMORIZING_BELOW = 0.7
# A fine-tune is worse if an error grows by its factor and by the margin. The new episodes are few, so theirs is noisy.
_WORSE_OLD = 1.25
_WORSE_NEW = 1.6
_WORSE_MARGIN = 0.01


class Reason(NamedTuple):
    finding: str
    next_step: str
    is_serious: bool = False

    def __str__(self) -> str:
        return f"{self.finding} {self.next_step}"


class Verdict(NamedTuple):
    level: Level
    reasons: list[Reason]

    def as_text(self) -> str:
        wrapping: dict[str, Any] = {"subsequent_indent": "     ", "break_on_hyphens": False, "break_long_words": False}
        lines = [textwrap.fill(f"  {n}. {reason}", 118, **wrapping) for n, reason in enumerate(self.reasons, 1)]
        return "\n".join([f"Verdict: {self.level}", *lines, f"  {CAVEAT}"])


def judge(scores: Scores, start: Scores | None = None) -> Verdict:
    """`start` holds the scores of the policy that a fine-tune began with."""
    if not np.isfinite(scores.get("held_out_error", 0)):
        skill = [
            Reason("Its actions are NaN or infinite, so its weights are damaged.", "Use another checkpoint.", True)
        ]
    elif (success_rate := scores.get("success_rate")) is not None:
        skill = list(_failures(success_rate, scores))
    elif "joints" in scores:
        skill = [*_imitation(scores), *_replay(scores)]
    else:
        skill = [
            Reason("Nothing was scored on held-out episodes.", "Run `vqtrain eval` on episodes that it never saw.")
        ]
    found = [*_harm(scores, start or {}), *skill, *_inputs(scores)]
    found = found or list(_weak_evidence(scores))
    reasons = sorted(found, key=lambda reason: not reason.is_serious)[:_MOST_REASONS]
    if not reasons:
        return Verdict("Ready to try", [])
    for index, reason in enumerate(reasons):
        if reason.next_step in (earlier.next_step for earlier in reasons[:index]):
            reasons[index] = reason._replace(next_step="The fix above applies here too.")
    return Verdict("Not ready" if reasons[0].is_serious else "Try with care", reasons)


def newest_scores(lines: list[dict[str, Any]]) -> Scores:
    """All scores of the latest evaluated step among a run's metrics."""
    evaluations = [line for line in lines if "loss" not in line]
    latest = [line for line in evaluations if line["step"] == evaluations[-1]["step"]]
    return cast(Scores, {key: value for line in latest for key, value in line.items()})


def judge_run(lines: list[dict[str, Any]]) -> Verdict:
    scores = newest_scores(lines)
    return judge(scores, newest_scores([line for line in lines if line["step"] == 0 < scores.get("step", 0)]))


def lacks_episodes(scores: Scores) -> bool:
    """Whether more episodes would help more than a change to the training."""
    gap = factor(scores.get("training_chunk_error", np.inf), scores.get("chunk_error", 0))
    return _training_fault(scores) is None and gap < _MEMORIZING_BELOW


def _training_fault(scores: Scores) -> str | None:
    if scores.get("share_trained", 1) < 1:
        return "Training had not finished when this was scored. Wait for the last checkpoint."
    if (share := scores.get("share_of_default_steps", 1)) < _LEAST_SHARE_OF_STEPS:
        return (
            f"The run was too short: {share:.0%} of the usual steps for this data. Train again in a new --output_dir, "
            "without --steps."
        )
    if scores.get("explained_by_codes", 1) < _LEAST_EXPLAINED_BY_CODES:
        return (
            "The tokenizer's codes explain very little of the motion. Train again without "
            "--policy.n_vqvae_training_steps and the --policy.vqvae flags."
        )
    return None


def _remedy(scores: Scores) -> str:
    """The likeliest cause of a large error, and its fix."""
    if lacks_episodes(scores):
        return (
            "It does much better on its training episodes than on held-out ones. Record more episodes, with objects in "
            "new places."
        )
    return (
        _training_fault(scores)
        or "Look for bad episodes with `vqtrain check`. Then train again with twice as many --steps."
    )


def _failures(success_rate: float, scores: Scores) -> Iterator[Reason]:
    """Rollouts measure what the offline scores can only estimate."""
    if 1 - success_rate > _FAILURE_RATE.care:
        finding = f"It succeeds in only {success_rate:.0%} of the simulated episodes."
        yield Reason(finding, _remedy(scores), 1 - success_rate > _FAILURE_RATE.not_ready)


def _imitation(scores: Scores) -> Iterator[Reason]:
    """At most one reason, because all of these have the same remedy."""
    found = []
    if "heading" in scores:
        found.append(
            (1 - scores["heading"], _WRONG_HEADING, "It often moves in a different direction than your demonstrations.")
        )
    else:
        found.append(
            (_arm_error(scores), _CHUNK_ERROR, "Its actions are very different from yours on held-out episodes.")
        )
    if "grasp_error" in scores:
        worst = max(scores["grasps"], key=lambda joint: joint["error"])
        finding = (
            f"It may miss small objects: at grasps and releases, {worst['name']} has an error of {worst['error']:.2g}, "
            "in the dataset's units."
        )
        found.append((scores["grasp_error"], _GRASP_ERROR, finding))
    recovery = factor(scores.get("pushed_error", 0), scores.get("chunk_error", 0))
    found.append((recovery, Bounds(_BRITTLE_ABOVE), "It does not recover when the arm is slightly off its path."))
    if scores.get("share_of_default_steps", 1) < _UNTRAINED_BELOW:
        found.append((1, Bounds(0, 0), "It has had almost no training."))
    reasons = [
        Reason(finding, _remedy(scores), value > bounds.not_ready)
        for value, bounds, finding in found
        if value > bounds.care
    ]
    if reasons:
        yield max(reasons, key=lambda reason: reason.is_serious)
    elif fault := _training_fault(scores):
        yield Reason("It may be less precise than its scores suggest.", fault)


def _arm_error(scores: Scores) -> float:
    """A gripper is easy to predict, and in a mean it would hide an arm that has learned nothing."""
    arm = [joint for joint in scores["joints"] if joint["mean_action"] and joint.get("is_arm", True)]
    shares = [joint["policy"] / joint["mean_action"] for joint in arm]
    return max(scores["held_out_relative_error"], float(np.median(shares or [0])))


def _replay(scores: Scores) -> Iterator[Reason]:
    if (runaways := scores.get("dry_run_runaways", 0)) > _RUNAWAYS.care:
        finding = f"In {runaways:.0%} of offline replays, it runs away from the demonstrated path."
        yield Reason(finding, "Do not put it on a robot yet.", runaways > _RUNAWAYS.not_ready)
    if (stalls := scores.get("dry_run_stalls", 0)) > _STALLS.care:
        next_step = _training_fault(scores) or "Record with shorter pauses, or record corrections where it stops."
        yield Reason(f"In {stalls:.0%} of offline replays, it stalls.", next_step, stalls > _STALLS.not_ready)


def _weak_evidence(scores: Scores) -> Iterator[Reason]:
    """Good scores mean little if a baseline without cameras gets nearly the same."""
    is_offline = scores.get("success_rate") is None
    if not (is_offline and scores.get("cameras") and "lookup_heading" in scores):
        return
    if factor(1 - scores["heading"], 1 - scores["lookup_heading"]) > _LIKE_A_BLIND_POLICY_ABOVE:
        yield Reason(
            "Its scores are good, but a baseline without cameras does almost as well. So it may not find the objects.",
            "Test it with the objects in new places. If there are several, always record them in the same order.",
        )


def _inputs(scores: Scores) -> Iterator[Reason]:
    usual = scores.get("chunk_error", 0)
    if (
        "start_error" in scores
        and factor(scores["wrong_task_start_error"], scores["start_error"]) < _FOLLOWS_TASK_ABOVE
    ):
        next_step = _training_fault(scores) or "Record each task in the same scenes, so that only the sentence differs."
        yield Reason("It almost ignores its task's sentence, so it may do another task.", next_step)
    cameras = scores.get("cameras", [])
    if cameras and all(factor(camera["shuffled_error"], usual) < _USES_CAMERA_ABOVE for camera in cameras):
        next_step = _training_fault(scores) or "Check that the cameras show the objects, or raise --policy.image_size."
        yield Reason("It almost ignores its cameras, so it will miss an object in a different place.", next_step)
    changes = scores.get("changes", [])
    if harmful := [change for change in changes if factor(change["chunk_error"], usual) > _NOT_ROBUST_ABOVE]:
        finding = f"It is not robust to {', '.join(map(change_label, harmful))}."
        yield Reason(finding, "Keep the scene as you recorded it, or record episodes with those changes.")


def _harm(scores: Scores, start: Scores) -> Iterator[Reason]:
    """What a fine-tune made worse."""

    def rise(before: float | None, after: float | None, allowed: float) -> str | None:
        if before is None or after is None or after <= allowed * before + _WORSE_MARGIN:
            return None
        return f"from {before:.3g} to {after:.3g}"

    lower_rate = "Keep the starting policy, or try a lower --policy.optimizer_lr."
    worse = "The fine-tune made the policy worse:"
    if change := rise(start.get("old_error"), scores.get("old_error"), _WORSE_OLD):
        next_step = "If you still need it, train on both datasets, as in --dataset.root=[OLD,NEW]."
        yield Reason(f"The fine-tune forgot part of the old task: the error on it rose {change}.", next_step)
    before = start.get("success_rate")
    after = scores.get("success_rate")
    if before is not None and after is not None:
        if after < start["success_interval"][0]:
            yield Reason(f"{worse} success fell from {before:.0%} to {after:.0%}.", lower_rate)
    elif "new_error" in scores:
        if change := rise(start.get("new_error"), scores["new_error"], _WORSE_NEW):
            yield Reason(f"{worse} the error on the new episodes rose {change}.", lower_rate)
    elif change := rise(start.get("drift"), scores.get("drift"), _WORSE_NEW):
        yield Reason(f"{worse} its drift rose {change}.", lower_rate)
