"""The simulated arms, from the suite's recording to a rollout."""

import importlib
import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from vqtrain.config.commands import EnvConfig
from vqtrain.evaluation import arms
from vqtrain.evaluation.environments import Environment
from vqtrain.policy.weights import load_model
from vqtrain.policy_io.native import SavedPolicy, write_policy
from vqtrain.runtime.thumbnails import thumbnail

from support import PROJECT, VQTRAIN, finish, frames_of, load, make_model, tiny

PLAIN = "--env.kwargs={effects: false}"


@pytest.mark.slow
def test_a_recording_replays_to_success_in_the_environment_that_scores(cli):
    finish([sys.executable, PROJECT / "scripts/suite/record.py", "reach", "data", 1])
    env = ["--env.type=metaworld", "--env.task=reach-v3", PLAIN, "--env.episode_length=5", "--eval.n_episodes=1"]
    assert "success rate 0.0%" in cli(*tiny("data", "run", steps=2), *env, "--eval.n_videos=0")

    dataset, config = load(Path("data")), EnvConfig(type="metaworld", task="reach-v3", kwargs={"effects": False})
    environment = Environment(config, load_model("run").features)
    with environment.make() as arm:
        seen = environment.observe(arm.reset(seed=1)[0])
        arm.unwrapped.is_watched = False
        assert any([arm.step(action)[4]["is_success"] for action in dataset.actions])  # noqa: C419
    np.testing.assert_allclose(seen["observation.state"], dataset.state[0], atol=1e-6)
    recorded, drawn = frames_of(dataset)[0][0], seen[dataset.cameras[0].key]
    assert np.abs(thumbnail(recorded) - thumbnail(drawn)).mean() < 5


@pytest.fixture
def aloha_policy():
    model = make_model(n_cameras=0, states=(14,), anchors=(None,) * 14)
    model.targets.scaler.origin.fill_(1.2)
    model.targets.scaler.spread.fill_(1e-3)
    write_policy(Path("policy"), SavedPolicy(model.config, model.features, model.state_dict()))
    return ["eval", "--policy.path=policy", "--env.type=aloha", "--env.features_map={agent_pos: state0}"]


@pytest.mark.slow
def test_alohas_joint_angles_are_not_clipped_to_a_box(cli, aloha_policy, monkeypatch):
    flags = [*aloha_policy, "--env.episode_length=2", "--eval.n_episodes=1", "--eval.n_videos=0", "--output_dir=out"]
    assert "--env.task=AlohaTransferCube-v0" in cli(*flags, status=2)
    from vqtrain.evaluation.arms.aloha import Aloha

    sent, step = [], Aloha.step
    monkeypatch.setattr(Aloha, "step", lambda arm, action: sent.append(action) or step(arm, action))
    cli(*flags, "--env.task=AlohaTransferCube-v0")
    np.testing.assert_allclose(sent, np.full((2, 14), 1.2), atol=0.02)
    assert json.loads(Path("out/eval.json").read_text())["success_rate"] == 0


@pytest.mark.slow
def test_a_missing_opengl_is_named_with_its_remedy(aloha_policy):
    printed = finish([*VQTRAIN, *aloha_policy, "--env.task=AlohaTransferCube-v0"], 2, env={"MUJOCO_GL": "none-such"})
    assert "apt install libosmesa6" in printed
    assert "Traceback" not in printed


@pytest.mark.slow
def test_an_so101_is_recorded_and_scored_with_both_cameras(cli):
    finish([sys.executable, PROJECT / "scripts/suite/record.py", "so101-pick-red", "data", 1, "--wrist"])
    env = ["--env.type=so101", "--env.task=pick-red", "--env.room=tomorrow", PLAIN, "--env.episode_length=3"]
    printed = cli(*tiny("data", "run", steps=2), *env, "--eval.n_episodes=1", "--eval.n_videos=0")
    assert "success rate 0.0%" in printed
    dataset = load(Path("data"))
    assert [camera.mount for camera in dataset.cameras] == ["fixed", "moving"]

    def replay(task, mirror=1):
        config = EnvConfig(type="so101", task=task, room="home", kwargs={"effects": False})
        environment = Environment(config, load_model("run").features)
        with environment.make() as arm:
            seen = environment.observe(arm.reset(seed=1)[0])
            arm.unwrapped.is_watched = False
            return seen, [arm.step(action * [mirror, 1, 1, 1, 1, 1])[4] for action in dataset.actions]

    seen, infos = replay("pick-red")
    assert any(info["is_success"] for info in infos)
    for camera, frames in zip(dataset.cameras, dataset.images_at(np.array(0)), strict=True):
        assert np.abs(thumbnail(frames) - thumbnail(seen[camera.key])).mean() < 5
    assert not any(info["is_success"] for info in replay("pick-red", mirror=-1)[1])


@pytest.mark.parametrize("room", ["light", "bump", "clutter", "cloth", "tomorrow"])
def test_a_scene_variation_changes_the_image_by_its_seed_and_nothing_else(room):
    arms.import_simulator("so101")

    def first_seen(room):
        with gymnasium.make(
            arms.IDS["so101"], task="pick-place", size=(60, 80), effects=False, room=room, disable_env_checker=True
        ) as arm:
            return arm.reset(seed=3)[0]

    home, there, again = first_seen("home"), first_seen(room), first_seen(room)
    np.testing.assert_array_equal(there["pixels"], again["pixels"])
    np.testing.assert_array_equal(there["environment_state"], home["environment_state"])
    assert (np.abs(there["pixels"].astype(int) - home["pixels"]).max(axis=-1) > 15).mean() > 0.005


def test_a_scene_variation_needs_a_simulated_arm(cli, aloha_policy):
    assert "--env.room needs a simulated arm" in cli(*aloha_policy, "--env.type=demo", "--env.room=light", status=2)


def chore(task):
    arms.import_simulator("so101")
    return gymnasium.make(arms.env_id("so101", task), task=task, size=None, disable_env_checker=True).unwrapped


def demonstrated(arm, monkeypatch):
    """The first seed at which the suite's script succeeds, with its actions."""
    monkeypatch.syspath_prepend(PROJECT / "scripts/suite")
    return next(importlib.import_module("record").successes(arm, f"so101-{arm.task}", 5, is_hesitant=False))


def replayed(arm, seed, actions):
    arm.reset(seed=seed)
    return [arm.step(action)[4] for action in actions]


@pytest.mark.slow
@pytest.mark.parametrize("task", arms.CHORE_STEPS)
def test_a_chore_succeeds_by_its_script_and_not_with_an_open_gripper_or_in_another_scene(task, monkeypatch):
    arm = chore(task)
    seed, actions = demonstrated(arm, monkeypatch)
    assert len(actions) < arms.CHORE_STEPS[task]
    successes = [info["is_success"] for info in replayed(arm, seed, actions)]
    assert any(successes)
    assert not any(successes[: len(actions) // 2])
    never_closed = np.column_stack([actions[:, :5], np.full(len(actions), 55)])
    assert not any(info["is_success"] for info in replayed(arm, seed, never_closed))
    assert not any(info["is_success"] for info in replayed(arm, seed + 100, actions))


def test_two_dips_are_not_three(monkeypatch):
    arm = chore("dip")
    with monkeypatch.context() as patch:
        patch.setattr(type(arm), "n_dips", 2)
        seed, actions = demonstrated(arm, monkeypatch)
    infos = replayed(arm, seed, actions)
    assert not any(info["is_success"] for info in infos)
    assert infos[-1]["outcome"] == "dipped 2 times"


@pytest.mark.slow
def test_a_chore_is_scored_through_the_command_and_an_unknown_one_is_refused(cli):
    finish([sys.executable, PROJECT / "scripts/suite/record.py", "so101-stack", "data", 1, "--no-cameras"])
    flags = ["--env.type=so101", "--env.episode_length=3", "--eval.n_episodes=1", "--eval.n_videos=0"]
    assert "success rate 0.0%" in cli(*tiny("data", "run", steps=2), *flags, "--env.task=stack")
    assert "place, stack, insert" in cli("eval", "--policy.path=run", *flags, "--env.task=stak", status=2)
