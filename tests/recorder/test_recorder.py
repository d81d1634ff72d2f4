"""Recording a running policy: what is saved, and that nothing about it can stop the robot."""

import json
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from websockets.sync.client import connect

from vqtrain import Policy
from vqtrain.control import wire
from vqtrain.data.recording import Role
from vqtrain.errors import UsageError
from vqtrain.recorder import folder, layout
from vqtrain.recorder.episode import EpisodeWriter

from support import CAMERA, PROJECT, arm, finish, load
from support.datasets import frame_numbers
from support.recordings import episodes_in, reach, recording, watch
from support.server import serving

pytestmark = pytest.mark.slow


def planned_plus_guards(episode):
    chunks = episode.column(layout.CHUNK).reshape(len(episode), -1, 3)
    planned = chunks[np.arange(len(episode)), episode.column(layout.CHUNK_STEP)]
    return planned + sum(episode.column(layout.guard_column(guard)) for guard in layout.GUARDS)


def test_it_holds_what_the_robot_saw_and_was_sent_and_changes_no_action(reaching):
    policy = recording(reaching[1])
    runs = [reach(policy, seed, n_steps) for seed, n_steps in ((1, 60), (2, 25))]
    plan = policy.plan
    policy.close()
    first, second = episodes_in()
    for episode, (states, actions) in zip((first, second), runs, strict=True):
        np.testing.assert_allclose(episode.column(arm.STATE), states, atol=1e-4)
        np.testing.assert_array_equal(episode.column("action"), actions)
    np.testing.assert_array_equal(reach(Policy.from_pretrained(reaching[1], "cpu"), 1, 60)[1], runs[0][1])
    np.testing.assert_array_equal(second.column(layout.PROBABILITIES)[-1], plan.probabilities.ravel())
    np.testing.assert_array_equal(second.column(layout.CHUNK)[-1], plan.chunk.ravel())
    assert np.flatnonzero(second.column(layout.IS_NEW_PLAN)).tolist() == list(
        range(0, 25, policy.spec["n_action_steps"])
    )
    assert first.column(layout.IS_FINISHED)[[0, -1]].tolist() == [False, True]
    assert second.column("index").tolist() == list(range(60, 85))
    statistics = json.loads(Path("robot_runs/meta/stats.json").read_text())["action"]
    np.testing.assert_allclose(statistics["std"], np.concatenate([run[1] for run in runs]).std(axis=0), rtol=1e-4)


@pytest.mark.parametrize("background", [False, True])
def test_the_plan_and_the_guards_changes_add_up_to_the_action(reaching, background):
    policy = recording(reaching[1], force=True, background=background)
    reach(policy, start=arm.HOME + np.array([-30, 0, 0]), n_steps=70)
    policy.close()
    [episode] = episodes_in()
    np.testing.assert_allclose(planned_plus_guards(episode), episode.column("action"), atol=1e-3)
    changes = {guard: np.abs(episode.column(layout.guard_column(guard))).max(axis=1) for guard in layout.GUARDS}
    assert min(changes["range"][0], changes["speed"][0]) > 1
    assert changes["hold"].any()
    assert not changes["hold"][~episode.column(layout.IS_FINISHED)].any()
    assert not changes["rounding"].any()


def test_each_step_has_its_true_time_and_the_timestamps_stay_even(reaching, monkeypatch):
    clock = iter([0, 5, 5.1, 5.2, 5.9, 6])
    monkeypatch.setattr("vqtrain.recorder.listener.perf_counter", lambda: next(clock))
    policy = recording(reaching[1])
    reach(policy, n_steps=5)
    policy.close()
    [episode] = episodes_in()
    np.testing.assert_allclose(episode.column(layout.TIME), [0, 0.1, 0.2, 0.9, 1], atol=1e-5)
    np.testing.assert_allclose(episode.column("timestamp"), np.arange(5) / policy.fps, atol=1e-6)


def test_vqtrain_reads_each_image_and_imitates_none_of_it(cli, watching, toy):
    policy = recording(watching, force=True)
    watch(policy)
    watch(policy, n_steps=7)
    policy.close()
    dataset = load(Path("robot_runs"), keep_all_rows=True)
    assert list(frame_numbers(dataset.images_at(np.arange(19))[0])) == [*range(12), *range(7)]
    assert dataset.findings.notes == []
    assert episodes_in()[0].column(layout.KEYPOINTS).shape == (12, 8)
    assert "driven by a policy" in cli("--dataset.root=robot_runs", status=2)
    assert (load([toy, Path("robot_runs")]).roles[-19:] == Role.POLICY).all()


def test_each_robot_of_a_batch_is_an_episode(reaching):
    policy = recording(reaching[1])
    actions = arm.drive(policy, arm.goals(3, seed=1), n_steps=10)[1]
    policy.close()
    np.testing.assert_array_equal([episode.column("action") for episode in episodes_in()], actions.swapaxes(0, 1))


def test_an_arm_that_is_put_back_without_a_reset_begins_a_new_episode(reaching):
    policy = recording(reaching[1])
    reach(policy, n_steps=60)
    policy.reset = lambda seed: None
    reach(policy, n_steps=10)
    policy.close()
    assert list(map(len, episodes_in())) == [60, 10]


def test_a_finished_robot_that_stands_idle_has_its_episode_saved(reaching, monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr("vqtrain.recorder.listener.perf_counter", lambda: next(clock))
    policy = recording(reaching[1])
    reach(policy, n_steps=200)
    policy.close()
    [episode] = episodes_in()
    assert 10 <= episode.column(layout.IS_FINISHED).sum() < 20


def test_the_server_records_the_actions_that_each_client_executed(reaching):
    with serving(reaching[1], flags=["--record=robot_runs"]) as address, connect(address, proxy=None) as socket:
        socket.recv()
        state, sent, states = arm.HOME, [], []
        for n_executed in (2, 3, 4):
            request = {arm.STATE: state, arm.GOAL: arm.goals(1, 1)[0], "n_executed": max(0, n_executed - 1)}
            socket.send(wire.pack(request))
            states.append(state)
            for action in wire.unpack(socket.recv())["actions"][:n_executed]:
                sent.append(action)
                state = state + arm.LAG * (action - state)
        socket.send(wire.pack(request | {arm.STATE: arm.HOME, "reset": True}))
        socket.recv()
    episode, cut_off_by_the_stop = episodes_in()
    np.testing.assert_array_equal(episode.column("action")[:9], sent)
    observed = np.flatnonzero(episode.column(layout.IS_OBSERVED))
    assert observed.tolist() == [0, 2, 5]
    np.testing.assert_allclose(episode.column(arm.STATE)[observed], states, atol=1e-4)
    assert (np.diff(episode.column(layout.TIME)) > 0).all()
    np.testing.assert_allclose(planned_plus_guards(episode), episode.column("action"), atol=1e-3)
    assert cut_off_by_the_stop.column(layout.IS_OBSERVED).sum() == 1


def robot_program(run, body):
    start = f"from support.recordings import *\npolicy = recording({str(run)!r}, force=True)\n"
    return {"command": [sys.executable, "-c", start + body], "env": {"PYTHONPATH": str(PROJECT / "tests")}}


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL")
def test_after_a_kill_the_finished_episodes_are_readable_and_recording_goes_on(watching):
    body = "import os, vqtrain.recorder.listener as l; l._RESET_SECONDS = 60\n"
    body += "watch(policy); watch(policy); watch(policy); os.kill(os.getpid(), 9)"
    finish(**robot_program(watching, body), status=-signal.SIGKILL)
    assert len(load(Path("robot_runs"), keep_all_rows=True).episodes) == 2
    finish(**robot_program(watching, "watch(policy, 5)"))  # The end of the program saves its episode.
    assert list(map(len, load(Path("robot_runs"), keep_all_rows=True).episodes.values())) == [12, 12, 5]


def test_a_crash_between_any_two_files_leaves_the_earlier_episodes_readable(watching, monkeypatch):
    policy = recording(watching, force=True)
    watch(policy)
    policy.close()
    rename, copies = folder.rename, []

    def copying(source, target):
        rename(source, target)
        copies.append(shutil.copytree("robot_runs", f"crash_{len(copies)}"))

    monkeypatch.setattr(folder, "rename", copying)
    policy = recording(watching, force=True)
    watch(policy, 7)
    policy.close()
    monkeypatch.setattr(folder, "rename", rename)
    assert len(copies) == 6
    for copy in copies:
        assert len(load(Path(copy), keep_all_rows=True).episodes[0]) == 12
        policy = recording(watching, copy, force=True)
        watch(policy, 5)
        policy.close()
        assert list(map(len, load(Path(copy), keep_all_rows=True).episodes.values())) in ([12, 5], [12, 7, 5])


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on file sizes")
def test_a_write_that_fails_stops_the_recording_with_one_warning_and_not_the_robot(watching):
    body = "import resource, vqtrain.recorder.listener as l; l._RESET_SECONDS = 60\n"
    body += "watch(policy); policy.reset(); resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"
    body += "l._RESET_SECONDS = 1; watch(policy, 200); watch(policy); print('the robot went on')"
    printed = finish(**robot_program(watching, body))
    assert printed.count("has stopped: File too large") == 1
    assert "the robot went on" in printed
    assert "Traceback" not in printed
    assert list(map(len, load(Path("robot_runs"), keep_all_rows=True).episodes.values())) == [12]


def test_a_stuck_disk_blocks_no_step_and_costs_only_images(watching, monkeypatch, capsys):
    is_free, add = threading.Event(), EpisodeWriter.add
    monkeypatch.setattr(EpisodeWriter, "add", lambda *arguments: is_free.wait(60) and add(*arguments))
    monkeypatch.setattr("vqtrain.recorder.listener._MOST_WAITING_BYTES", 4.5 * 32 * 48 * 3)
    policy = recording(watching, force=True)
    watch(policy)
    is_free.set()
    policy.close()
    [episode] = episodes_in()
    assert episode.column(layout.HAS_IMAGES).tolist() == [True] * 5 + [False] * 7
    assert list(frame_numbers(np.stack(list(episode.images(CAMERA))))) == [0, 1, 2, 3] + [4] * 8
    assert capsys.readouterr().err.count("cannot keep up") == 1


def test_it_never_writes_into_other_data(reaching, watching):
    demonstrations = shutil.copytree(reaching[0], "demonstrations")
    with pytest.raises(UsageError, match="has other files"):
        recording(reaching[1], demonstrations)
    recording(reaching[1]).close()
    with pytest.raises(UsageError, match="a policy with other inputs"):
        recording(watching)
    with pytest.raises(UsageError, match="Cannot record in"):
        recording(watching, "robot_runs/meta/info.json/below")
