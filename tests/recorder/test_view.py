"""`vqtrain view`, judged by the files that it saves, as Rerun reads them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from vqtrain.policy.weights import load_model
from vqtrain.recorder import layout

from support import CAMERA
from support.recordings import episodes_in, reach, recording, watch
from support.runs import VQTRAIN

pytestmark = pytest.mark.slow

rr = pytest.importorskip("rerun")


def logged(file):
    """By entity and component, the values in the order of the timeline."""
    found = {}
    for chunk in rr.chunk.RrdReader(str(file)).stream():
        table = chunk.to_record_batch()
        if "time" in table.column_names:
            times = table["time"].cast("int64").to_pylist()
            for name in (name for name in table.column_names if ":" in name):
                key = chunk.entity_path.replace("\\", ""), name
                found.setdefault(key, []).extend(zip(times, table[name].to_pylist(), strict=True))
    return {key: [value for _, value in sorted(pairs, key=lambda pair: pair[0])] for key, pairs in found.items()}


def numbers(found, entity):
    return np.ravel(found[entity, "Scalars:scalars"])


def test_a_recording_shows_its_joints_plans_guards_and_status(cli, reaching):
    policy = recording(reaching[1])
    reach(policy, n_steps=9)
    states, actions = reach(policy, seed=1, n_steps=60)
    policy.close()
    assert "Wrote out/view.rrd" in cli("view", "robot_runs", "--episode=1", "--save=out/view.rrd")
    found = logged("out/view.rrd")
    np.testing.assert_allclose(numbers(found, "/joints/lift/commanded"), actions[:, 1], atol=1e-4)
    np.testing.assert_allclose(numbers(found, "/joints/lift/measured"), states[:, 1], atol=1e-4)
    first_plan = episodes_in()[1].column(layout.CHUNK)[0].reshape(-1, 3)
    assert set(first_plan[:, 1].tolist()) < set(numbers(found, "/joints/lift/plan_0").tolist())
    is_from_the_first_plan = np.isin(numbers(found, "/joints/lift/plan_0")[: len(first_plan)], first_plan[:, 1])
    assert is_from_the_first_plan.all()
    assert numbers(found, "/status/finished")[[0, -1]].tolist() == [0, 1]
    assert numbers(found, "/guards/hold")[-1] > 0
    assert "has episodes 0, 1" in cli("view", "robot_runs", "--episode=2", "--save=x.rrd", status=2)


def test_a_dataset_shows_its_images_and_a_policy_adds_plans_and_keypoints(cli, toy, watching):
    cli("view", toy, "--episode=1", "--save=plain.rrd")
    cli("view", toy, "--episode=1", "--save=predicted.rrd", f"--policy.path={watching}")
    plain, predicted = logged("plain.rrd"), logged("predicted.rrd")
    assert len(plain[f"/cameras/{CAMERA}", "EncodedImage:blob"]) == 9
    assert not [entity for entity, _ in plain if "plan" in entity]
    assert [entity for entity, _ in predicted if "plan" in entity]
    points = np.array(predicted[f"/cameras/{CAMERA}/keypoints", "Points2D:positions"])
    assert points.shape[1:] == (4, 2)
    assert ((points > 0) & (points < [48, 32])).all()


def test_a_keypoint_is_drawn_on_the_cell_that_it_attends_to(watching):
    encoder = load_model(watching).encoders[0]
    encoded = encoder(torch.zeros(1, 1, *encoder.camera.resized, 3, dtype=torch.uint8))
    encoder.offsets.data.zero_()
    encoder.regions.data[:] = torch.tensor([1e3, -1e3, 0, 0, 0])  # The last column of the first row.
    points = encoder.keypoints_in_image(encoded, encoder.features(encoded, None))[0, 0] * torch.tensor([48, 32])
    rows, columns = encoder.camera.centre_crop
    assert points.tolist() == pytest.approx([columns.start + 8 * (encoded.shape[3] - 1), rows.start], abs=0.01)


def test_it_follows_a_running_policy(watching):
    policy = recording(watching, force=True)
    command = [*VQTRAIN, "view", "robot_runs", "--follow", "--save=live.rrd"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            assert "Following" in viewer.stdout.readline()
            for n_steps in (12, 3):
                watch(policy, n_steps)
                assert "An episode began" in viewer.stdout.readline()
        finally:
            viewer.terminate()
    policy.close()
    assert viewer.returncode == 0
    found = logged("live.rrd")
    assert len(found["/events", "TextLog:text"]) >= 2
    assert found[f"/cameras/{CAMERA}/keypoints", "Points2D:positions"]
    assert list(Path("robot_runs/.running").iterdir()) == []


def test_it_says_what_is_missing(cli, toy, monkeypatch):
    assert "ends in .rrd" in cli("view", toy, "--save=meta/info.json", status=2)
    assert "is not a recording" in cli("view", toy, "--follow", "--save=x.rrd", status=2)
    if sys.platform == "linux":
        for name in ("DISPLAY", "WAYLAND_DISPLAY"):
            monkeypatch.delenv(name, raising=False)
        assert "Pass --save=FILE.rrd" in cli("view", toy, status=2)
    monkeypatch.setitem(sys.modules, "rerun", None)
    assert "vqtrain[view]" in cli("view", toy, status=2)


def test_the_window_sends_no_usage_statistics(monkeypatch, capfd, tmp_path):
    from vqtrain.viewer.command import _start_viewer

    started = []

    def headless(command, popen=subprocess.Popen, **options):
        started.append(popen([*command, "--headless"], **options))
        return started[0]

    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("RUST_LOG", "re_analytics=debug")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:9")  # If this test fails, nothing leaves the machine.
    monkeypatch.setattr(subprocess, "Popen", headless)
    try:
        _start_viewer()
    finally:
        os.killpg(started[0].pid, signal.SIGKILL)
        started[0].wait()
    assert "Analytics disabled" in capfd.readouterr().err
