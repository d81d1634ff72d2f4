"""What a release wrote must always load, act the same and resume. Add a folder for a new format; never change one.

Each has a dataset, runs of it that stopped in phase 2, and what that release went on to compute.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from vqtrain import Policy, TrainConfig
from vqtrain.learning import optimizers
from vqtrain.training.loop import Loop

from support import frames_of, load, metrics, weights

RELEASES = Path(__file__).with_name("releases")
# Commit 22c5172 saved format_1/defaults. That format's others are older, and lack `n_skipped_actions`.
# Format 3's frozen network has sparse stand-ins for ImageNet's weights, which git stores in a few kilobytes.
# Format 4's run has waypoints, summed velocities and two tasks.
RUNS = [
    "format_1/camera",
    "format_1/averaged",
    "format_1/defaults",
    "format_2/defaults",
    "format_3/defaults",
    "format_4/defaults",
]
RESUME = ["--resume=true", "--output_dir=run", "--dataset.root=data", "--policy.device=cpu"]


@pytest.fixture(params=RUNS)
def expected(request):
    run = RELEASES / request.param
    shutil.copytree(run, "run")
    shutil.copy(run / "train_config.json", "saved.json")
    shutil.copytree(run.with_name("data"), "data")
    return json.loads(run.with_suffix(".json").read_text())


def first_observations(data):
    dataset = load(data)
    keys = ["observation.state", dataset.cameras[0].key]
    return [dict(zip(keys, row, strict=True)) for row in zip(dataset.state[:10], frames_of(dataset)[0], strict=False)]


def actions_of(run):
    had_no_guards = "limit_range" not in Path("saved.json").read_text()
    options = {"limit_range": False, "limit_speed": False} if had_no_guards else {}
    policy = Policy.from_pretrained(run, "cpu", force=True, **options)
    policy.reset(seed=0)
    return [policy.select_action(observation).tolist() for observation in first_observations(Path("data"))]


def progress_of(folder):
    policy = Policy.from_pretrained(folder, "cpu", n_action_steps=1)
    policy.reset(seed=0)
    for observation in first_observations(folder.with_name("data")):
        policy.select_action(observation | {"task": policy.tasks[0]})
        yield policy.status.progress


def test_it_acts_the_same(expected):
    np.testing.assert_allclose(actions_of("run"), expected["actions"], atol=1e-4)


@pytest.mark.slow
def test_it_resumes(expected, cli):
    assert f"after step {expected['step']}," in cli(*RESUME)
    losses = np.array([line["loss"] for line in metrics("run")])
    assert (losses < 1.2 * np.array(expected["losses"])).all()


@pytest.mark.slow
def test_a_resume_starts_from_every_stored_weight_and_optimizer_state(expected, cli, monkeypatch):
    stored, held, run = weights("run"), {}, Loop.run
    stored = {name.replace(":outline_head.", ":loss_terms.outline."): value for name, value in stored.items()}

    def watched(loop):
        phase = loop.phase
        parts = {
            "model": phase.policy_model.state_dict(),
            "raw_model": phase.model.state_dict(),
            "optimizers": optimizers.state_of(phase.optimizers, phase.model),
        }
        held.update({f"{part}:{name}": value.clone() for part, own in parts.items() for name, value in own.items()})
        run(loop)

    monkeypatch.setattr(Loop, "run", watched)
    cli(*RESUME)
    assert any(name.startswith("optimizers:") for name in stored)
    assert [name for name, value in stored.items() if not torch.equal(value, held[name])] == []


@pytest.mark.slow
def test_its_config_repeats_the_run(expected, cli):
    cli("--config_path=run/train_config.json", "--dataset.root=data", "--output_dir=again")
    assert len(metrics("again")) == len(expected["losses"])


def test_a_finished_policy_keeps_its_status():
    expected = json.loads((RELEASES / "format_3/finished.json").read_text())
    np.testing.assert_allclose(list(progress_of(RELEASES / "format_3/finished")), expected["progress"], atol=1e-3)


def test_a_config_that_a_person_writes_gets_todays_defaults_under_any_name():
    Path("train_config.json").write_text(json.dumps({"steps": 50, "output_dir": "run", "policy": {"dropout": 0.1}}))
    assert TrainConfig.load("train_config.json") == TrainConfig.load(
        steps=50, output_dir="run", policy={"dropout": 0.1}
    )


def test_a_saved_config_is_migrated_under_any_name():
    saved = json.loads((RELEASES / "format_1/defaults/train_config.json").read_text())
    Path("renamed.json").write_text(json.dumps(saved | {"mixed_precision": "auto"}))
    config = TrainConfig.load("renamed.json")
    assert (config.mixed_precision, config.policy.smooth_offsets, config.dataset.skip_waits) == ("no", False, False)


def test_a_policy_of_format_1_gets_the_guards_that_its_statistics_allow():
    guards = Policy.from_pretrained(RELEASES / "format_1/defaults", "cpu")._runner.guards
    assert np.isfinite([guards.lowest, guards.highest]).all()
    assert np.isfinite(guards.largest_step).tolist() == guards.is_position.tolist() == [True, False]


def test_a_stored_config_with_removed_or_renamed_settings_still_opens():
    Path("old.yaml").write_text("{eval_freq: 7, frames_on_device: true, policy: {task_encoder: a/b, dropout: 0.1}}")
    assert TrainConfig.load("old.yaml") == TrainConfig.load(env_eval_freq=7, policy={"dropout": 0.1})


def test_the_foreground_encoder_is_refused_for_a_new_run(cli, toy):
    assert "only supported for old saved runs" in cli(
        f"--dataset.root={toy}", "--policy.vision_backbone=foreground", status=2
    )
