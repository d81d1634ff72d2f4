"""The defaults that follow from the data."""

import json
from pathlib import Path

import pytest

from vqtrain import TrainConfig
from vqtrain.learning.fitting import fitted

from support import edit_json, load, split_of, write_dataset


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


def test_a_run_says_what_it_derived_and_a_resume_keeps_it(cli, tmp_path):
    root = write_dataset(tmp_path / "data", [80] * 2, cameras={})
    printed = cli(f"--dataset.root={root}", "--steps=4", "--output_dir=run")
    assert "chunks of 8 actions, for 10 fps and episodes of 80 frames" in printed
    before = json.loads(Path("run/train_config.json").read_text())
    assert "chunks of" not in cli("--resume=true", "--steps=6", "--output_dir=run")
    assert json.loads(Path("run/train_config.json").read_text()) == before | {"steps": 6}


def test_a_long_first_phase_is_not_measured_against_steps_that_nobody_gave(cli, toy):
    assert "15,500 steps" in cli("check", f"--dataset.root={toy}", "--policy.n_vqvae_training_steps=12000")
