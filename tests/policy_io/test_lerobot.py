"""LeRobot's folders, in and out. tests/with_lerobot checks the same against LeRobot itself."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from vqtrain import Policy
from vqtrain.policy.weights import load_model

from support import CAMERA, edit_json, metrics, tiny, weights, write_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def theirs(real_data):
    return real_data / "lerobot_checkpoints/groupnorm_sequential/pretrained_model"


def copy(folder, name="copy"):
    Path(name).mkdir()
    for file in folder.iterdir():
        shutil.copyfile(file, Path(name, file.name))
    return Path(name)


@pytest.mark.parametrize("year", [2024, 2025])
def test_older_forms_load(real_data, theirs, year):
    """The published config of that year, with a reference checkpoint's sizes and weights."""
    today, old = json.loads((theirs / "config.json").read_text()), Path("old")
    config = json.loads((real_data / f"lerobot_configs/{year}_pusht.json").read_text())
    old.mkdir()
    (old / "config.json").write_text(json.dumps(config | {k: today[k] for k in config if k in today and k != "device"}))
    statistics = load_file(next(theirs.glob("*_normalizer_*")))
    statistics |= {
        "observation.image.mean": torch.full((3, 1, 1), 0.25),
        "observation.image.std": torch.full((3, 1, 1), 0.5),
    }
    tensors = load_file(theirs / "model.safetensors")
    for holder, key in (
        ("normalize_inputs", "observation.state"),
        ("normalize_inputs", "observation.image"),
        ("unnormalize_outputs", "action"),
    ):
        for name in ("mean", "std") if "image" in key else ("min", "max"):
            tensors[f"{holder}.buffer_{key.replace('.', '_')}.{name}"] = statistics[f"{key}.{name}"]
    save_file(tensors, old / "model.safetensors")

    wanted = load_model(theirs).state_dict()
    if year == 2024:  # That config scales pixels by their statistics.
        wanted |= {"cameras.0.pixel_mean": torch.full((3,), 0.25), "cameras.0.pixel_std": torch.full((3,), 0.5)}
    torch.testing.assert_close(load_model(old).state_dict(), wanted, atol=0, rtol=0)


def test_what_cannot_be_used_is_refused_by_name(cli, theirs):
    folder = copy(theirs)
    evaluate = ["eval", f"--policy.path={folder}", "--env.type=pusht"]
    tensors = load_file(theirs / "model.safetensors") | {
        "vqbet.action_head.vqvae_model.discretized": torch.tensor(False)
    }
    save_file(tensors, folder / "model.safetensors")
    assert "unfinished tokenizer" in cli(*evaluate, status=2)
    edit_json(folder / "policy_preprocessor.json", lambda pipeline: pipeline["steps"][3].update(state_file="../x"))
    assert "points outside" in cli(*evaluate, status=2)
    edit_json(folder / "config.json", lambda config: config.update(type="diffusion"))
    assert "type 'diffusion'" in cli(*evaluate, status=2)


@pytest.mark.parametrize("name", ["batchnorm_parallel", "groupnorm_sequential"])
def test_lerobots_policy_is_exported_whole_and_with_guards(cli, real_data, name):
    original = real_data / "lerobot_checkpoints" / name / "pretrained_model"
    cli("export", f"--policy.path={original}", "--format=lerobot", "--output_dir=out", "--policy.n_skipped_actions=1")
    exported = load_model("out")
    torch.testing.assert_close(exported.state_dict(), load_model(original).state_dict(), atol=0, rtol=0)
    assert (exported.config.limit_range, exported.config.n_skipped_actions) == (True, 1)


def test_a_policy_goes_through_the_plugin(cli, toy):
    cli(*tiny(toy, "run"))
    printed = cli("export", "--policy.path=run", "--format=lerobot", "--output_dir=my export")
    assert (
        "--strategy.type=base '--policy.path=my export' --discover_packages_path=vqtrain.export.lerobot_plugin"
        in printed
    )
    torch.testing.assert_close(load_model("my export").state_dict(), load_model("run").state_dict(), atol=0, rtol=0)


def test_fine_tuning_a_lerobot_policy_keeps_its_tokenizer(cli, real_data, theirs):
    flags = [f"--policy.path={theirs}", f"--dataset.root={real_data / 'pusht'}", "--dataset.episodes=[0]"]
    cli(*flags, "--steps=2", "--batch_size=2", "--output_dir=run", "--policy.dropout=0")
    before, after = load_model(theirs).state_dict(), load_model("run")
    changed = {name.split(".")[0] for name, value in before.items() if not torch.equal(value, after.state_dict()[name])}
    assert {"transformer", "cameras"} < changed
    assert not {"tokenizer", "state"} & changed
    assert torch.equal(after.targets.scaler.spread, before["targets.scaler.spread"])
    assert (after.config.dropout, metrics("run")[0]["phase"]) == (0, "transformer")


def test_fine_tuning_maps_features_and_can_learn_a_new_tokenizer(cli, toy, tmp_path):
    cli(*tiny(toy, "base"))
    root = write_dataset(tmp_path / "other", [9, 9], cameras={"observation.images.wrist": (64, 96)})
    flags = ["--policy.path=base", f"--dataset.root={root}", "--steps=4", "--batch_size=2"]
    printed = cli(*flags, status=2)
    assert all(text in printed for text in ("observation.images.wrist", CAMERA, "--rename_map"))
    flags.append(f'--rename_map={{"observation.images.wrist": "{CAMERA}"}}')
    assert "code head, action head" in cli(*flags, "--dataset.action_keys=observation.state")  # Those are new.
    cli(*flags, "--output_dir=kept", "--config_path=base/train_config.json")
    cli(*flags, "--output_dir=new", "--policy.n_vqvae_training_steps=2")
    for name in ("model:tokenizer.decoder.0.weight", "model:targets.scaler.spread"):
        assert [torch.equal(weights(run)[name], weights("base")[name]) for run in ("kept", "new")] == [True, False]
    shutil.rmtree("base")
    cli("--resume=true", "--output_dir=kept", "--steps=5")
    observation = {"observation.state": np.zeros(3), CAMERA: np.zeros((64, 96, 3), np.uint8)}
    assert Policy.from_pretrained("kept", force=True).select_action(observation).shape == (2,)


def test_a_fine_tuned_policy_describes_its_new_data(cli, tmp_path):
    cli(*tiny(write_dataset(tmp_path / "old", cameras={CAMERA: (40, 160)}), "base"))
    root = write_dataset(tmp_path / "new", cameras={CAMERA: (80, 324)})
    cli("--policy.path=base", f"--dataset.root={root}", "--steps=1", "--batch_size=2", "--output_dir=run")
    features = load_model("run").features
    assert (features.cameras[0].recorded, features.cameras[0].resized) == ((80, 324), (40, 160))
    Policy.from_pretrained("run", force=True).select_action(
        {"observation.state": np.zeros(3), CAMERA: np.zeros((80, 324, 3))}
    )
    edit_json(root / "meta/info.json", lambda info: info.update(fps=12))
    assert "the policy runs at 10" in cli("--policy.path=base", f"--dataset.root={root}", status=2)
