"""A policy says when it has finished and when it is lost."""

import itertools

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.runtime.status import Status, StatusTracker

from support import PROJECT, arm

GOALS = arm.goals(20, seed=1)
ELSEWHERE = GOALS + np.array([0, 70, 0])


def path(policy, n_steps=60, move=lambda state, action: state + arm.LAG * (action - state), goals=GOALS):
    policy.reset(seed=0)
    state, statuses, actions = arm.HOME + 0 * goals, [], []
    for _ in range(n_steps):
        actions.append(policy.select_action({arm.STATE: state, arm.GOAL: goals}))
        statuses.append(policy.statuses)
        state = move(state, actions[-1])
    return statuses, np.array(actions)


def share(statuses, name):
    return np.mean([getattr(status, name) for status in statuses])


@pytest.mark.slow
def test_progress_rises_to_a_finish_without_a_false_alarm(reaching):
    statuses, _ = path(Policy.from_pretrained(reaching[1], "cpu"))
    progress = [share(own, "progress") for own in statuses[:32:8]]
    assert progress == sorted(progress)
    assert (share(statuses[15], "is_finished"), progress[0] < 0.15) == (0, True)
    assert share(statuses[-1], "is_finished") >= 0.8  # Some goals lie beyond all 27 demonstrated ones.
    assert max(share(own, "is_lost") for own in statuses[:38]) <= 0.1  # A demonstration's length.


@pytest.mark.slow
def test_a_blocked_arm_and_a_strange_scene_are_lost_and_say_why(reaching):
    policy = Policy.from_pretrained(reaching[1], "cpu")
    blocked = path(policy, move=lambda state, _: state)[0][-1]
    assert share(blocked, "is_lost") == 1
    assert np.mean(["no progress" in status.reason for status in blocked]) >= 0.8
    strange = path(policy, 10, goals=ELSEWHERE)[0][-1]
    assert all(status.is_lost and "unlike" in status.reason for status in strange)


@pytest.mark.slow
def test_an_option_holds_a_lost_arm_still(reaching):
    moves = [
        np.ptp(
            path(Policy.from_pretrained(reaching[1], "cpu", hold_still=holds), 30, goals=ELSEWHERE)[1][10:],
            axis=0,
        )
        for holds in (True, False)
    ]
    assert moves[0].max() == 0 < moves[1].max()


def test_a_task_that_ends_where_it_began_is_not_finished_at_its_start():
    tracker = StatusTracker(longest_stall=10, fps=10)
    finished = [
        tracker.update(tick, progress, 0.5) or tracker.status.is_finished for tick, progress in enumerate([1, 0.4, 1])
    ]
    assert finished == [False, False, True]


@pytest.mark.parametrize(("end_error", "finishes_at"), [(0.02, 15), (0.14, 75)])
def test_the_robot_gets_time_for_the_rest_and_more_where_the_end_is_hard_to_tell(end_error, finishes_at):
    tracker = StatusTracker(longest_stall=20, fps=10, end_error=end_error)
    for tick in itertools.count():
        tracker.update(tick, 0.5 if tick < 10 else 0.955, 0.5)
        if tracker.status.is_finished:
            break
    assert tick == finishes_at


def test_an_end_that_comes_between_two_plans_stands():
    tracker = StatusTracker(longest_stall=20, fps=10)
    for step, progress, may_end in [(0, 0.5, True), (12, 0.97, True), (24, 0.2, False)]:
        tracker.update(step, progress, 0.5, may_end=may_end)
    assert tracker.status.is_finished


@pytest.mark.parametrize(("n_odd_plans", "is_lost"), [(2, False), (6, True)])
def test_only_a_lasting_oddity_is_lost(n_odd_plans, is_lost):
    tracker = StatusTracker(longest_stall=20, fps=10)
    for step, novelty in enumerate([0.7] * 10 + [1.25] * n_odd_plans):
        tracker.update(step, 0.5, novelty)
    assert tracker.was_lost == is_lost


def test_an_older_policy_has_no_status():
    run = PROJECT / "tests/releases/format_2/defaults"
    assert Policy.from_pretrained(run, "cpu").status == Status(None, None, None, None)
    with pytest.raises(ValueError, match="has no status"):
        Policy.from_pretrained(run, "cpu", hold_still=True)


@pytest.mark.slow
def test_an_untrained_transformer_does_not_move_the_arm(reaching):
    first = min((reaching[1] / "checkpoints").glob("0*"))
    with pytest.raises(ValueError, match="before its transformer's first update"):
        Policy.from_pretrained(first, "cpu")
    assert Policy.from_pretrained(first, "cpu", force=True).action_names == arm.JOINTS
