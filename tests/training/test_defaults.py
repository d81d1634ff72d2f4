"""The defaults that follow from the data."""

import json
from pathlib import Path

import pytest

from vqtrain import TrainConfig
from vqtrain.config.layers import over_saved_policy
from vqtrain.config.policy import PolicyConfig
from vqtrain.learning.defaults import fitted
from vqtrain.policy.frozen_backbone import HUB_ID

from support import edit_json, load, make_model, split_of, tiny, weights, write_dataset


def fit(root, fps=10, length=80, n_episodes=2, **settings):
    write_dataset(root, [length] * n_episodes, cameras={})
    edit_json(root / "meta/info.json", lambda info: info.update(fps=fps))
    return fitted(TrainConfig.load({}, **settings), split_of(load(root), 0))[0]


@pytest.mark.parametrize(("fps", "length", "chunk"), [(10, 400, 8), (50, 400, 40), (80, 96, 12), (30, 10, 8)])
def test_a_chunk_is_most_of_a_second_but_a_small_part_of_an_episode(tmp_path, fps, length, chunk):
    assert fit(tmp_path, fps, length).policy.action_chunk_size == chunk


def test_what_is_given_stays_and_the_rest_grows_to_fit(tmp_path):
    config = fit(tmp_path, batch_size=3, policy={"n_action_steps": 30, "n_vqvae_training_steps": 20_000})
    assert (config.batch_size, config.policy.action_chunk_size) == (3, 30)
    assert config.steps > 20_000
    assert fit(tmp_path, policy={"state_movement": True}).policy.n_obs_steps == 2


@pytest.mark.slow
def test_a_run_says_what_it_derived_and_a_resume_keeps_it(cli, tmp_path):
    root = write_dataset(tmp_path / "data", [80] * 2, cameras={})
    printed = cli(f"--dataset.root={root}", "--steps=4", "--output_dir=run")
    assert "chunks of 8 actions, based on 10 fps and episodes of 80 timesteps" in printed
    before = json.loads(Path("run/train_config.json").read_text())
    assert "chunks of" not in cli("--resume=true", "--steps=6", "--output_dir=run")
    assert json.loads(Path("run/train_config.json").read_text()) == before | {"steps": 6}


@pytest.mark.slow
def test_a_long_first_phase_is_not_measured_against_steps_that_nobody_gave(cli, toy):
    assert "15,500 steps" in cli("check", f"--dataset.root={toy}", "--policy.n_vqvae_training_steps=12000")


@pytest.mark.slow
def test_either_size_of_a_batch_replaces_the_other_on_a_resume(cli, tmp_path):
    flags = [f"--dataset.root={write_dataset(tmp_path / 'data', [80] * 2, cameras={})}", "--output_dir=run", "--resume"]
    assert "128 samples, accumulated over 2 passes" in cli(*flags, "--steps=4", "--gradient_accumulation_steps=2")
    assert "--global_batch_size=128 restores it" in cli(*flags, "--steps=5", "--batch_size=3")
    assert "7 samples, accumulated over 2" in cli(*flags, "--steps=6", "--global_batch_size=7")
    assert "too small for" in cli(*flags, "--steps=7", "--global_batch_size=1", status=2)
    assert "Remove one" in cli(*flags, "--steps=7", "--global_batch_size=8", "--batch_size=4", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "is_spared"), [([], True), (["--policy.optimizer_lr_backbone=null"], False)])
def test_a_pretrained_backbone_is_not_trained_at_muons_rate(cli, toy, flags, is_spared):
    one_update = ["--policy.n_vqvae_training_steps=1", "--policy.scheduler_warmup_steps=0", "--eval_steps=0"]
    resnet = ["--policy.vision_backbone=resnet18", f"--policy.pretrained_backbone_weights={HUB_ID}"]
    cli(*tiny(toy, "run", steps=2), *resnet, *one_update, *flags)
    before, after = weights("run", 1), weights("run", 2)

    def move(name):
        return (after[f"raw_model:{name}"] - before[f"model:{name}"]).abs().max()

    assert (move("cameras.0.backbone.layer2.0.conv1.weight") < 1.2e-4) == is_spared
    assert move("cameras.0.keypoints.weight") > 2e-3


def test_a_fine_tune_spares_a_pretrained_backbone_whatever_weights_it_is_offered():
    saved = PolicyConfig(vision_backbone="resnet18", pretrained_backbone_weights="auto")
    given = TrainConfig.load(policy={"path": "run", "pretrained_backbone_weights": None})
    policy = over_saved_policy(given, saved).policy
    model = make_model(vision_backbone="resnet18", pretrained_backbone_weights=policy.pretrained_backbone_weights)
    assert model.encoders[0].pretrained_parameters()
