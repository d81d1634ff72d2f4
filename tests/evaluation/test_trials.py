import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import vqtrain
from vqtrain.data.recording import Role
from vqtrain.evaluation.chance import differences
from vqtrain.evaluation.trials import read_trials

from support import load, saved, tiny
from support.recordings import episodes_in, reach, recording
from support.runs import wait_until


@pytest.mark.slow
def test_trials_are_balanced_kept_and_taken_up_again(cli, reaching, monkeypatch):
    runs, order = [shutil.copytree(reaching[1], Path(name)) for name in ("a", "b<i>")], []
    for keys in ("y\ny\nz\ny\nn\nu\nq\n", "yyy"):
        monkeypatch.setattr("sys.stdin", io.StringIO(keys))
        order += re.findall(r"Trial \d+: run (\S+)", cli("trials", *runs))
    assert order[0] != order[1]
    assert list(map(read_trials, runs)) == [[True] * 3] * 2 == vqtrain.compare(runs)["trials"]
    assert "b&lt;i&gt;: 100% (44% to 100%) of 3 trials" in Path("a/report.html").read_text()
    assert "On the robot: The difference between a and b<i> may be chance" in cli("compare", *runs)
    assert "no policy at a/typo" in cli("trials", "a/typo", status=2)


def first_verdict(source, rates, n_trials):
    outcomes = (source.random((2, n_trials)) < np.array(rates)[:, None]).tolist()
    looks = (differences({"a": outcomes[0][:n], "b": outcomes[1][:n]})[0]["better"] for n in range(1, n_trials + 1))
    return next(filter(None, looks), None)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.5, 0.8])
def test_a_look_after_every_trial_finds_a_false_win_in_under_one_of_twenty(rate, monkeypatch):
    monkeypatch.setattr("vqtrain.evaluation.chance._MOST_TRIALS", 1)
    source = np.random.default_rng(0)
    assert np.mean([bool(first_verdict(source, [rate, rate], 100)) for _ in range(600)]) < 0.05


def test_a_real_difference_is_found_after_about_as_many_trials_as_it_says():
    outcomes = {"a": [True, False] * 5, "b": [True] * 9 + [False]}
    n_more = differences(outcomes)[0]["more_trials"]
    verdicts = [
        differences({k: (v * 99)[: 10 + n] for k, v in outcomes.items()})[0]["better"] for n in (n_more // 3, n_more)
    ]
    assert verdicts == [None, "b"]


def answer(cli, monkeypatch, typed, status=0):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    return cli("trials", "run", status=status)


@pytest.mark.slow
def test_a_word_is_one_answer_and_a_corrected_line_is_understood_or_refused(cli, reaching, monkeypatch):
    tally = shutil.copytree(reaching[1], Path("run")) / "trials.jsonl"
    answer(cli, monkeypatch, "yes\nFailure\nmaybe\nsuccess\nundo\nno\n")
    assert read_trials(Path("run")) == [True, False, False]
    tally.write_text(tally.read_text().replace("true", '"false"', 1))
    assert read_trials(Path("run")) == [False] * 3
    tally.write_text(tally.read_text().replace('"false"', "False"))
    assert "line 1 of" in answer(cli, monkeypatch, "q", status=2)


@pytest.mark.slow
def test_trials_and_scores_stay_with_their_weights_and_those_are_kept(cli, toy, monkeypatch):
    flags = [*tiny(toy, "run"), "--save_freq=2", "--keep_checkpoints=1", "--eval_steps=0", "--resume=true"]
    cli(*flags, "--keep_checkpoints=0")
    shutil.rmtree("run/checkpoints/000008")
    answer(cli, monkeypatch, "yy")
    cli("eval", "--policy.path=run", f"--dataset.root={toy}", "--output_dir=run")
    assert "drift" in vqtrain.compare(["run", "run"])["scores"]
    cli(*flags, "--steps=10")
    cli(*flags, "--steps=16")
    assert saved("run") == [6, 10, 16]
    assert "drift" not in vqtrain.compare(["run", "run"])["scores"]
    shutil.rmtree("run/checkpoints")
    cli(*flags, "--steps=6", "--seed=5")
    assert read_trials(Path("run")) == []


@pytest.mark.slow
def test_any_policy_or_name_can_be_tried_and_compared(cli, reaching, monkeypatch):
    cli("export", f"--policy.path={reaching[1]}", "--format=lerobot", "--output_dir=export")
    act = Path("act/checkpoints/000100/pretrained_model")
    act.mkdir(parents=True)
    (act / "config.json").write_text('{"type": "act"}')
    (act / "train_config.json").write_text('{"policy": {"type": "act", "chunk_size": 100}}')
    (act / "model.safetensors").write_text("weights")
    run = shutil.copytree(reaching[1], Path("run"))
    policies = [run, "export", act, "my <b>old one", "my &b?old one"]
    monkeypatch.setattr("sys.stdin", io.StringIO("y" * 5 + "n" * 5))
    assert "is not a folder, so its trials are kept in outputs" in cli("trials", *policies)
    assert vqtrain.compare([*policies, "act"])["trials"] == [[True, False]] * 6
    assert "50% (9% to 91%) of 2" in cli("compare", run, act)
    (act / "model.safetensors").write_text("other weights")
    assert read_trials(act) == []
    assert "has no trials" in cli("compare", run, "never tried", status=2)


def test_the_help_explains_trials(cli):
    assert "type y for a success" in cli("trials", "--help")


@pytest.mark.slow
def test_outcomes_reach_the_right_recorded_episodes(cli, reaching, monkeypatch):
    cli("export", f"--policy.path={reaching[1]}", "--format=lerobot", "--output_dir=export")
    run = shutil.copytree(reaching[1], Path("run"))
    monkeypatch.setattr("vqtrain.recorder.listener._RESET_SECONDS", 60)
    policy = recording("export")
    for _ in range(3):
        reach(policy, n_steps=5)
    policy.reset()

    def person():
        yield from ("y", "x", "y", "u", "n")  # About the saved episodes.
        reach(policy, n_steps=5)
        wait_until(lambda: list(Path("robot_runs/.running").iterdir()))
        yield "y"  # It is still running.
        yield "n"  # Nothing new was recorded.
        for n_steps in (9, 5):  # The second only begins because the arm is put back.
            reach(policy, n_steps=n_steps)
        yield "y"

    monkeypatch.setattr("sys.stdin", person())
    printed = cli("trials", run, "--record=robot_runs")
    policy.close()
    assert printed.count("No episode of this policy") == 1
    assert [episode.success for episode in episodes_in()] == [True, None, False, True, True, None]
    assert read_trials(run) == [True, False, True, False, True]
    roles = load([reaching[0], Path("robot_runs")]).roles[-34:-14:5]
    assert roles.tolist() == [Role.POLICY, Role.POLICY, Role.FAILURE, Role.POLICY]
    Path("act").mkdir()
    Path("act/model.safetensors").write_text("weights")
    monkeypatch.setattr("sys.stdin", io.StringIO("y"))
    assert "Skipped: 2 episodes recorded by other policies" in cli("trials", "act", "--record=robot_runs")
    assert episodes_in()[1].success is None
    assert "--record=robot_runs" in cli("trials", "robot_runs", status=2)
