"""The offline scores and their verdict, on policies whose faults are known."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from vqtrain.evaluation import held_out, verdict
from vqtrain.policy.weights import load_model

from support import CAMERA, arm, encoded, load, metrics, split_of, write_dataset


def warnings_of(errors):
    return " ".join(remark.text for remark in verdict.judge(errors) if remark.is_warning)


def flowing(text):
    return " ".join(text.split())


@pytest.mark.slow
def test_a_good_policy_gets_no_warning_and_the_verdict_tops_the_report(reaching):
    errors = metrics(reaching[1], evaluations=True)[-1]
    assert warnings_of(errors) == ""
    assert (errors["dry_run_stalls"], errors["dry_run_runaways"]) == (0, 0)
    page = (reaching[1] / "report.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", page)[0] == "Verdict"
    assert "neither stalls nor runs away" in page
    assert "No offline score can know" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (lambda chunks, state: 0 * chunks + state, "it stalls in 100%"),
        (lambda _, state: _ * 0 + state + 9, "runs away"),
    ],
)
def test_the_offline_replay_finds_stalls_and_runaways(reaching, monkeypatch, fault, warning):
    model, split = load_model(reaching[1]), split_of(load(reaching[0]), None)
    sound, predict = held_out.measure(model, split), model.predict_chunk
    monkeypatch.setattr(model, "predict_chunk", lambda seen, noise: fault(predict(seen, noise), seen.state[:, -1:, :3]))
    faulty = held_out.measure(model, split)
    assert warning in warnings_of(faulty)
    assert faulty["drift"] > sound["drift"]


@pytest.mark.slow
def test_a_joint_that_hardly_moves_neither_swamps_the_score_nor_runs_away(cli, tmp_path):
    def add_idle_joints(columns):
        waver = 1e-3 * np.sin(np.arange(len(columns["action"])) / 9)
        grip = np.where(np.arange(len(waver)) == 50, 0.94, 1)
        columns[arm.STATE][:, 2], columns["action"][:, 2] = np.roll(waver, 1), waver
        columns[arm.GOAL][:, 2], columns["action.grip"] = 0, grip[:, None]

    root = arm.write_reaches(tmp_path / "data", spoil=add_idle_joints)
    cli(f"--dataset.root={root}", "--dataset.action_keys=action,action.grip", "--output_dir=run", *arm.QUICK)
    errors = metrics("run", evaluations=True)[-1]
    ratios = [joint["policy"] / joint["mean_action"] for joint in errors["joints"]]
    assert errors["held_out_relative_error"] == pytest.approx(np.mean(ratios[:3]))
    assert warnings_of(errors) == ""


@pytest.mark.slow
def test_it_tells_which_camera_is_used(cli, tmp_path):
    places = np.random.default_rng(0).integers(4, 26, 40).repeat(6)

    def draw(key, row):
        frame = np.full((32, 32, 3), 90, np.uint8)
        frame[12:18, places[row] - 2 : places[row] + 3] = 255 if key == CAMERA else 90
        return frame

    cameras = {CAMERA: (32, 32), "observation.images.wall": (32, 32)}
    numbers = {"action": places[:, None], arm.STATE: np.tile(np.arange(6), 40)[:, None]}
    root = write_dataset(tmp_path / "data", [6] * 40, cameras=cameras, cell=encoded, draw=draw, numbers=numbers)
    flags = [*arm.QUICK, "--steps=250", "--batch_size=16"]
    printed = flowing(cli(f"--dataset.root={root}", "--output_dir=run", *flags))
    assert f"It uses {CAMERA}" in printed
    assert "- It hardly uses observation.images.wall" in printed
    assert "there was no offline replay" in printed


@pytest.mark.slow
def test_the_best_checkpoint_is_the_one_that_drifts_least(cli, reaching):
    cli(f"--dataset.root={reaching[0]}", "--output_dir=run", *arm.QUICK, "--steps=120", "--save_freq=20")
    best = min(metrics("run", evaluations=True), key=lambda line: line["drift"])
    assert json.loads(Path("run/checkpoints/best.json").read_text())["step"] == best["step"]


@pytest.mark.slow
def test_a_fine_tune_scores_its_start_and_says_if_it_ended_worse(cli, reaching):
    root, run = reaching
    flags = [f"--policy.path={run}", f"--dataset.root={root}", "--steps=3", "--policy.ema_decay=0"]
    printed = cli(*flags, "--output_dir=tuned", "--policy.optimizer_lr=0.1")
    assert "Warning: The fine-tune ended worse than it began" in printed
    assert "probably" not in printed
    start = metrics("tuned", evaluations=True)[0]
    assert (start["step"], start["drift"]) == (0, pytest.approx(metrics(run, evaluations=True)[-1]["drift"]))


@pytest.mark.slow
def test_a_fine_tune_in_other_units_is_refused(cli, reaching, tmp_path):
    root = arm.write_reaches(tmp_path / "data", scale=np.pi / 180)
    flags = [f"--policy.path={reaching[1]}", f"--dataset.root={root}"]
    assert "radians in place of degrees" in cli(*flags, "--steps=2", status=2)
    assert "radians in place of degrees" in cli("check", *flags, status=2)


@pytest.mark.slow
def test_an_export_repeats_the_warnings(cli, reaching):
    cli(f"--dataset.root={reaching[0]}", "--output_dir=short", *arm.QUICK, "--steps=4")
    warning = verdict.judge_run(metrics("short", evaluations=True))[0]
    assert warning.is_warning
    assert warning.text in flowing(cli("export", "--policy.path=short", "--format=lerobot", "--output_dir=out"))


@pytest.mark.parametrize(("new", "old", "is_worse"), [(0.28, 0.23, False), (0.6, 0.2, True), (0.1, 0.6, True)])
def test_only_a_clear_rise_of_an_error_makes_a_fine_tune_worse(new, old, is_worse):
    remarks = verdict.judge({"new_error": new, "old_error": old}, {"new_error": 0.21, "old_error": 0.23})
    assert remarks[0].is_warning == is_worse


@pytest.mark.parametrize(("training_error", "advice"), [(0.3, "more episodes"), (0.9, "--steps")])
def test_a_good_gripper_hides_no_idle_arm_and_the_advice_agrees_with_itself(training_error, advice):
    joints = [{"policy": error, "mean_action": 1, "staying": None} for error in (1, 1, 0.1)]
    errors = {
        "joints": joints,
        "held_out_relative_error": 0.7,
        "chunk_error": 1,
        "training_chunk_error": training_error,
    }
    assert "no better than always taking the mean action" in warnings_of(errors)
    text = " ".join(remark.text for remark in verdict.judge(errors))
    assert [words for words in ("more episodes", "--steps") if words in text] == [advice]


@pytest.mark.slow
def test_compare_shows_what_differs_and_the_scores(cli, reaching):
    root, run = reaching
    cli(f"--dataset.root={root}", "--output_dir=short", *arm.QUICK, "--steps=20")
    rows = [line.split() for line in cli("compare", run, "short").splitlines()]
    drifts = [f"{metrics(folder, evaluations=True)[-1]['drift']:.3g}" for folder in (run, "short")]
    assert ["--steps", "500", "20"] in rows
    assert ["drift", *drifts] in rows
    assert not [row for row in rows if row[:1] == ["--batch_size"]]
    assert "two runs or more" in cli("compare", run, status=2)
    assert "is not a run" in cli("compare", run, root, status=2)


def test_rollouts_alone_tell_that_a_fine_tune_ended_worse():
    first = verdict.judge_run(
        [{"step": 0, "success_rate": 0.9, "success_interval": [0.8, 0.95]}, {"step": 5, "success_rate": 0.1}]
    )[0]
    assert first.is_warning
    assert "from 90% to 10%" in first.text


@pytest.mark.parametrize(("heading", "lookup", "is_warned"), [(0.89, 0.95, False), (0.44, 0.55, True)])
def test_only_a_clear_lag_behind_the_lookup_is_warned_of(heading, lookup, is_warned):
    errors = {"joints": [], "held_out_relative_error": 0.5, "heading": heading, "lookup_heading": lookup}
    assert ("less often than a lookup" in warnings_of(errors)) == is_warned


def test_a_multiple_of_a_negligible_error_is_no_fault():
    errors = {"joints": [], "held_out_relative_error": 1e-4, "chunk_error": 1e-4, "training_chunk_error": 1e-5}
    errors["pushed_error"] = 1e-3
    errors["changes"] = [{"name": "other light", "chunk_error": 3e-4}, {"name": "added things", "chunk_error": 0.2}]
    assert re.fullmatch(
        r"It is not robust to added objects \(20\.0 times the error\)\. Keep[^.]*\.", warnings_of(errors)
    )
    assert "not short of episodes" in flowing(verdict.as_text(verdict.judge(errors)))
