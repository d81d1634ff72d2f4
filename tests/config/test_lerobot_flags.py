import json

import pytest

from vqtrain import TrainConfig
from vqtrain.cli.main import train_config
from vqtrain.config.parsing import SettingsReader
from vqtrain.policy.weights import load_model

from support import metrics

PUBLISHED = """--policy.type=vqbet --dataset.repo_id=lerobot/pusht --env.type=pusht --seed=100000 --batch_size=64
    --steps=250000 --env_eval_freq=25000 --save_freq=25000 --wandb.enable=true"""


def test_the_published_command_line_takes_effect(capsys):
    config = train_config(PUBLISHED.split())
    assert (config.dataset.repo_id, config.env.type, config.wandb.enable) == ("lerobot/pusht", "pusht", True)
    assert (config.seed, config.steps, config.env_eval_freq, config.save_freq) == (100_000, 250_000, 25_000, 25_000)
    assert "--policy.type" in capsys.readouterr().out
    assert train_config(PUBLISHED.replace("=", " ").split()) == config


def test_flags_are_translated():
    features = {"observation.images.a": {"type": "VISUAL", "shape": [3, 8, 8]}, "s": {"type": "STATE", "shape": [2]}}
    flags = ["--policy.use_amp", "true", "--optimizer.lr=3e-4", f"--policy.input_features={json.dumps(features)}"]
    config = train_config(["--dataset.root=x", *flags])
    assert (config.mixed_precision, config.policy.optimizer_lr) == ("bf16", 3e-4)
    assert (config.dataset.camera_keys, config.dataset.state_keys) == (["observation.images.a"], ["s"])


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--policy.type=act", "VQ-BeT only"),
        ("--dataset.streaming", "--dataset.episodes"),
        ("--peft.r=8", "--policy.path"),
    ],
)
def test_what_is_not_supported_is_refused_with_what_to_use(cli, flag, advice):
    assert advice in cli("--dataset.root=x", flag, status=2)


@pytest.mark.slow
def test_a_config_that_lerobot_wrote_trains_lerobots_model(cli, real_data):
    folder = real_data / "lerobot_checkpoints/groupnorm_sequential/pretrained_model"
    flags = [
        f"--config_path={folder}/train_config.json",
        f"--dataset.root={real_data / 'pusht'}",
        "--dataset.episodes=[0]",
    ]
    printed = cli(*flags, "--steps=3", "--policy.n_vqvae_training_steps=1", "--output_dir=run")
    assert all(
        f"--{name}" in printed for name in ("tolerance_s", "dataset.video_backend", "eval.batch_size", "output_dir")
    )
    shapes = [{name: value.shape for name, value in load_model(path).state_dict().items()} for path in ("run", folder)]
    assert {name: shape for name, shape in shapes[0].items() if not name.startswith("status_table.")} == shapes[1]
    assert metrics("run")[-1]["loss"] > 10_000 * metrics("run")[-1]["offset_loss"]


def test_a_flag_without_its_switch_is_reported_as_ignored(capsys):
    config = train_config(
        ["--dataset.root=x", "--policy.repo_id=lab/x", "--policy.use_amp=true", "--policy.use_amp=false"]
    )
    assert "--policy.push_to_hub is not set: --policy.repo_id" in capsys.readouterr().out
    assert config.mixed_precision == "no"


def test_an_overridden_or_misplaced_flag_is_named_as_it_was_typed(cli, capsys):
    train_config(["--dataset.root=x", "--dataset.revision=v2.1"])
    assert "--dataset.root is set: --dataset.revision" in capsys.readouterr().out
    assert "--policy.use_amp applies to training only" in cli("eval", "--policy.use_amp=false", status=2)


@pytest.mark.parametrize(("was_resumed", "path"), [(True, None), (False, "base")])
def test_the_config_of_a_resumed_lerobot_run_is_no_fine_tune(tmp_path, was_resumed, path):
    content = {"use_policy_training_preset": True, "resume": was_resumed, "policy": {"pretrained_path": "base"}}
    (file := tmp_path / "train_config.json").write_text(json.dumps(content))
    assert SettingsReader(TrainConfig).read_file(file).get("policy.path") == path


def test_keys_of_a_later_lerobot_are_named_and_ignored(tmp_path, capsys):
    content = {
        "use_policy_training_preset": True,
        "steps": 7,
        "teleport": {"far": 1},
        "dataset": {"flavour": "x", "exclude_episodes": None},
    }
    (file := tmp_path / "train_config.json").write_text(json.dumps(content))
    assert train_config([f"--config_path={file}"]).steps == 7
    assert "flavour" in "".join(capsys.readouterr())


def test_the_flags_of_lerobot_0_7_are_honoured_or_explained(cli, capsys):
    flags = ["--accelerator.mixed_precision=bf16", "--accelerator.gradient_accumulation.steps=4", "--ema.type=constant"]
    flags += ["--ema.decay=0.99", "--accelerator.compile.enabled=true", "--checkpoint_format=safetensors"]
    config = train_config(["--dataset.root=x", *flags, "--trackio.enable=true", "--trackio.capture_console=false"])
    assert (config.mixed_precision, config.gradient_accumulation_steps, config.compile) == ("bf16", 4, True)
    assert (config.policy.ema_decay, config.trackio.enable) == (0.99, True)
    assert "--ema.type" in capsys.readouterr().out
    assert "plain DDP" in cli("--dataset.root=x", "--parallelism.dp_shard=2", status=2)
    assert "safetensors" in cli("--dataset.root=x", "--checkpoint_format=dcp", status=2)
