"""The offline scores and their verdict, on policies whose faults are known."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import vqtrain
from vqtrain.evaluation import held_out, verdict
from vqtrain.evaluation.grasp_precision import grasp_precision
from vqtrain.policy.weights import load_model

from support import CAMERA, arm, encoded, gripper, load, metrics, split_of, write_dataset


def warnings_of(errors):
    """As for a run of the usual length. These runs are short, and the verdict would say so."""
    return " ".join(map(str, verdict.judge(errors | {"share_of_default_steps": 1}).reasons))


def flowing(text):
    return " ".join(text.split())


@pytest.mark.slow
def test_a_good_policy_gets_no_warning_and_the_verdict_tops_the_report(reaching):
    errors = metrics(reaching[1], evaluations=True)[-1]
    assert warnings_of(errors) == ""
    assert (errors["dry_run_stalls"], errors["dry_run_runaways"]) == (0, 0)
    page = (reaching[1] / "report.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", page)[0] == "Try with care"
    assert "The run was too short: 14% of the usual steps" in page
    assert "Only trials on the robot" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (lambda chunks, state: 0 * chunks + state, "In 100% of offline replays, it stalls"),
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
    used, unused = (float(re.search(rf"another episode in {key} ([\d.]+) times", printed)[1]) for key in cameras)
    assert used > 2 > 1.1 > unused
    assert "almost ignores its cameras" not in printed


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
    assert "The fine-tune made the policy worse" in printed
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
    judged = verdict.judge_run(metrics("short", evaluations=True))
    assert judged.level == "Not ready"
    assert "The run was too short" in judged.reasons[0].next_step
    assert judged.as_text() in cli("export", "--policy.path=short", "--format=lerobot", "--output_dir=out")


GOOD = {"joints": [], "held_out_relative_error": 0.1, "chunk_error": 0.1, "heading": 0.95, "lookup_heading": 0.9}


@pytest.mark.parametrize(
    ("new", "old", "finding"), [(0.28, 0.23, ""), (0.6, 0.2, "made the policy worse"), (0.1, 0.345, "forgot")]
)
def test_only_a_clear_rise_of_an_error_counts_against_a_fine_tune(new, old, finding):
    judged = verdict.judge(GOOD | {"new_error": new, "old_error": old}, {"new_error": 0.21, "old_error": 0.23})
    assert judged.level == ("Try with care" if finding else "Ready to try")
    assert finding in judged.as_text()


def test_the_grasp_error_of_an_insertion_policy_that_mostly_fails_is_not_ready_to_try():
    grasps = [{"name": "shoulder_lift.pos", "error": 2.8, "spread": 10.3}]
    assert verdict.judge(GOOD | {"grasp_error": 0.17, "grasps": grasps}).level == "Try with care"


@pytest.mark.parametrize(("blind_heading", "level"), [(0.86, "Try with care"), (0.75, "Ready to try")])
def test_a_camera_policy_must_be_clearly_better_than_a_blind_baseline(blind_heading, level):
    found = {"heading": 0.9, "lookup_heading": blind_heading, "cameras": [{"key": CAMERA, "shuffled_error": 0.13}]}
    assert verdict.judge(GOOD | found).level == level


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        ({"training_chunk_error": 0.3}, "Record more episodes"),
        ({"training_chunk_error": 0.9}, "twice as many --steps"),
        ({"training_chunk_error": 0.3, "share_of_default_steps": 0.1}, "too short"),
        ({"training_chunk_error": 0.3, "share_trained": 0.4}, "had not finished"),
        ({"held_out_error": float("nan")}, "another checkpoint"),
        ({"training_chunk_error": 0.3, "explained_by_codes": 0}, "tokenizer's codes"),
    ],
)
def test_a_good_gripper_hides_no_idle_arm_and_the_advice_names_the_cause(found, advice):
    joints = [{"policy": error, "mean_action": 1, "staying": None} for error in (1, 1, 0.1)]
    judged = verdict.judge({"joints": joints, "held_out_relative_error": 0.7, "chunk_error": 1} | found)
    assert judged.level == "Not ready"
    [reason] = judged.reasons
    assert advice in reason.next_step
    assert ("more episodes" in reason.next_step) == ("more episodes" in advice)


@pytest.mark.slow
def test_an_untrained_tokenizer_is_measured_as_one(cli, reaching):
    cli(
        f"--dataset.root={reaching[0]}",
        "--output_dir=run",
        *arm.QUICK,
        "--steps=3",
        "--policy.n_vqvae_training_steps=1",
    )
    untrained, trained = (metrics(run, evaluations=True)[-1]["explained_by_codes"] for run in ("run", reaching[1]))
    assert untrained < 0.1 < 0.7 < trained


def test_there_are_at_most_three_reasons_the_serious_first_and_no_advice_is_repeated():
    found = GOOD | {"heading": 0.75, "dry_run_stalls": 0.6, "dry_run_runaways": 1, "share_of_default_steps": 0.1}
    found["cameras"] = [{"name": "front", "shuffled_error": 0.1}]
    judged = verdict.judge(found)
    assert [reason.is_serious for reason in judged.reasons] == [True, False, False]
    assert judged.as_text().splitlines()[0] == "Verdict: Not ready"
    assert flowing(judged.as_text()).count("too short") == 1


@pytest.mark.slow
def test_the_same_episodes_get_the_same_scores_however_they_are_named(reaching, tmp_path):
    root, run = reaching

    def scored(**dataset):
        found = vqtrain.evaluate(run, dataset=dataset, output_dir=tmp_path / "scores")
        del found["provenance"]
        return found

    plain = scored(root=root)
    episodes = plain["held_out_episodes"]
    assert scored(root=root, episodes=episodes) == plain
    assert scored(root=shutil.copytree(root, "copy"), exclude_episodes=list({*range(30)} - {*episodes})) == plain
    assert plain["lookup_heading"] == metrics(run, evaluations=True)[-1]["lookup_heading"]


@pytest.mark.slow
def test_a_fine_tune_on_another_task_is_measured_on_the_old_one(cli, reaching, tmp_path):
    def swing_back(columns):
        for key in (arm.STATE, "action"):
            columns[key][:, 0] *= -0.3

    other = arm.write_reaches(tmp_path / "other", spoil=swing_back)
    printed = cli(f"--policy.path={reaching[1]}", f"--dataset.root={other}", "--output_dir=tuned", "--steps=150")
    assert "forgot part of the old task" in printed
    start = metrics("tuned", evaluations=True)[0]
    assert start["old_error"] == pytest.approx(metrics(reaching[1], evaluations=True)[-1]["chunk_error"])


@pytest.mark.slow
def test_the_error_at_grasps_is_in_the_joints_units_and_ignores_timing(tmp_path):
    split = split_of(load(gripper.write_picks(tmp_path / "data", n_episodes=20)), 0.2)
    dataset = split.dataset
    features = SimpleNamespace(grippers=[3], state_names=list("xyzg"))
    model = SimpleNamespace(features=features, config=SimpleNamespace(action_chunk_size=12))

    def errors(offset, delay):
        def predict(starts):
            return dataset.actions[starts[:, None] + np.arange(12) - delay] + np.float32([*offset, 0])

        return grasp_precision(model, split, predict)["grasps"]

    assert [joint["error"] for joint in errors([0.05, 0, 0], delay=2)] == pytest.approx([0.05, 0, 0], abs=1e-5)
    # Only the grasps vary. The releases are all in one place.
    places = gripper.blocks(20, seed=0)
    spreads = [*np.abs(places - np.median(places, axis=0)).mean(axis=0) / 2, 0]
    assert [joint["spread"] for joint in errors([0, 0, 0], delay=0)] == pytest.approx(spreads, abs=0.01)


@pytest.mark.slow
def test_compare_shows_what_differs_and_the_scores(cli, reaching):
    root, run = reaching
    cli(f"--dataset.root={root}", "--output_dir=short", *arm.QUICK, "--steps=20")
    rows = [line.split() for line in cli("compare", run, "short").splitlines()]
    drifts = [f"{metrics(folder, evaluations=True)[-1]['drift']:.3g}" for folder in (run, "short")]
    assert ["--steps", "500", "20"] in rows
    assert ["drift", "(0", "is", "perfect)", *drifts] in rows
    assert not [row for row in rows if row[:1] == ["--batch_size"]]
    assert "two runs or more" in cli("compare", run, status=2)
    assert "is not a run" in cli("compare", run, root, status=2)


def test_rollouts_alone_tell_that_a_fine_tune_ended_worse():
    lines = [{"step": 0, "success_rate": 0.9, "success_interval": [0.8, 0.95]}, {"step": 5, "success_rate": 0.1}]
    judged = verdict.judge_run(lines)
    assert judged.level == "Not ready"
    assert "from 90% to 10%" in flowing(judged.as_text())


@pytest.mark.parametrize(("rate", "level"), [(0.2, "Not ready"), (0.5, "Try with care"), (0.9, "Ready to try")])
def test_rollouts_outweigh_the_offline_estimates(rate, level):
    assert {verdict.judge(GOOD | {"heading": heading, "success_rate": rate}).level for heading in (0, 1)} == {level}


def test_a_multiple_of_a_negligible_error_is_no_fault():
    errors = GOOD | {"chunk_error": 1e-4, "training_chunk_error": 1e-5, "pushed_error": 1e-3}
    errors["changes"] = [{"name": "other light", "chunk_error": 3e-4}, {"name": "added things", "chunk_error": 0.2}]
    assert re.fullmatch(r"It is not robust to added objects\. Keep[^.]*\.", warnings_of(errors))
    assert not verdict.lacks_episodes(errors)
