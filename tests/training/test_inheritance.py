"""What one run takes over from another, and what it does not."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from vqtrain.config.features import Camera, Features
from vqtrain.export.command import _robot_flags

from support import CAMERA, arm, assert_same_weights, edit_json, finish, tiny, write_dataset, write_episodes

EPISODES = [
    {"action": path, arm.STATE: path - 0.1} for path in np.random.default_rng(0).normal(size=(20, 12, 2)).cumsum(axis=1)
]


def record(name, numbers):
    shutil.rmtree(name, ignore_errors=True)
    return write_episodes(Path(name), [EPISODES[number] for number in numbers])


def used_by(run):
    return [line["episode"] for line in json.loads(Path(run, "check.json").read_text())["episode_errors"]]


def held_out_by(run):
    return json.loads(Path(run, "checkpoints/last/training_state/position.json").read_text())["data"]["held_out_places"]


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["--dataset.exclude_episodes=[2,7]", "--dataset.episodes=[0,1,3,4,5,6]"])
def test_left_out_episodes_stay_out_wherever_they_now_lie(cli, choice):
    cli(*tiny(record("monday", range(8)), "first"), choice, "--dataset.skip_waits=false")
    later = [10, 7, 1, 2, 3, 4, 5, 6, 11]
    printed = cli(*tiny(record("moved", later), "second"), "--policy.path=first")
    assert [later[place] for place in used_by("second")] == [10, 1, 3, 4, 5, 6, 11]
    assert "--dataset.skip_waits=False" in printed
    cli(*tiny("moved", "third"), "--policy.path=second", "--dataset.exclude_episodes=[0]")
    assert used_by("third") == [2, 4, 5, 6, 7, 8]
    cli(*tiny("moved", "all"), "--policy.path=first", "--dataset.exclude_episodes=[]")
    assert used_by("all") == list(range(9))


@pytest.mark.slow
def test_a_fine_tune_is_never_scored_on_what_its_policy_learned_and_resumes_so(cli):
    cli(*tiny(record("data", range(20)), "first"))
    flags = ["--policy.path=first", "--save_freq=4"]
    cli(*tiny(record("data", range(1, 20)), "second"), *flags)
    assert [place + 1 for place in held_out_by("second")] == held_out_by("first") == [2, 12]
    shutil.copytree("second", "resumed")
    shutil.rmtree("resumed/checkpoints/000008")
    cli("--resume=true", "--output_dir=resumed")
    assert_same_weights("second", "resumed")


@pytest.mark.slow
@pytest.mark.parametrize(("change", "named"), [({"fps": 10.5}, "fps"), ({"discarded_episode_indices": [7]}, "marks")])
def test_a_resume_notices_edited_metadata(cli, change, named):
    cli(*tiny(record("data", range(8)), "run"))
    edit_json(Path("data/meta/info.json"), lambda info: info.update(change))
    assert named in cli("--resume=true", "--output_dir=run", "--steps=10", status=2)


@pytest.mark.slow
def test_a_saved_config_derives_again_what_its_run_derived(cli):
    def settings(run):
        policy = json.loads(Path(run, "train_config.json").read_text())["policy"]
        return policy["n_vqvae_training_steps"], policy["scheduler_warmup_steps"]

    cli(*tiny(record("data", range(8)), "short"))
    cli("--resume=true", "--output_dir=short", "--steps=9")
    cli("--config_path=short/train_config.json", "--steps=40", "--output_dir=long")
    assert (settings("short"), settings("long")) == ((2, 0), (10, 1))
    edit_json(Path("short/train_config.json"), lambda saved: saved["policy"].update(n_vqvae_training_steps=3))
    cli("--config_path=short/train_config.json", "--steps=40", "--output_dir=edited")
    assert settings("edited") == (3, 1)


@pytest.mark.slow
def test_the_suggested_renaming_works(cli, toy, tmp_path):
    cli(*tiny(toy, "first", steps=2))
    flags = [*tiny(write_dataset(tmp_path / "data", cameras={"observation.images.front": (32, 48)}), "second")]
    suggestion = re.search(r"--rename_map=.*", cli(*flags, "--policy.path=first", status=2))[0]
    assert CAMERA in cli(*flags, "--policy.path=first", *shlex.split(suggestion))


@pytest.mark.slow
def test_a_killed_export_is_cleared_away_and_suggests_no_foreign_simulator(cli, reaching):
    Path("out/.export.partial/onnx_policy").mkdir(parents=True)
    Path("out/.export.partial/.moving.json").write_text(json.dumps({"names": ["policy.onnx", "onnx_policy"]}))
    Path("out/policy.onnx").touch()
    assert "pusht" not in cli("export", f"--policy.path={reaching[1]}", "--format=lerobot", "--output_dir=out")
    assert not [path for path in Path("out").iterdir() if "onnx" in path.name or path.name.startswith(".")]


def test_a_depth_map_comes_from_its_colour_camera():
    size = (48, 64)
    depth = Camera("observation.images.front_depth", size, size, size, (100, 900))
    features = Features([], [depth, Camera("observation.images.front", size, size, size)], [], [], 30)
    [(name, camera)] = json.loads(_robot_flags(features)[-1].partition("=")[2]).items()
    assert (name, camera["type"], camera["use_depth"]) == ("front", "intelrealsense", True)


@pytest.mark.slow
def test_accelerate_without_gpus_says_how_to_start_two_ranks(toy):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2", "-m", "vqtrain"]
    printed = finish([*launcher, *tiny(toy, "run")], status=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "torchrun --nproc_per_node=2" in printed
