import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import Policy, TrainConfig, train
from vqtrain.cli.main import main, train_config
from vqtrain.data.frames.store import FrameStore
from vqtrain.learning.order import SampleOrder
from vqtrain.policy.model import VQBeT
from vqtrain.policy.pretrained import load_weights
from vqtrain.policy.weights import load_model
from vqtrain.policy_io.lookup import load_policy
from vqtrain.training import preparation
from vqtrain.training.launch import launched
from vqtrain.training.plan import resolve
from vqtrain.training.update import Updater

from support import CAMERA, DEVICE, assert_same_weights, load, metrics, saved, split_of, tiny, weights, write_dataset


@pytest.mark.slow
def test_a_run_has_two_phases_and_the_documented_layout(cli, toy):
    printed = cli(*tiny(toy, "run", steps=24), "--policy.n_vqvae_training_steps=4", "--save_freq=10")
    assert all(word in printed for word in ("device", "5 episodes, 56 timesteps", "parameters", "global batch", "ETA"))
    lines = metrics("run")
    assert [(line["step"], line["phase"]) for line in lines] == [
        (s, "vqvae" if s < 5 else "transformer") for s in range(1, 25)
    ]
    first, last = lines[0], lines[-1]
    assert first["loss"] == pytest.approx(first["reconstruction_loss"] + 5 * first["commitment_loss"])
    assert {"code_usage_1", "code_usage_2", "reconstruction_error"} < first.keys()
    weight = TrainConfig().policy.offset_loss_weight
    assert last["loss"] == pytest.approx(
        5 * last["code_loss_1"] + 0.5 * last["code_loss_2"] + weight * last["offset_loss"] + 30 * last["outline_loss"]
    )
    assert last["lr"] == pytest.approx(lines[4]["lr"] * (1 + math.cos(math.pi * 18 / 19)) / 2)
    assert saved("run") == [4, 10, 20, 24]
    files = {path.name for path in Path("run/checkpoints/last/pretrained_model").iterdir()}
    assert files == {"checksums.json", "config.json", "model.safetensors", "train_config.json"}

    boundary, end = weights("run", 4), weights("run", 24)
    changed = {
        name.split(":")[1].split(".")[0]
        for name in boundary
        if name in end and not torch.equal(boundary[name], end[name])
    }
    assert changed == {"cameras", "tokens", "transformer", "code_head", "offset_head", "outline_head"}
    action = Policy.from_pretrained("run", DEVICE, force=True).select_action(
        {"observation.state": [0, 0, 0], CAMERA: np.zeros((32, 48, 3), "u1")}
    )
    assert action.shape == (2,)


@pytest.mark.slow
def test_the_saved_config_repeats_the_run_and_logging_and_evaluating_change_nothing(cli, toy):
    cli(*tiny(toy, "first"))
    again = ["--config_path=first/train_config.json", "--output_dir=second", f"--policy.device={DEVICE}"]
    cli(*again, "--log_freq=0", "--eval_steps=1", "--save_freq=1")
    assert_same_weights("first", "second")
    assert len(metrics("second", evaluations=True)) == 6


@pytest.fixture(scope="module")
def plain_losses(toy, tmp_path_factory):
    run = tmp_path_factory.mktemp("plain") / "run"
    assert main(tiny(toy, run, steps=4)) == 0
    return [line["loss"] for line in metrics(run)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "first_changed_step"),
    [
        ("--job_name=other", None),
        ("--mixed_precision=bf16", 1),
        ("--gradient_accumulation_steps=2", 1),
        ("--seed=5", 1),
        # Step 1 is the tokenizer's, so its update shows in step 2, and that of phase 2's first in step 3.
        ("--optimizer.grad_clip_norm=1e-9", 2),
        ("--policy.crop_is_random=false", 2),
        ("--policy.fixed_cameras=false", 2),
        ("--policy.state_movement=true", 2),
        ("--policy.state_push=0", 2),
        ("--policy.outline_loss_weight=1", 2),
        ("--dataset.start_repeats=1", 1),
        ("--policy.state_noise=0", 2),
        ("--policy.teacher_forcing=false", 2),
        ("--policy.dropout=0.4", 2),
        ("--optimizer.type=adam", 3),
    ],
)
def test_a_flag_takes_effect_at_its_step_and_no_sooner(cli, toy, plain_losses, flag, first_changed_step):
    cli(*tiny(toy, "changed", steps=4), flag)
    pairs = zip(metrics("changed"), plain_losses, strict=True)
    assert next((line["step"] for line, plain in pairs if line["loss"] != plain), None) == first_changed_step


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag", ["--dataset.image_transforms.enable=false", "--policy.crop_is_random=false", "--policy.fixed_cameras=false"]
)
def test_an_encoder_that_is_trained_has_its_own_augmentation(cli, toy, flag):
    for folder, flags in (("plain", []), ("changed", [flag])):
        cli(*tiny(toy, folder, steps=2), "--policy.vision_backbone=small", "--policy.fixed_cameras=true", *flags)
    assert [one == other for one, other in zip(metrics("plain"), metrics("changed"), strict=True)] == [True, False]


@pytest.mark.slow
def test_the_launchers_settings_apply_unless_a_flag_says_otherwise(cli, toy, monkeypatch):
    steps, compile_with = [], torch.compile

    def compile_quickly(module, backend, **options):
        """Really traces, and notes each step that runs the result."""
        compiled = compile_with(module, backend="eager")
        compiled.register_forward_pre_hook(lambda *_: steps.append(backend))
        return compiled

    def run(name, *flags):
        steps.clear()
        printed = cli(*tiny(toy, name, steps=2), "--dataset.camera_keys=[]", *flags)
        return printed, steps.copy(), metrics(name)[0]["loss"]

    monkeypatch.setattr(torch, "compile", compile_quickly)
    printed, backends, in_float32 = run("a", "--compile")
    assert ("float32, compiled" in printed, backends) == (True, ["inductor"] * 2)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    printed, backends, loss = run("b")
    assert ("bf16, compiled" in printed, backends) == (True, ["eager"] * 2)
    assert loss != pytest.approx(in_float32, rel=1e-6)
    printed, backends, loss = run("c", "--mixed_precision=no", "--compile=false")
    assert ("float32\n" in printed, backends, loss) == (True, [], pytest.approx(in_float32, rel=1e-6))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_MIXED_PRECISION", "fp16", "--mixed_precision=bf16"),
        ("ACCELERATE_USE_FSDP", "true", "plain DDP"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "plain DDP"),
        ("ACCELERATE_TORCH_DEVICE", "cpu", "--policy.device"),
        ("WORLD_SIZE", "2", "would not be synchronized"),
        ("SLURM_STEP_NUM_TASKS", "4", "would not be synchronized"),
    ],
)
def test_an_unsupported_launch_is_refused(cli, toy, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    assert message in cli(*tiny(toy, "run"), status=2)


@pytest.mark.slow
def test_buffers_keep_their_identity_and_device_through_revival_the_phase_change_and_loading(cli, toy, monkeypatch):
    seen, preflight = [], preparation.preflight

    def watch(model, *arguments):
        seen.extend([model, {name: (buffer, buffer.data_ptr()) for name, buffer in model.named_buffers()}])
        preflight(model, *arguments)

    monkeypatch.setattr(preparation, "preflight", watch)
    cli(*tiny(toy, "run", steps=32), "--policy.n_vqvae_training_steps=30")
    model, before = seen
    load_weights(model, load_policy("run").weights, "The weights")
    assert before.keys() <= dict(model.named_buffers()).keys()
    for name, buffer in (pair for pair in model.named_buffers() if pair[0] in before):
        assert buffer is before[name][0], name
        assert (buffer.data_ptr(), buffer.device.type) == (before[name][1], torch.device(DEVICE).type), name


@pytest.mark.slow
def test_phase_1_reads_no_image(cli, toy, monkeypatch):
    take, update, n_read = FrameStore.take, Updater.update, [0]

    def count_reads(store, rows):
        n_read[-1] += 1
        return take(store, rows)

    monkeypatch.setattr(FrameStore, "take", count_reads)
    monkeypatch.setattr(Updater, "update", lambda *arguments: n_read.append(0) or update(*arguments))
    monkeypatch.setattr("vqtrain.evaluation.report.Report.refresh", lambda *arguments, **options: None)
    cli(*tiny(toy, "run", steps=12), "--policy.n_vqvae_training_steps=10", "--dataset.eval_split=0")
    assert [count > 0 for count in n_read[1:11]] == [False] * 9 + [True]  # Before each update from the second on.


@pytest.mark.slow
def test_statistics_come_from_the_training_episodes(cli, toy):
    cli(*tiny(toy, "run"), "--dataset.eval_split=0.4", "--policy.relative_actions=none")
    model, dataset = load_model("run"), load(toy, episodes=[1, 2, 4])
    np.testing.assert_allclose(model.state.scaler.origin, dataset.state.mean(axis=0), rtol=1e-5)
    np.testing.assert_array_equal(model.targets.highest, dataset.actions.max(axis=0))


@pytest.mark.slow
def test_the_policy_is_the_average_and_the_training_state_has_the_raw_weights(cli, toy):
    cli(*tiny(toy, "run"), "--save_freq=1", "--policy.ema_decay=0.25")
    before, after, name = weights("run", 7), weights("run", 8), "offset_head.shared.weight"
    torch.testing.assert_close(
        after[f"model:{name}"], 0.25 * before[f"model:{name}"] + 0.75 * after[f"raw_model:{name}"]
    )
    assert not torch.equal(after[f"model:{name}"], after[f"raw_model:{name}"])


@pytest.mark.slow
def test_the_smallest_run_works_from_python_and_leaves_its_config_alone(tmp_path):
    config = TrainConfig(steps=8, batch_size=1, job_name="../a b")
    config.dataset.root = str(write_dataset(tmp_path / "[1] data", lengths=[1, 2]))
    config.policy.action_chunk_size, config.policy.device = 1, DEVICE
    run = train(config)
    assert run.parent.parent == Path("outputs/train")
    assert saved(run) == [2, 8]
    assert config.policy.n_vqvae_training_steps is None


@pytest.mark.slow
def test_saving_can_be_rare_or_off(cli, toy):
    cli(*tiny(toy, "rare"), "--save_freq=0")
    cli(*tiny(toy, "off"), "--save_checkpoint=false")
    assert (saved("rare"), saved("off")) == ([2, 8], [])


@given(st.integers(1, 30), st.integers(0, 99), st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_the_order_is_whole_epochs_however_it_is_cut(n_timesteps, seed, sizes):
    order, ends = SampleOrder(np.arange(n_timesteps), seed), np.cumsum(sizes)
    pieces = np.concatenate([order.take(end - size, size) for size, end in zip(sizes, ends, strict=True)])
    assert pieces.tolist() == SampleOrder(np.arange(n_timesteps), seed).take(0, ends[-1]).tolist()
    assert sorted(order.take(3 * n_timesteps, n_timesteps)) == list(range(n_timesteps))


@pytest.mark.slow
def test_a_target_in_a_corner_of_the_second_camera_is_learned(cli, tmp_path):
    sides = np.random.default_rng(0).choice([-1.0, 1.0], 40).repeat(3)
    sizes = {"observation.images.a": (24, 24), "observation.images.b": (120, 160)}

    def draw(key, row):
        frame = np.full((*sizes[key], 3), 90, np.uint8)
        if key.endswith("b"):
            frame[-22:, -26:, 0 if sides[row] > 0 else 2] = 250
        return frame

    numbers = {"action": sides[:, None], "observation.state": np.zeros((120, 1))}
    root = write_dataset(tmp_path / "data", [3] * 40, cameras=sizes, draw=draw, numbers=numbers)
    cli(f"--dataset.root={root}", "--output_dir=run", "--steps=500", "--batch_size=16", "--policy.image_size=48")
    assert metrics("run", evaluations=True)[-1]["held_out_relative_error"] < 0.2


@pytest.mark.slow
def test_the_lerobot_recipe_builds_the_published_model(real_data):
    config = train_config(["--config_path=pusht_lerobot", f"--dataset.root={real_data / 'pusht'}"])
    with launched(config) as launch:
        plan = resolve(config, None, None, split_of(load(real_data / "pusht", config.policy), 0), launch)
    model = VQBeT(plan.config.policy, plan.features)
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(37.5e6, rel=0.005)
    assert json.dumps(model.features.cameras[0].cropped) == "[84, 84]"


def test_a_still_joint_is_ignored_and_a_rare_action_is_not(cli, tmp_path, monkeypatch):
    rows = np.arange(40)
    state = np.stack([np.sin(rows / 5), 90 + 7.6e-6 * (rows % 2)], axis=1)
    actions = np.stack([state[:, 0] + 0.01, rows == 39], axis=1)
    root = write_dataset(tmp_path / "data", [40], cameras={}, numbers={"observation.state": state, "action": actions})
    monkeypatch.setattr("vqtrain.learning.statistics._MAX_VALUES", 30)
    cli(*tiny(root, "run", steps=2))
    model = load_model("run")
    assert model.targets.any_relative
    assert model.targets.scaler.spread[1] > 0
    still, moved = (model.state(torch.tensor([[[0, 90], [0, now]]])) for now in (90.0, 91.0))
    assert torch.equal(still, moved)
