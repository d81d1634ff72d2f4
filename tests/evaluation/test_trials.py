import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import vqtrain
from vqtrain.evaluation.chance import differences
from vqtrain.evaluation.trials import read_trials


def test_trials_are_balanced_kept_and_taken_up_again(cli, reaching, monkeypatch):
    runs, order = [shutil.copytree(reaching[1], Path(name)) for name in ("a", "b<i>")], []
    for keys in ("y\ny\nx\ny\nn\nu\nq\n", "yyy"):
        monkeypatch.setattr("sys.stdin", io.StringIO(keys))
        order += re.findall(r"Trial \d+: run (\S+)", cli("trials", *runs))
    assert order[0] != order[1]
    assert list(map(read_trials, runs)) == [[True] * 3] * 2 == vqtrain.compare(runs)["trials"]
    assert "b&lt;i&gt;: 100% (44% to 100%) of 3 trials" in Path("a/report.html").read_text()
    assert "On the robot: The difference between a and b<i> may be chance" in cli("compare", *runs)
    assert "is not a run" in cli("trials", "nowhere", status=2)


def first_verdict(source, rates, n_trials):
    outcomes = (source.random((2, n_trials)) < np.array(rates)[:, None]).tolist()
    looks = (differences({"a": outcomes[0][:n], "b": outcomes[1][:n]})[0]["better"] for n in range(1, n_trials + 1))
    return next(filter(None, looks), None)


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
