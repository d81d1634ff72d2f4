"""The habits of people's recordings must not decide success. Each is judged in closed loop."""

import numpy as np
import pytest

from vqtrain import Policy

from support import arm

pytestmark = pytest.mark.slow


def share_that_leaves_home(temperature):
    states, _ = arm.drive(Policy.from_pretrained("run", "cpu", temperature=temperature), arm.goals(30, seed=1))
    return (np.abs(states[-1] - arm.HOME).max(axis=-1) > 10).mean()


def test_clean_demonstrations_are_learned(reaching):
    assert arm.arrivals(Policy.from_pretrained(reaching[1], "cpu")) >= 0.9


def test_after_episodes_that_begin_with_a_pause_none_freezes_at_any_temperature(cli, tmp_path):
    root = arm.write_reaches(tmp_path / "data", pause=(15, 40))
    printed = cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK)
    assert "is skipped in 30 of the episodes" in printed
    assert "Warning" not in printed
    assert "stalls" not in printed
    assert [share_that_leaves_home(temperature) for temperature in (0, 0.1, 0.5, 1, 3)] == [1] * 5
    assert arm.arrivals(Policy.from_pretrained("run", "cpu")) >= 0.9


def test_a_policy_that_learned_the_pause_freezes_and_the_verdict_says_so(cli, tmp_path):
    root = arm.write_reaches(tmp_path / "data", pause=(15, 40))
    printed = cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK, "--dataset.skip_leading_pauses=false")
    assert share_that_leaves_home(temperature=0) < 0.5
    assert "of offline replays, it stalls" in printed


@pytest.mark.parametrize("key", ["action", arm.STATE])
def test_one_outlier_is_named_and_spoils_nothing(cli, tmp_path, key):
    def spoil(columns):
        columns[key][2 * 38 + 20, 1] *= 1000

    root = arm.write_reaches(tmp_path / "data", spoil=spoil)
    assert "at timestep 20 of episode 2" in cli("check", f"--dataset.root={root}")
    assert f"{key}'s lift has outliers" in cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK)
    policy = Policy.from_pretrained("run", "cpu")
    assert arm.arrivals(policy) >= 0.9
    assert policy._runner.guards.highest[1] < 45
