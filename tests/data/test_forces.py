"""Force and touch columns."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.cli.main import main
from vqtrain.evaluation.press import Press

from support import PROJECT, arm, load

WRENCH = "observation.wrench"
KEYS = [arm.STATE, arm.GOAL, WRENCH]


@pytest.fixture(scope="module")
def pressing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pressing")
    runpy.run_path(str(PROJECT / "scripts/suite/record_press.py"))["record"](folder / "data", 20)
    assert main([f"--dataset.root={folder / 'data'}", f"--output_dir={folder / 'run'}", *arm.QUICK, "--steps=60"]) == 0
    return folder / "data", folder / "run"


@pytest.mark.slow
def test_a_force_is_used_where_it_helps_and_noise_is_not(cli, pressing):
    assert "observation.wrench is used: on held-out episodes" in cli("check", f"--dataset.root={pressing[0]}")
    noise = np.random.default_rng(0).normal(size=(30 * 38, 4, 4))
    root = arm.write_reaches(
        Path("data"), spoil=lambda columns: columns.update({"observation.tactile": noise.reshape(-1, 16)})
    )
    assert "observation.tactile is not used: it does not help" in cli("check", f"--dataset.root={root}")


@pytest.mark.slow
def test_a_drifted_zero_changes_no_action_but_a_contact_at_the_start_is_not_taken_for_one(pressing):
    policy = Policy.from_pretrained(pressing[1], "cpu", limit_rate=False, force=True)
    seen = dict(zip(KEYS, Press().reset(seed=0)[0].values(), strict=True))

    def actions(*forces):
        policy.reset(seed=0)
        return [policy.predict_action_chunk(seen | {WRENCH: seen[WRENCH] + [0, 0, z, 0, 0, 0]}) for z in forces]

    np.testing.assert_allclose(actions(1.5, 7.5), actions(0, 6), atol=1e-6)
    assert np.abs(actions(8)[0] - actions(0)[0]).max() > 1e-4


def test_the_peak_of_a_rare_contact_is_kept_and_each_episode_is_zeroed():
    def touch(columns):
        forces = np.random.default_rng(0).normal(0, 0.05, (30 * 38, 2)) + np.linspace(-1, 1, 30).repeat(38)[:, None]
        forces[20::38, 0] += 10
        forces[25, 1] = 80
        forces[63, 1] = 65535
        columns[WRENCH] = forces

    dataset = load(arm.write_reaches(Path("data"), spoil=touch), state_keys=KEYS)
    forces = dataset.state[:, -2:]
    assert forces[[25, 63], 1] == pytest.approx([81, 0], abs=0.5)
    assert forces[20::38, 0] == pytest.approx(10, abs=0.4)
    assert dataset.is_first.sum() == 30
