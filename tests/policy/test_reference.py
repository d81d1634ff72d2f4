"""Every output that LeRobot 0.6.1 computed from two checkpoints, within the reference's tolerances."""

import pytest
import torch
from safetensors.torch import load_file

from vqtrain import Policy
from vqtrain.learning.batch import Batch
from vqtrain.learning.losses import TokenizerLoss, TransformerLoss
from vqtrain.learning.method import add_loss_terms
from vqtrain.observation import Observation
from vqtrain.policy.heads import drawn_codes
from vqtrain.policy.weights import load_model

from support import load

pytestmark = pytest.mark.slow


@pytest.fixture(params=["batchnorm_parallel", "groupnorm_sequential"])
def folder(request, real_data):
    return real_data / "lerobot_checkpoints" / request.param


@pytest.fixture
def expected(folder):
    return load_file(folder / "expected.safetensors")


@pytest.fixture
def model(folder):
    return load_model(folder)


@pytest.fixture
def batch(expected):
    frames = expected["input/observation.image"].movedim(2, -1).contiguous()
    likeliest = torch.full_like(expected["code_logits"], 0.5)
    state, *actions = (expected[f"input/{name}"] for name in ("observation.state", "action", "action_is_pad"))
    return Batch(Observation(state, [frames]), *actions, {"code_noise": likeliest}, {}, [])


def assert_near(found, wanted, absolute=0.0, relative=0.0):
    torch.testing.assert_close(found.detach(), wanted, atol=absolute, rtol=relative)


def test_samples_are_read_as_lerobot_reads_them(real_data, model, expected, batch):
    windows = load(real_data / "pusht", model.config).windows(expected["rows"].numpy(), model.config)
    torch.testing.assert_close(
        [windows.observation[:2], *windows[1:]], [batch.observation[:2], *batch[1:3]], atol=0, rtol=0
    )


def test_forward_pass(model, expected, batch):
    cameras = model.encode_images(batch.observation.images)
    assert_near(cameras[0], expected["camera_features"], 2e-4)
    tokens = model.tokens(model.state(batch.observation.state), cameras)
    logits, codes, chunks, *_ = model.predict(
        tokens, model.tokens.query_positions, drawn_codes(batch.draws["code_noise"], 0.1)
    )
    assert_near(logits, expected["code_logits"], 2e-4)
    assert torch.equal(codes, expected["chosen_codes"])
    assert torch.equal(
        model.tokenizer.encode(model.targets(batch.actions, batch.observation.state)), expected["target_codes"]
    )
    assert_near(chunks, expected["predicted_chunks"], 5e-5)
    assert_near(model.predict_chunk(batch.observation, batch.draws["code_noise"][:, 0]), expected["action_chunk"], 1e-2)


def test_transformer_loss_and_gradients(model, expected, batch):
    add_loss_terms(model)
    loss, terms, _ = TransformerLoss(model)(batch)
    assert_near(loss, expected["loss"], relative=1e-5)
    assert_near(5 * terms["code_loss_1"] + 0.5 * terms["code_loss_2"], expected["code_loss"], relative=1e-5)
    assert_near(terms["offset_loss"], expected["offset_loss"], relative=1e-5)
    loss.backward()
    query = expected["grad/action_token"].flatten()
    assert_near(model.tokens.query.grad, query, 2e-5 * query.abs().max())
    first = expected["grad/first_conv"]
    assert (model.cameras[0].backbone.conv1.weight.grad - first).norm() < 5e-2 * first.norm()


def test_tokenizer_step(model, expected, batch):
    loss, terms, totals = TokenizerLoss(model)(batch)
    assert_near(loss, expected["tokenizer/loss"], relative=1e-5)
    assert_near(terms["reconstruction_loss"], expected["tokenizer/reconstruction_l1"], relative=1e-5)
    loss.backward()
    gradient = expected["tokenizer/grad_first_layer"]
    assert (model.tokenizer.encoder[0].weight.grad - gradient).norm() < 1e-5 * gradient.norm()
    quantizer = model.tokenizer.quantizer
    quantizer.update(**totals)
    assert_near(quantizer.codebooks, expected["tokenizer/codebooks_after"], 2e-6)
    assert_near(quantizer.running_counts, expected["tokenizer/counts_after"], relative=1e-5)


def test_rollout(folder, expected):
    policy = Policy.from_pretrained(folder, device="cpu", temperature=0, limit_range=False, limit_speed=False)
    for step, action in enumerate(expected["rollout/action"]):
        observation = {key: expected[f"rollout/{key}"][step] for key in ("observation.image", "observation.state")}
        assert_near(policy.select_action(observation), action, 1e-2)
