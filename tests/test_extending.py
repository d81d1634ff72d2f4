"""What a researcher builds on: parts of their own, and the tokenizer."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vqtrain
from vqtrain import Policy, Tokenizer
from vqtrain.learning.loss_terms import LOSS_TERMS
from vqtrain.learning.transforms import TRANSFORMS
from vqtrain.policy import encoders
from vqtrain.policy.heads import ACTION_HEADS
from vqtrain.registry import discover
from vqtrain.training.preflight import largest_difference

from support import (
    CAMERA,
    PROJECT,
    arm,
    assert_same_weights,
    finish,
    frames_of,
    load,
    make_batch,
    make_model,
    metrics,
    tiny,
    torchrun,
    weights,
)
from support.exports import onnx_policy

MANUAL = (PROJECT / "docs/guides/extending.md").read_text()
EXAMPLES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", MANUAL, re.DOTALL | re.MULTILINE))
EXAMPLE = EXAMPLES["A camera encoder"]
FROZEN = """
import torch, vqtrain

@vqtrain.register_encoder("pooled")
class Frozen(vqtrain.Encoder):
    width, is_frozen = 5, True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.fixed, self.head = torch.nn.Conv2d(3, 7, 3).requires_grad_(False), torch.nn.Linear(7, 5)

    def load_pretrained(self):
        self.fixed.bias.fill_(0.25)

    def encode(self, pixels):
        return self.fixed(pixels).movedim(1, -1)

    def look(self, encoded, task):
        return self.head(encoded).relu().mean(dim=(2, 3))
"""
UNTIDY = """
import torch, vqtrain
from torch import nn

@vqtrain.register_encoder("pooled")
class Untidy(vqtrain.Encoder):
    width = 8

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout2d(0.5), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3))

    def load_pretrained(self):
        self.backbone[3].load_state_dict(torch.load(self.config.pretrained_backbone_weights))

    def encode(self, pixels):
        return self.backbone[:3](pixels).mean(dim=(2, 3))
"""
DISCOVER = "--discover_packages_path=my_encoders"


@pytest.fixture
def forget(monkeypatch, tmp_path):
    """Puts the test's folder on the path, and gives what makes this process as good as new."""
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        sys.modules.pop("my_encoders", None)
        for registry in (encoders.ENCODERS, ACTION_HEADS, LOSS_TERMS, TRANSFORMS):
            for name in [name for name, own in registry.classes.items() if own.__module__ == "my_encoders"]:
                del registry.classes[name]

    yield forget
    forget()


@pytest.mark.slow
@pytest.mark.parametrize("module", [EXAMPLE, FROZEN], ids=["manual", "frozen"])
def test_a_packages_encoder_trains_resumes_loads_and_exports(cli, toy, forget, module):
    assert len(module.splitlines()) < 30
    Path("my_encoders.py").write_text(module)
    cli(*tiny(toy, "run"), DISCOVER, "--policy.vision_backbone=pooled", "--save_freq=5")
    moved = [n for n, w in weights("run").items() if "model:cameras" in n and not w.equal(weights("run", 5)[n])]
    assert moved and not any("fixed" in name for name in moved)
    assert (weights("run").get("model:cameras.0.fixed.bias", torch.tensor(0.25)) == 0.25).all()

    forget()
    cli("--resume=true", "--checkpoint_path=run/checkpoints/000005", "--output_dir=branch", DISCOVER)
    assert_same_weights("run", "branch")

    forget()
    cli("export", "--policy.path=run", "--format=onnx", "--output_dir=out", DISCOVER)
    dataset, policies = load(toy), [Policy.from_pretrained("run", "cpu"), onnx_policy("out")]
    seen = {"observation.state": dataset.state[0], CAMERA: frames_of(dataset)[0][0]}
    for policy in policies:
        policy.reset(seed=0)
    np.testing.assert_allclose(*(policy.predict_action_chunk(seen) for policy in policies), atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "flag", "own_weight", "robot_needs_it"),
    [
        ("A loss term", "--policy.loss_terms={time_left: 0.5}", "model:loss_terms.time_left.head.weight", False),
        ("A data transform", "--policy.transforms=[calibration_error]", None, False),
        ("An action head", "--policy.action_head=refiner", "model:offset_head.layers.0.weight", True),
    ],
)
def test_the_manuals_parts_train_resume_and_export(cli, toy, forget, title, flag, own_weight, robot_needs_it):
    assert len(EXAMPLES[title].splitlines()) < 30
    Path("my_encoders.py").write_text(EXAMPLES[title])
    assert "--discover_packages_path=MODULE" in cli(*tiny(toy, "run"), flag, status=2)
    cli(*tiny(toy, "plain"))
    cli(*tiny(toy, "run"), DISCOVER, flag, "--save_freq=5")
    assert metrics("run")[-1]["offset_loss"] != metrics("plain")[-1]["offset_loss"]
    if own_weight:
        assert not weights("run")[own_weight].equal(weights("run", 5)[own_weight])

    forget()
    cli("--resume=true", "--checkpoint_path=run/checkpoints/000005", "--output_dir=branch", DISCOVER)
    assert_same_weights("run", "branch")

    forget()
    cli("export", "--policy.path=run", "--format=onnx", "--output_dir=out", *[DISCOVER][:robot_needs_it])
    dataset, policies = load(toy), [Policy.from_pretrained("run", "cpu"), onnx_policy("out")]
    seen = {"observation.state": dataset.state[0], CAMERA: frames_of(dataset)[0][0]}
    for policy in policies:
        policy.reset(seed=0)
    np.testing.assert_allclose(*(policy.predict_action_chunk(seen) for policy in policies), atol=1e-2)


@pytest.mark.slow
def test_a_fine_tune_adds_a_weighted_loss_term_and_a_built_in_name_is_refused(cli, toy, forget):
    Path("my_encoders.py").write_text(EXAMPLES["A loss term"])
    cli(*tiny(toy, "run"))
    cli(*tiny(toy, "tuned"), "--policy.path=run", DISCOVER, "--policy.loss_terms={time_left: 7}")
    line = metrics("tuned")[-1]
    built_in = line["code_loss"] + 50 * line["offset_loss"] + 30 * line["outline_loss"]
    assert line["loss"] == pytest.approx(built_in + 7 * line["time_left_loss"], rel=1e-5)
    assert "is built in" in cli(*tiny(toy, "other"), "--policy.loss_terms={waypoint: 1}", status=2)


@pytest.mark.slow
def test_the_manuals_callback_runs_through_training_and_resume(toy, capsys):
    example = EXAMPLES["A callback"].replace('"my_dataset"}', f"{str(toy)!r}}}, steps=STEPS, batch_size=4")
    assert len(example.splitlines()) < 30
    for steps in (8, 10):
        exec(example, {"STEPS": steps})
    assert re.findall(r"Saved step (\d+)", capsys.readouterr().out) == ["2", "8", "10"]
    assert vqtrain.export_policy("outputs/my_run", format="lerobot", output_dir="out").exists()


@pytest.mark.slow
def test_callbacks_hear_every_event_in_order_and_cannot_change_the_metrics(toy):
    events = []

    class Listener(vqtrain.Callback):
        def __getattribute__(self, name):
            def hear(run, *more):
                events.append(f"{name.removeprefix('on_')} {run.step}")
                if name == "on_log":
                    more[0].clear()
                if name == "on_step" and run.step == fails_at:
                    raise KeyError("the user's bug")
                if name == "on_end":
                    events.append(more[0])

            return hear if name.startswith("on_") else super().__getattribute__(name)

    config = vqtrain.TrainConfig.load(dataset={"root": toy}, steps=4, batch_size=4, output_dir="run", resume=True)
    fails_at = 3
    with pytest.raises(KeyError):
        vqtrain.train(config, callbacks=[Listener()])
    assert events == ["start 0", "log 1", "step 1", "save 1", "log 2", "step 2", "step 3", "end 3", True]
    events.clear()
    fails_at = None
    vqtrain.train(config, callbacks=[Listener()])
    assert events == [
        "start 1",
        "log 2",
        "step 2",
        "step 3",
        "log 4",
        "step 4",
        "save 4",
        "evaluation 4",
        "end 4",
        False,
    ]
    assert [line["step"] for line in metrics("run")] == [1, 2, 4]
    with pytest.raises(ValueError, match="instances of"):
        vqtrain.train(config, callbacks=[Listener])


@pytest.mark.slow
def test_an_encoder_may_load_a_file_and_leave_a_layer_unused(cli, toy, forget):
    Path("my_encoders.py").write_text(UNTIDY)
    torch.save(unused := torch.nn.Conv2d(8, 8, 3).state_dict(), "mine.pt")
    cli(*tiny(toy, "run"), DISCOVER, "--policy.vision_backbone=pooled", "--policy.pretrained_backbone_weights=mine.pt")
    torch.testing.assert_close(weights("run")["model:cameras.0.backbone.3.weight"], unused["weight"])


def test_an_encoders_own_dropout_is_not_taken_for_a_faulty_device(forget):
    Path("my_encoders.py").write_text(UNTIDY)
    discover("my_encoders")
    model, setup = (
        make_model(vision_backbone="pooled"),
        SimpleNamespace(transformer_steps=range(1, 2), optimizer="muon"),
    )
    assert largest_difference(model, make_batch(model, size=2), setup, torch.device("cpu"))[1] == 0


@pytest.mark.slow
def test_a_batch_norm_that_does_more_still_does_it_among_ranks():
    program = """if True:
        import torch, torch.distributed as dist
        from vqtrain.training.shared_norm import share_batch_norms
        class WithActivation(torch.nn.BatchNorm2d):
            def forward(self, x):
                return super().forward(x).relu()
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        alone, shared, x = WithActivation(3), WithActivation(3), torch.randn(2, 4, 3, 5, 5)
        share_batch_norms(shared)
        rank = dist.get_rank()
        torch.testing.assert_close(shared(x[rank]), alone(x.flatten(0, 1)).chunk(2)[rank])
        torch.testing.assert_close(shared.state_dict(), alone.state_dict())
        dist.destroy_process_group()
        """
    Path("norms.py").write_text(program)
    finish([*torchrun(2), "norms.py"])


@pytest.mark.slow
def test_nothing_that_is_saved_imports_a_module(cli, toy, forget):
    Path("my_encoders.py").write_text(EXAMPLE)
    cli(*tiny(toy, "run"), DISCOVER, "--policy.vision_backbone=pooled")
    assert not [file for file in Path("run").rglob("*.json") if "my_encoders" in file.read_text()]
    forget()
    with pytest.raises(ValueError, match="--discover_packages_path=MODULE"):
        Policy.from_pretrained("run", "cpu")
    assert "--discover_packages_path=MODULE" in cli("--resume=true", "--output_dir=run", "--steps=9", status=2)
    Path("theirs.json").write_text(json.dumps({"discover_packages_path": "my_encoders"}))
    assert "would import" in cli("--config_path=theirs.json", *tiny(toy, "other"), status=2)
    assert "my_encoders" not in sys.modules


def test_mistakes_with_encoders_are_named(cli, toy):
    assert "cannot be imported" in cli(*tiny(toy, "run"), "--discover_packages_path=no_such_module", status=2)
    assert "Did you mean resnet18?" in cli(*tiny(toy, "run"), "--policy.vision_backbone=resnet_18", status=2)
    with pytest.raises(ValueError, match="already registered the encoder 'small'"):
        vqtrain.register_encoder("small")(type("Other", (vqtrain.Encoder,), {}))


@pytest.mark.slow
def test_the_tokenizer_takes_chunks_to_codes_and_back_from_the_end_of_phase_1(reaching):
    root, run = reaching
    after_phase_1 = min(path for path in (run / "checkpoints").glob("0*"))
    with pytest.raises(ValueError, match="before its transformer"):
        Policy.from_pretrained(after_phase_1)
    tokenizer, dataset = Tokenizer.from_pretrained(after_phase_1), load(root)
    rows = np.array([[rows[n] for n in range(0, 30, 3)] for rows in dataset.episodes.values()])
    chunks, state = dataset.actions[rows[..., None] + np.arange(tokenizer.chunk_size)], dataset.state[rows]
    codes = tokenizer.encode(chunks, state)
    assert (codes.shape, tokenizer.action_names) == ((*rows.shape, tokenizer.n_layers), arm.JOINTS)
    assert len(np.unique(codes)) > 5
    assert np.abs(tokenizer.decode(codes, state) - chunks).mean() < 0.3 * np.abs(state[..., None, :3] - chunks).mean()
    assert (Tokenizer.from_pretrained(run).encode(chunks[2, 3], state[2, 3]) == codes[2, 3]).all()
    for wrong, message in (
        (lambda: tokenizer.encode(chunks), "Pass its state"),
        (lambda: tokenizer.encode(chunks[..., :2], state), "must end in"),
        (lambda: tokenizer.decode(codes, state[:, 0]), "one for each chunk"),
        (lambda: tokenizer.decode([-1], state[0, 0]), "whole numbers from 0 to 23"),
    ):
        with pytest.raises(ValueError, match=message):
            wrong()


@pytest.mark.slow
def test_a_datasets_chunks_the_codebook_and_each_plan_can_be_studied(reaching):
    root, run = reaching
    tokenizer, dataset = Tokenizer.from_pretrained(run), load(root)
    chunks = vqtrain.load_chunks(run, dataset={"root": root})
    assert len(chunks.actions) == 30 * (38 - tokenizer.chunk_size + 1)
    start = dataset.episodes[chunks.episodes[100]][chunks.timesteps[100]]
    np.testing.assert_array_equal(chunks.actions[100], dataset.actions[start : start + tokenizer.chunk_size])
    np.testing.assert_array_equal(chunks.states[100], dataset.state[start])
    assert tokenizer.codebook.shape == (tokenizer.n_layers, tokenizer.n_codes, 32)

    policy = Policy.from_pretrained(run, "cpu", temperature=0)
    assert policy.plan is None
    state = chunks.states[0]
    policy.select_action({arm.STATE: state[:3], arm.GOAL: state[3:]})
    plan = policy.plan
    assert plan.codes.tolist() == plan.probabilities.argmax(axis=-1).tolist()
    np.testing.assert_allclose(plan.probabilities.sum(axis=-1), 1, rtol=1e-5)
    np.testing.assert_allclose(tokenizer.decode(plan.codes, state) + plan.offsets, plan.chunk, atol=1e-4)
    assert np.abs(plan.offsets).max() > 1e-2


DECLARING = """
import torch, vqtrain

@vqtrain.register_encoder("pooled")
class Quadrants(vqtrain.Encoder):
    width, n_tokens, input_size, rate_factor = 12, 4, vqtrain.InputSize(largest=24), 0.0

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def encode(self, pixels):
        return self.gain * torch.nn.functional.adaptive_avg_pool2d(pixels, 2).movedim(1, -1).flatten(1)
"""


@pytest.mark.slow
def test_an_encoder_declares_its_input_size_its_tokens_and_its_rate(cli, toy, forget):
    Path("my_encoders.py").write_text(DECLARING)
    printed = cli(*tiny(toy, "run"), DISCOVER, "--policy.vision_backbone=pooled", "--policy.token_layout=per_input")
    assert "resized to 16x24" in printed
    assert weights("run")["model:tokens.cameras.0.weight"].shape == (12, 3)
    assert weights("run")["model:cameras.0.gain"] == 1
