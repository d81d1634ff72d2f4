"""A task that needs a memory gets one, and the memory works wherever the policy runs."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import Policy
from vqtrain.cli.main import main
from vqtrain.config.commands import DatasetConfig
from vqtrain.control import wire
from vqtrain.control.description import describe
from vqtrain.control.session import Session
from vqtrain.learning.curriculum import imitated
from vqtrain.learning.memory_need import why_memory_is_needed
from vqtrain.learning.reversals import reversals
from vqtrain.policy.weights import load_model
from vqtrain.runtime.history import History
from vqtrain.runtime.next_attempt import SceneWatch

from support import arm, assert_same_weights, buttons, finish, gripper, load, metrics, tiny, torchrun, write_dataset
from support.buttons import ABOVE, BUTTON, EXIT, HOME, drive, n_presses
from support.exports import onnx_policy

STARTS = HOME + np.random.default_rng(1).normal(0, 0.005, (20, 3))


def need(root):
    return why_memory_is_needed(load(root).holding_out([])) or "none"


def ready(run, **options):
    policy = Policy.from_pretrained(run, "cpu", limit_rate=False, **options)
    policy.reset(seed=0)
    return policy


def returning(random):
    place = np.array([*random.uniform([0.3, -0.2], [0.5, 0.2]), 0.05])
    return {
        "action": buttons.path(
            random, HOME, place, [0.1, 0.4, 0.3], [0, 0.4, 0.5], place + np.array([0, 0, 0.15]), EXIT
        )
    }


@pytest.mark.parametrize(
    ("demonstrate", "reason"),
    [
        (buttons.pressing, "returns to the same state"),
        (lambda random: buttons.waiting(random, random.normal(2, 0.1)), "always lasts the same time"),
        (buttons.after_a_signal, "depends on an earlier state"),
        (returning, "depends on an earlier state"),
        (lambda random: {"action": buttons.path(random, HOME, ABOVE, BUTTON, EXIT)}, "none"),
    ],
)
def test_the_data_decides_whether_there_is_a_memory(tmp_path, demonstrate, reason):
    assert reason in need(buttons.write(tmp_path, demonstrate))


@pytest.mark.slow
def test_picking_and_hesitating_need_no_memory(cli, tmp_path):
    assert need(gripper.write_picks(tmp_path / "picks", 30)) == "none"
    root = buttons.write(tmp_path / "waits", lambda random: buttons.waiting(random, random.uniform(0.5, 4)))
    printed = cli(*tiny(root, "run"))
    assert "of waiting during the task is skipped" in printed
    assert load_model("run").config.memory_steps == 0


@pytest.fixture(scope="module")
def presses(tmp_path_factory):
    """Press three times, and go back home."""
    folder = tmp_path_factory.mktemp("presses")
    root = buttons.write(folder / "data", functools.partial(buttons.pressing, end=HOME))
    assert main([f"--dataset.root={root}", f"--output_dir={folder / 'run'}", *buttons.QUICK]) == 0
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("n_action_steps", [None, 18])
def test_it_counts_and_then_stays_finished_also_if_it_plans_less_often(presses, n_action_steps):
    policy = ready(presses, n_action_steps=n_action_steps)
    assert (n_presses(drive(policy, STARTS, 700)) == 3).mean() >= 0.9
    assert np.mean([status.is_finished for status in policy.statuses]) >= 0.9


@pytest.mark.slow
def test_a_second_attempt_needs_no_reset(presses):
    policy = ready(presses)
    states = drive(policy, STARTS[0], 400)
    assert policy.status.is_finished
    assert n_presses(drive(policy, states[-1] + [-0.011, 0, 0], 400)) == 3


@pytest.mark.slow
def test_a_pause_does_not_restart_a_finished_robot(presses, monkeypatch):
    policy = ready(presses)
    states = drive(policy, STARTS[0], 400)
    monkeypatch.setattr("time.monotonic", lambda: np.inf)
    monkeypatch.setattr(policy._runner, "_expected_by", 0)
    assert n_presses(drive(policy, states[-1], 200)) == 0
    assert policy.status.is_finished


def test_a_change_during_a_pause_right_after_the_finish_starts_the_next_attempt():
    watch = SceneWatch(np.ones(3), settling_steps=12)
    watch.sees_a_change(0, np.zeros(3), [table_with(16)])
    watch.end_settling()
    assert any(watch.sees_a_change(step, np.zeros(3), [table_with(64)]) for step in range(1, 20))


def table_with(block_at, hand_at=None, exposure=1.0, glint=False):
    image = np.full((96, 96, 3), 100.0)
    image[40:48, block_at : block_at + 8] = 200, 20, 20
    if hand_at is not None:
        image[20:60, hand_at : hand_at + 20] = 220, 170, 140
    if glint:
        image[:4, :4] = 255
    return (exposure * image).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("scene", "restarts_at"),
    [
        (lambda step: table_with(16, exposure=1 - 0.4 * (step > 30)), None),
        (lambda step: table_with(16, glint=step > 30), None),
        (lambda step: table_with(16, hand_at=step if 30 < step < 60 else None), None),
        (lambda step: table_with(16 if step < 40 else 64, hand_at=step if 30 < step < 60 else None), 72),
    ],
    ids=["dimmer light", "a glint", "somebody passes", "somebody moves the block"],
)
def test_a_finished_robot_starts_again_only_once_the_scene_is_changed_and_the_hand_is_gone(scene, restarts_at):
    watch = SceneWatch(np.ones(3), settling_steps=12)
    changes = (step for step in range(100) if watch.sees_a_change(step, np.zeros(3), [scene(step)]))
    assert next(changes, None) == restarts_at


def test_a_reversal_is_a_waypoint_unless_the_gripper_moves_there(tmp_path):
    corners = np.array([[0, 0, 1], [1, 0, 1], [1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 0], [1, 1, 1]])
    path = np.stack([np.interp(np.arange(61), 10 * np.arange(7), column) for column in corners.T], axis=1)
    dataset = load(write_dataset(tmp_path / "data", [61], cameras={}, numbers={arm.STATE: path, "action": path}))
    assert reversals(dataset, [0, 1, 2], np.arange(0)).tolist() == [20, 50]
    assert reversals(dataset, [0, 1, 2], np.array([52])).tolist() == [20]


@pytest.mark.slow
def test_an_attempt_that_is_broken_off_starts_again_from_home(presses):
    policy = ready(presses)
    assert n_presses(drive(policy, STARTS[0], 120)) == 2
    assert n_presses(drive(policy, STARTS[1], 400)) == 3


@pytest.mark.slow
def test_a_pause_forgets_nothing(presses, monkeypatch):
    policy = ready(presses)
    before = drive(policy, STARTS, 100)
    monkeypatch.setattr("time.monotonic", lambda: 1e12)
    assert (n_presses(np.concatenate([before, drive(policy, before[-1], 400)])) == 3).mean() >= 0.9


@pytest.mark.slow
def test_a_press_by_a_person_who_takes_over_is_counted(presses):
    policy, led = ready(presses, force=True), buttons.path(np.random.default_rng(2), HOME, ABOVE, BUTTON, ABOVE)
    for state in led:
        policy.select_action({arm.STATE: np.tile(state, (20, 1))})
    assert (n_presses(drive(policy, np.tile(led[-1], (20, 1)), 400)) == 2).mean() >= 0.9


@pytest.mark.slow
def test_a_start_in_mid_task_still_comes_to_the_end(presses):
    states = drive(ready(presses), STARTS - HOME + BUTTON, 400)
    assert (np.abs(states[-1] - HOME).max(axis=1) < 0.05).mean() >= 0.9


@pytest.mark.slow
def test_every_way_to_run_it_gives_the_same_actions(cli, presses):
    expected = drive(ready(presses), STARTS[0], 144)
    np.testing.assert_allclose(drive(ready(presses), STARTS[:3], 144)[:, 0], expected, atol=1e-4)

    cli("export", f"--policy.path={presses}", "--format=onnx", "--output_dir=out")
    exported = onnx_policy("out", limit_rate=False)
    exported.reset(seed=0)
    np.testing.assert_allclose(drive(exported, STARTS[0], 144), expected, atol=1e-4)

    model, states = load_model(presses), [STARTS[0]]
    session = Session(model, describe(model))
    while len(states) < len(expected):
        reply = session.answer(wire.pack({arm.STATE: states[-1], "reset": len(states) == 1, "seed": 0}))
        for action in wire.unpack(reply)["actions"]:
            states.append(states[-1] + buttons.LAG * (action - states[-1]))
    np.testing.assert_allclose(states, expected, atol=1e-3)


@pytest.mark.slow
def test_it_counts_while_it_plans_in_the_background(presses):
    assert (n_presses(drive(ready(presses, background=True), STARTS, 500)) == 3).mean() >= 0.8


@pytest.mark.slow
def test_a_wait_that_always_lasts_the_same_time_is_kept(cli, tmp_path):
    root = buttons.write(tmp_path / "data", lambda random: buttons.waiting(random, 3))
    assert "a memory, because" in cli(f"--dataset.root={root}", "--output_dir=run", *buttons.QUICK)
    states = drive(ready("run"), STARTS, 300)
    seconds = (np.abs(states - ABOVE).max(axis=2) < 0.02).sum(axis=0) / buttons.FPS
    assert (np.abs(seconds - 3.3) < 0.8).mean() >= 0.9
    assert "of waiting during the task is skipped" in cli(*tiny(root, "without"), "--policy.memory_steps=0")


@pytest.mark.slow
def test_it_acts_on_a_signal_that_is_gone(cli, tmp_path):
    cli(
        f"--dataset.root={buttons.write(tmp_path / 'data', buttons.after_a_signal)}", "--output_dir=run", *buttons.QUICK
    )
    sides = np.array([-1, 1] * 10)
    states = drive(ready("run"), STARTS, 200, lambda step: {arm.GOAL: sides[:, None] * (step < buttons.FPS / 2)})
    assert (states[-1, :, 1] * sides > 0.2).mean() >= 0.9


@pytest.mark.slow
def test_a_run_with_a_memory_resumes_exactly_and_ranks_change_nothing(cli, presses):
    root = presses.with_name("data")
    cli(*tiny(root, "run"), "--save_freq=5")
    cli("--resume=true", "--checkpoint_path=run/checkpoints/000005", "--output_dir=branch")
    assert_same_weights("run", "branch")

    rates = ["--policy.optimizer_lr=1e-7", "--policy.optimizer_vqvae_lr=1e-7", "--policy.dropout=0"]
    cli(*tiny(root, "alone", 5, "cpu"), *rates, "--batch_size=8")
    finish([*torchrun(2), "-m", "vqtrain", *tiny(root, "ranks", 5, "cpu"), *rates, "--batch_size=4"])
    for name in ("stage_loss", "offset_loss", "grad_norm"):
        assert metrics("ranks")[-1][name] == pytest.approx(metrics("alone")[-1][name], rel=1e-3)


def test_a_history_has_what_the_policy_did_before_a_correction_and_nothing_of_other_episodes(tmp_path):
    def corrected(random):
        actions = buttons.path(random, HOME, ABOVE, BUTTON)
        return {"action": actions, "intervention": (np.arange(len(actions)) >= 20)[:, None]}

    recorded = load(buttons.write(tmp_path, corrected, 2))
    dataset = imitated(recorded.holding_out([]), DatasetConfig()).dataset
    takeover = np.array([dataset.episodes[1].start])
    history = dataset.timeline.before(takeover, np.array([30, 20, 5, 0]))[0]
    np.testing.assert_array_equal(history, recorded.state[recorded.episodes[1]][[0, 0, 15, 20]])


@pytest.mark.slow
def test_corrections_without_the_policys_own_timesteps_are_learned(cli, presses, tmp_path):
    aside = np.array([0.7, 0.2, 0.4])

    def back_from_aside(random):
        actions = buttons.path(random, aside, aside * [1, -1, 1], ABOVE)
        return {"action": actions, "intervention": np.ones((len(actions), 1), bool)}

    fixes = buttons.write(tmp_path / "fixes", back_from_aside, 8)
    flags = ["--steps=300", "--batch_size=48", "--eval_steps=0"]
    cli(f"--policy.path={presses}", f"--dataset.root={fixes}", "--output_dir=run", *flags)
    states = drive(ready("run", force=True), STARTS - HOME + aside, 40)
    assert (np.abs(states - aside * [1, -1, 1]).max(axis=2) < 0.1).any(axis=0).mean() >= 0.8
    assert (n_presses(drive(ready("run"), STARTS, 400)) == 3).mean() >= 0.8


@given(st.lists(st.integers(1, 40), min_size=1, max_size=200))
def test_a_history_is_bounded_and_follows_a_steady_motion_however_seldom_it_is_told(gaps):
    history = History(n_steps=6, stride=5)
    times = np.cumsum([0, *gaps])
    for time, gap in zip(times, [0, *gaps], strict=True):
        history.add(np.float32([time]), gap)
    np.testing.assert_allclose(history.states()[:, 0], (times[-1] - 5 * np.arange(6)[::-1]).clip(min=0), atol=1e-2)
    assert len(history._seen) <= 6 * 5 + 1
