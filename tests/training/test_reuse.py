"""Starting from the parts of a policy that fit."""

import re

import numpy as np
import pytest

from vqtrain import Policy, Tokenizer
from vqtrain.cli.main import main

from support import assert_same_weights, metrics, saved, tiny, weights, write_dataset

pytestmark = pytest.mark.slow

FRONT, SIDE = "observation.images.front", "observation.images.side"
LENGTHS = [12, 9, 14, 11, 10]
# So slowly that a weight which was loaded stays what it was.
BARELY = ["--policy.optimizer_lr=1e-9", "--steps=8", "--batch_size=4", "--policy.device=cpu", "--output_dir=new"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse")
    root = write_dataset(folder / "data", LENGTHS, cameras={FRONT: (32, 48), SIDE: (32, 48)})
    assert main([*tiny(root, folder / "run"), "--seed=5"]) == 0
    return root, folder / "run"


def summary_row(printed, title):
    return re.search(rf"^  {title}  +(.*)", printed, re.MULTILINE)[1]


def is_kept(run, name, old_name=None):
    return weights("new")[f"model:{name}"].allclose(weights(run)[f"model:{old_name or name}"], atol=1e-6)


def test_a_tokenizer_is_trained_alone_and_the_resume_is_the_whole_run(cli, toy):
    cli(*tiny(toy, "whole"))
    cli(*tiny(toy, "run"), "--tokenizer_only=true")
    assert saved("run") == [2]
    assert Tokenizer.from_pretrained("run").codebook.any()
    cli("--resume=true", "--output_dir=run")
    assert_same_weights("run", "whole")


def test_a_new_transformer_goes_on_a_kept_tokenizer_at_the_full_rate(cli, trained):
    root, run = trained
    flags = [f"--dataset.root={root}", f"--policy.path={run}/checkpoints/000002", *BARELY[1:]]
    printed = cli(*flags, "--policy.gpt_hidden_dim=32")
    assert summary_row(printed, "loaded") == "tokenizer"
    assert is_kept(run, "tokenizer.quantizer.codebooks") and is_kept(run, "targets.scaler.spread")
    assert {line["phase"] for line in metrics("new")} == {"transformer"}
    assert metrics("new")[0]["lr"] == pytest.approx(3e-3)


def test_a_deeper_transformer_keeps_the_blocks_that_it_had(cli, trained):
    root, run = trained
    printed = cli(f"--dataset.root={root}", f"--policy.path={run}", "--policy.gpt_n_layer=3", *BARELY)
    assert summary_row(printed, "new") == "part of the transformer"
    assert all(is_kept(run, name.removeprefix("model:")) for name in weights(run) if "model:transformer" in name[:17])


def test_without_a_camera_the_other_keeps_its_own_encoder_and_the_run_resumes(cli, trained):
    root, run = trained
    flags = [f"--dataset.root={root}", f"--policy.path={run}", f"--dataset.camera_keys=[{SIDE}]", "--save_freq=5"]
    printed = cli(*flags, *BARELY)
    assert f"encoder of {SIDE}" in summary_row(printed, "loaded")
    assert "input layers" in summary_row(printed, "new")
    assert is_kept(run, "cameras.0.keypoints.weight", "cameras.1.keypoints.weight")
    assert not is_kept(run, "cameras.0.keypoints.weight")
    assert is_kept(run, "state.scaler.spread") and is_kept(run, "tokenizer.quantizer.codebooks")
    assert [camera["key"] for camera in Policy.from_pretrained("new", "cpu").spec["cameras"]] == [SIDE]
    cli("--resume=true", "--checkpoint_path=new/checkpoints/000005", "--output_dir=branch")
    assert_same_weights("new", "branch")


@pytest.mark.parametrize("width", [2, 5], ids=["other units", "more joints"])
def test_another_robot_gets_a_new_tokenizer_and_its_own_scales(cli, trained, tmp_path, width):
    run = trained[1]
    walks = 1000 * np.random.default_rng(1).normal(size=(sum(LENGTHS), 3 + width)).cumsum(axis=0)
    root = write_dataset(
        tmp_path / "data", LENGTHS, numbers={"observation.state": walks[:, :3], "action": walks[:, 3:]}
    )
    flags = [f"--dataset.root={root}", f"--policy.path={run}", *BARELY]
    assert "--policy.strict=false" in cli(*flags, status=2)
    assert "Remove the flag" in cli(*flags, "--policy.strict=false", "--policy.n_vqvae_training_steps=0", status=2)
    printed = cli(*flags, "--policy.strict=false")
    assert {"tokenizer", "state scales", "code head"} <= set(summary_row(printed, "new").split(", "))
    assert "transformer" in summary_row(printed, "loaded")
    assert is_kept(run, "cameras.0.keypoints.weight")
    assert weights("new")["model:state.scaler.spread"].min() > 100
    assert weights("new")["model:targets.highest"].sub(weights("new")["model:targets.lowest"]).min() > 100
