"""The plugin in `lerobot-rollout`, on a mock robot, by the command that the export prints."""

import json
import os
import pty
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vqtrain import Policy
from vqtrain.cli.main import main
from vqtrain.recorder.folder import RecordingFolder

from support import PROJECT, arm, finish, free_port, so101
from support.guides import step_with

pytestmark = pytest.mark.slow

pytest.importorskip("lerobot", reason="`make test-lerobot` runs these")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("so101")
    root = so101.write_recordings(folder / "data")
    assert main([f"--dataset.root={root}", f"--output_dir={folder / 'run'}", *arm.QUICK, "--batch_size=32"]) == 0
    return folder / "run"


def roll_out(cli, run, *flags):
    printed = cli("export", f"--policy.path={run}", "--format=lerobot", "--output_dir=out")
    line = next(line for line in printed.splitlines() if "lerobot-rollout" in line)
    for blank, value in {"ROBOT": "mock", "PORT": "sent.jsonl", '"CAMERA"': "0"}.items():
        line = line.replace(blank, value)
    program, *arguments = shlex.split(line)
    arguments += ["--robot.discover_packages_path=mock_robot", "--duration=6", "--return_to_initial_position=false"]
    paths = {"PYTHONPATH": f"{PROJECT / 'tests'}:{PROJECT / 'tests/with_lerobot'}"}
    printed = finish([Path(sys.executable).with_name(program), *arguments, "--play_sounds=false", *flags], env=paths)
    return np.array([json.loads(line) for line in Path("sent.jsonl").read_text().splitlines()]), printed


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--policy.n_action_steps=2"],
        ["--inference.type=rtc"],
        ["--inference.type=rtc", "--inference.queue_threshold=3"],
    ],
    ids=" ".join,
)
def test_the_arm_reaches_the_block_no_faster_than_the_guards_allow(cli, run, flags):
    sent, _ = roll_out(cli, run, *flags)
    assert_reached_within_the_guards(run, sent)


def assert_reached_within_the_guards(run, sent):
    assert np.abs(sent[:, 0] - so101.GOAL).min() < 5
    assert sent[:, 1].max() > 0
    largest_step = Policy.from_pretrained(run, "cpu")._runner.guards.largest_step
    assert (np.abs(np.diff([so101.HOME, *sent], axis=0)) <= largest_step + 1e-3).all()


@pytest.mark.parametrize("mode", ["rtc_guided", "chunk"])
def test_the_manuals_commands_serve_it_through_lerobots_policy_server(cli, run, mode):
    cli("export", f"--policy.path={run}", "--format=lerobot", "--output_dir=outputs/for_lerobot")
    block = re.search(
        r"lerobot-policy-server .*?\n```", (PROJECT / "docs/reference/deployment.md").read_text(), re.DOTALL
    )[0][:-3]
    mocks = {"so101_follower": "mock", "/dev/ttyACM0": "sent.jsonl", "height: 480, width: 640": "height: 48, width: 64"}
    for real, mock in (mocks | {"\\\n": " ", "rtc_guided": mode}).items():
        block = block.replace(real, mock)
    server, client = ([Path(sys.executable).with_name(w[0]), *w[1:]] for w in map(shlex.split, block.splitlines()))
    port = free_port()
    server.append(f"--zenoh.listen_endpoints=[tcp/127.0.0.1:{port}]")
    client += [f"--inference.endpoint=tcp/127.0.0.1:{port}", "--robot.discover_packages_path=mock_robot"]
    client += ["--duration=8", "--return_to_initial_position=false", "--play_sounds=false"]
    with Path("rollout.log").open("w") as log, subprocess.Popen(server, stdout=log, stderr=log) as process:
        try:
            wait_for(lambda: is_listening(port), process)
            finish(client, env={"PYTHONPATH": f"{PROJECT / 'tests'}:{PROJECT / 'tests/with_lerobot'}"})
        finally:
            process.kill()
    sent = np.array([json.loads(line) for line in Path("sent.jsonl").read_text().splitlines()])
    assert_reached_within_the_guards(run, sent)


def test_the_time_in_which_a_client_waits_for_its_first_chunk_is_not_counted_as_motion(run, monkeypatch):
    from vqtrain.export.lerobot_plugin import remote

    policy, clock = Policy.from_pretrained(run, "cpu", limit_rate=False), SimpleNamespace(perf_counter=lambda: 0)
    predict = policy.predict_action_chunk

    def slowly(*arguments, **options):
        clock.perf_counter = lambda: 2 / 30
        return predict(*arguments, **options)

    monkeypatch.setattr(remote, "time", clock)
    monkeypatch.setattr(policy, "predict_action_chunk", slowly)
    frames = {camera["key"]: so101.view(so101.HOME, so101.GOAL)[None] for camera in policy.spec["cameras"]}
    at_home, queue = {arm.STATE: torch.tensor(so101.HOME).float()[None]} | frames, remote.RemoteQueue(policy, 30)
    first, second = queue.refill(at_home), queue.refill(at_home)
    assert not torch.equal(first[:, 0], first[:, 2])
    assert torch.allclose(second, first)


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def on_the_mock(step):
    mocks = {
        "so101_follower": "mock",
        "so101_leader": "mock_leader",
        '"height": 240, "width": 320': '"height": 48, "width": 64',
        "/dev/ttyACM0": "sent.jsonl",
        "/dev/ttyACM1": "sent.jsonl",
    }
    program, *arguments = step.commands[0]
    for real, mock in mocks.items():
        arguments = [argument.replace(real, mock) for argument in arguments]
    arguments += ["--robot.discover_packages_path=mock_robot", "--play_sounds=false"]
    return [Path(sys.executable).with_name(program), *arguments]


@pytest.mark.parametrize("guide", ["first-policy.md", "improve-a-policy.md"])
def test_the_guides_first_rollout_prints_what_the_guide_shows(cli, run, guide):
    cli("export", f"--policy.path={run}", "--format=lerobot", "--output_dir=outputs/for_lerobot")
    step = step_with(guide, "lerobot-rollout")
    paths = {"PYTHONPATH": f"{PROJECT / 'tests'}:{PROJECT / 'tests/with_lerobot'}"}
    step.assert_printed(finish(on_the_mock(step), env=paths))


def test_it_takes_n_action_steps_and_follows_to_a_device(cli, run):
    from vqtrain.export.lerobot_plugin import PreTrainedConfig, VQTrainPolicy

    cli("export", f"--policy.path={run}", "--format=lerobot", "--output_dir=out")
    config = PreTrainedConfig.from_pretrained("out", cli_overrides=["--n_action_steps=3"])
    policy = VQTrainPolicy.from_pretrained("out", config=config)
    assert policy._policy._runner.spec["n_action_steps"] == 3
    assert policy.to("meta")._policy._runner.network.model.device == torch.device("meta")


@pytest.mark.parametrize("by_goal", [False, True])
def test_the_task_or_the_goal_reaches_the_policy(cli, tmp_path, by_goal):
    from lerobot.policies.factory import make_pre_post_processors

    from vqtrain.export.lerobot_plugin import PreTrainedConfig, VQTrainPolicy

    root = arm.write_swings(tmp_path / "data")
    cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK, *[f"--policy.goal_keys=[{arm.STATE}]"] * by_goal)
    cli("export", "--policy.path=run", "--format=lerobot", "--output_dir=out")
    for task, side in list(arm.TASKS.items())[:2]:
        np.savez("goal.npz", **{f"goal.{arm.STATE}": [40 * side, 12, 10]})
        config = PreTrainedConfig.from_pretrained("out", cli_overrides=["--goal=goal.npz"] * by_goal)
        policy, state = VQTrainPolicy.from_pretrained("out", config=config), torch.tensor(arm.HOME).float()
        before, _ = make_pre_post_processors(config, pretrained_path="out")
        for _ in range(40):
            action = policy.select_action(before({arm.STATE: state, "task": "" if by_goal else task}))
            state = state + arm.LAG * (action[0] - state)
        assert side * state[0] > 12


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, Path("rollout.log").read_text()
        time.sleep(0.02)


@pytest.mark.parametrize("records_the_policy", [False, True])
def test_the_manuals_corrections_are_recorded_and_learned(cli, run, records_the_policy):
    cli("export", f"--policy.path={run}", "--format=lerobot", "--output_dir=outputs/for_lerobot")
    step = step_with("improve-a-policy.md", "--strategy.type=dagger")
    command = [*on_the_mock(step), "--strategy.smooth_handover=false"]
    command.append(f"--strategy.record_autonomous={str(records_the_policy).lower()}")
    keyboard, terminal = pty.openpty()
    env = os.environ | {"PYTHONPATH": f"{PROJECT / 'tests'}:{PROJECT / 'tests/with_lerobot'}"}
    env = {name: value for name, value in env.items() if name != "DISPLAY"}
    with Path("rollout.log").open("w") as log:
        process = subprocess.Popen(command, stdin=terminal, stdout=log, stderr=log, env=env)
    try:
        Path("sent.jsonl").touch()
        # Pause, take over, hand back, and stop.
        for key, n_sent in ((b" ", 15), (b"\t", 25), (b"\t", 75), (b"\x1b", 80)):
            wait_for(lambda n=n_sent: Path("sent.jsonl").read_text().count("\n") >= n, process)
            os.write(keyboard, key)
        assert process.wait(120) == 0, Path("rollout.log").read_text()
    finally:
        process.kill()
    if not records_the_policy:
        step.assert_printed(Path("rollout.log").read_text())
    printed = cli(f"--policy.path={run}", "--dataset.root=corrections_1", "--output_dir=tuned", "--steps=20")
    assert "in 1 episode of corrections" in printed
    assert ("driven by a policy: not imitated" in printed) == records_the_policy
    assert "31 episodes" in printed


@pytest.mark.parametrize("flags", [[], ["--inference.type=rtc"]], ids=["sync", "rtc"])
def test_the_plugin_records_a_dataset_that_lerobot_opens(cli, run, flags):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    sent, _ = roll_out(cli, run, "--policy.record=robot_runs", *flags)
    policy = Policy.from_pretrained(run, "cpu", record="robot_runs")
    policy.select_action({"observation.state": so101.HOME, so101.CAMERA: so101.view(so101.HOME, 0)})
    policy.close()
    folder = RecordingFolder(Path("robot_runs"))
    folder.set_outcome(folder.listed()[0].started, True)
    dataset = LeRobotDataset("local/robot_runs", root="robot_runs", video_backend="pyav")
    assert dataset.meta.episodes["success"][:] == [True, None]
    recorded = np.stack([dataset[row]["action"] for row in range(60)])
    # While it waits for the first chunk, LeRobot sends the pose that the robot has.
    moves = sent[(sent != so101.HOME).any(axis=1)]
    assert np.abs(recorded[:, None] - moves).max(axis=2).min(axis=0)[:40].max() < 1e-3
    last = dataset[len(dataset) - 1]
    assert last[so101.CAMERA].shape == (3, *so101.SIZE)
    assert (last["episode_index"], last["intervention"], last["status.reason"]) == (1, False, "")
