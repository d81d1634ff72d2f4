"""Against the real LeRobot, in its own environment, where `make test-lerobot` installs our wheel."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from vqtrain import Policy

from support import CAMERA, PROJECT, edit_json, finish, frames_of, load, tiny, write_dataset

pytestmark = pytest.mark.slow

pytest.importorskip("lerobot", reason="`make test-lerobot` runs these")

BIN = Path(sys.executable).parent
LEROBOTS_MODEL = ["--config_path=pusht_lerobot", "--policy.crop_shape=auto", "--dataset.eval_split=0"]


def run_in_lerobot(folder, observations):
    from lerobot.configs.policies import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    before, after = make_pre_post_processors(config, pretrained_path=folder)
    policy.reset()
    for observation in observations:
        tensors = {
            k: torch.tensor(v).permute(2, 0, 1) / 255 if v.ndim == 3 else torch.tensor(v)
            for k, v in observation.items()
        }
        with torch.inference_mode():
            yield after(policy.select_action(before(tensors)))[0].numpy()


@pytest.mark.parametrize(
    "flags", [LEROBOTS_MODEL, ["--policy.image_size=48"], ["--dataset.camera_keys=[]"], ["--policy.memory_steps=6"]]
)
def test_lerobot_gives_our_actions(cli, tmp_path, flags):
    state = np.random.default_rng(0).normal(size=(21, 3)) * [1, 0, 5] + 2
    root = write_dataset(tmp_path / "data", cameras={CAMERA: (64, 112)}, numbers={"observation.state": state})
    cli(*tiny(root, "run"), *flags, "--policy.optimizer_lr=1e-3")
    cli("export", "--policy.path=run", "--format=lerobot", "--output_dir=out", "--policy.bet_softmax_temperature=0")
    import vqtrain.export.lerobot_plugin  # noqa: F401

    dataset = load(root)
    # The constant joint moves a little, as it would on a robot.
    observations = [
        {"observation.state": dataset.state[row] + 0.01, CAMERA: frames_of(dataset)[0][row]} for row in range(12)
    ]
    ours = Policy.from_pretrained("run", "cpu", temperature=0, limit_range=True, limit_speed=True)
    np.testing.assert_allclose(
        list(run_in_lerobot("out", observations)), list(map(ours.select_action, observations)), atol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("pusht", LEROBOTS_MODEL),
        ("pusht", ["--config_path=pusht_cpu"]),
        ("pusht_keypoints", ["--config_path=pusht_keypoints"]),
    ],
)
def test_the_printed_lerobot_eval_command_runs(cli, real_data, name, flags):
    short = ["--dataset.episodes=[0]", "--env_eval_freq=0", "--policy.n_vqvae_training_steps=2"]
    cli(*tiny(real_data / name, "run"), *flags, *short)
    printed = cli("export", "--policy.path=run", "--format=lerobot", "--output_dir=out")
    program, *arguments = shlex.split(re.search(r"^  lerobot-eval .*", printed, re.MULTILINE)[0])
    small = ["--eval.n_episodes=2", "--eval.batch_size=2", "--eval.use_async_envs=false", "--env.episode_length=10"]
    finish([BIN / program, *arguments, *small, "--output_dir=scores"])
    assert json.loads(Path("scores/eval_info.json").read_text())["overall"]["n_episodes"] == 2


def write_with_lerobot(root):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    vector, source = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}, np.random.default_rng(0)
    image = {"dtype": "image", "shape": (48, 48, 3), "names": ["height", "width", "channel"]}
    features = {"observation.state": vector, "action": vector, "observation.image": image}
    dataset = LeRobotDataset.create("local/demo", 10, features, root=root, use_videos=False)
    for _ in range(3):
        for place in source.normal(size=(20, 2)).cumsum(axis=0).astype(np.float32):
            frame = source.integers(0, 255, (48, 48, 3), np.uint8)
            dataset.add_frame(
                {"observation.state": place, "action": place + 1, "observation.image": frame, "task": "go"}
            )
        dataset.save_episode()
    dataset.finalize()
    return root


def test_we_take_the_dataset_the_flags_and_the_policy_that_lerobot_wrote(cli, tmp_path):
    root = write_with_lerobot(tmp_path / "data")
    flags = f"""--dataset.repo_id=local/demo --dataset.root={root} --dataset.video_backend=pyav --policy.type=vqbet
        --policy.push_to_hub=false --policy.pretrained_backbone_weights=null --policy.crop_shape=[44,44] --steps=4
        --policy.n_vqvae_training_steps=2 --policy.gpt_n_layer=1 --batch_size=2 --num_workers=0 --job_name=x""".split()
    finish([BIN / "lerobot-train", *flags, "--output_dir=theirs"])
    cli(*flags, "--output_dir=same_line")
    cli("--config_path=theirs/checkpoints/last/pretrained_model/train_config.json", "--output_dir=same_config")
    assert "--policy.path" in cli("--resume=true", "--output_dir=theirs", status=2)

    folder, dataset = "theirs/checkpoints/last/pretrained_model", load(root)
    edit_json(Path(folder, "config.json"), lambda config: config.update(bet_softmax_temperature=1e-8))
    observations = [
        {"observation.state": dataset.state[row], "observation.image": frames_of(dataset)[0][row]} for row in range(7)
    ]
    ours = Policy.from_pretrained("theirs", "cpu", limit_range=False, limit_speed=False)
    np.testing.assert_allclose(
        list(run_in_lerobot(folder, observations)), list(map(ours.select_action, observations)), rtol=1e-4, atol=1e-4
    )


def test_the_installed_wheel_runs_the_demo_outside_the_checkout():
    where = finish([sys.executable, "-c", "import vqtrain; print(vqtrain.__file__)"])
    assert not Path(where.strip()).is_relative_to(PROJECT / "src")
    assert "success rate" in finish([BIN / "vqtrain", "--steps=20", "--eval.n_episodes=2"])


def test_a_chore_runs_with_the_newest_mujoco_and_a_cuda_build_of_torch():
    finish([sys.executable, PROJECT / "scripts/suite/record.py", "so101-stack", "data", "1"])
    finish([BIN / "vqtrain", "--dataset.root=data", "--steps=4", "--output_dir=run"])
    chore = ["--env.type=so101", "--env.task=stack", "--env.episode_length=5", "--eval.n_episodes=1"]
    assert "success rate 0.0%" in finish([BIN / "vqtrain", "eval", "--policy.path=run", *chore])
