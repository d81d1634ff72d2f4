import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vqtrain.learning.losses import TokenizerLoss, TransformerLoss
from vqtrain.policy.encoder import Draws, crop_each
from vqtrain.policy.heads import drawn_codes
from vqtrain.policy.normalization import Scaler
from vqtrain.policy.tokenizer import ResidualQuantizer
from vqtrain.policy.vision import cell_positions, spatial_softmax

from support import DEVICE, make_batch, make_model

LAYOUTS = ["per_step", "per_input"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "inputs",
    [{}, {"vision_backbone": "small"}, {"n_cameras": 0}, {"states": (), "anchors": (None,) * 3}, {"vqvae_n_layers": 1}],
)
def test_every_input_reaches_the_loss_and_nothing_changes_in_forward(layout, inputs):
    model = make_model(token_layout=layout, use_group_norm=True, **inputs).to(DEVICE)
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), make_batch(model))
    before = copy.deepcopy(model.state_dict())
    TransformerLoss(model)(batch).loss.backward()
    learned = {name: parameter for name, parameter in model.named_parameters() if ".trunk." not in name}
    assert {name.split(".")[0] for name, parameter in learned.items() if parameter.grad is None} == {"tokenizer"}
    assert all(encoder.keypoints.weight.grad.any() for encoder in model.cameras)
    TokenizerLoss(model)(batch).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in learned.values())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_planning_equals_the_newest_query_of_training(layout):
    model = make_model(token_layout=layout, n_obs_steps=3).eval()
    batch, newest = make_batch(model), model.config.n_frames - 1
    cameras = model.camera_features(model.encode_images(batch.observation.images), None)
    tokens = model.tokens(model.state(batch.observation.state), cameras)
    chunks = model.predict(
        tokens,
        model.tokens.query_positions,
        drawn_codes(batch.draws["code_noise"], model.config.bet_softmax_temperature),
    )[2]
    planned = model.predict_chunk(batch.observation, batch.draws["code_noise"][:, newest])
    torch.testing.assert_close(planned, model.targets.to_actions(chunks[:, newest], batch.observation.state[:, -1]))


def test_each_chunk_is_relative_to_the_state_at_its_start_or_the_newest():
    model = make_model(token_layout="per_input", n_obs_steps=3, n_action_pred_token=3)
    batch = make_batch(model)
    chunks = model.targets.unscaled(batch.actions, batch.observation.state)
    for query in range(5):
        state = batch.observation.state[:, min(query, 2)]
        anchor = torch.stack([state[:, 5], 0 * state[:, 0], state[:, 0]], dim=-1)
        assert torch.equal(chunks[:, query], batch.actions[:, query : query + 4] - anchor[:, None])


def test_relative_states_are_measured_from_the_named_vector():
    model = make_model(states=(2, 4), anchors=(None,), relative_states={"state1": "state0"})
    assert model.state.with_differences(torch.tensor([1.0, 2, 10, 20, 30, 40])).tolist()[6:] == [9, 18, 29, 38]


@pytest.mark.parametrize("masked", [True, False])
def test_padding_is_left_out_of_the_loss_when_asked(masked):
    model = make_model(n_cameras=0, mask_padding=masked).eval()
    batch = make_batch(model)
    batch.is_padding[:, -1] = True
    other = batch._replace(actions=batch.actions + 9 * batch.is_padding[..., None])
    errors = [TransformerLoss(model)(sample).means["offset_loss"] for sample in (batch, other)]
    assert torch.equal(*errors) == masked


def test_spatial_softmax_gives_x_along_the_width():
    maps = torch.zeros(1, 2, 3, 5)
    maps[0, 0, 0, 3] = maps[0, 1, 1, 0] = 100
    assert spatial_softmax(maps, cell_positions(*maps.shape[2:])).tolist() == [[0.5, -1, -1, 0]]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), min_size=1, max_size=4))
def test_each_sample_has_its_own_crop_for_all_its_steps(corners):
    frames = torch.randint(256, (len(corners), 2, 8, 13, 3), dtype=torch.uint8)
    for crop, stack, (top, left) in zip(crop_each(frames, torch.tensor(corners), 5, 7), frames, corners, strict=True):
        assert torch.equal(crop, stack[:, top : top + 5, left : left + 7])


def test_codes_are_drawn_from_the_tempered_softmax():
    torch.manual_seed(0)
    logits = torch.tensor([0.0, 0.4, -0.5])
    codes = drawn_codes(torch.rand(50_000, 1, 3), 0.5)(logits, 0)
    torch.testing.assert_close(codes.bincount() / 50_000, (logits / 0.5).softmax(0), atol=0.01, rtol=0)


@given(st.sampled_from(["MIN_MAX", "MEAN_STD"]), st.floats(-1e3, 1e3, width=32), st.floats(0.5, 1e3))
def test_scaling_round_trips_and_a_still_joint_is_ignored(scaling, rest, amplitude):
    values = torch.stack([amplitude * torch.linspace(-1, 2, 9), torch.full((9,), rest)], dim=1)
    scaler = Scaler(2, scaling)
    scaler.fit(values)
    torch.testing.assert_close(scaler.undo(scaler(values)), values, atol=1e-3, rtol=1e-4)
    assert torch.equal(scaler(values + torch.tensor([0, 0.01])), scaler(values))


def test_a_joint_that_barely_moved_cannot_blow_up():
    model = make_model(n_cameras=0, states=(1,), anchors=(None,))
    model.state.scaler.fit(torch.tensor([[0.0], [1e-4]]))
    model.state.movement_scaler.fit(torch.tensor([[0.0], [1e-4]]))
    seen = model.state(torch.tensor([[[0.0], [value]] for value in (1e-4, 1.0, -1.0)]))[:, -1]
    torch.testing.assert_close(seen, torch.tensor([[1.0, 1], [10, 10], [-10, -10]]))


def test_unused_codes_alone_are_revived_from_the_data():
    quantizer = ResidualQuantizer(n_layers=2, n_codes=3, width=4)
    first, second = torch.randn(2, 2, 3, 4)
    quantizer.revive(first)
    assert torch.equal(quantizer.codebooks[0], first[0])
    for _ in range(30):
        quantizer.update(*quantizer(first[0, :2])[2:])
    assert quantizer.in_use()[0].tolist() == [True, True, False]
    quantizer.revive(second)
    torch.testing.assert_close(quantizer.codebooks[0], torch.cat([first[0, :2], second[0, 2:]]), atol=1e-3, rtol=0)


def test_the_quantizer_stays_in_float32_under_autocast():
    quantizer, latents = make_model().tokenizer.quantizer, torch.randn(500, 6)
    with torch.autocast("cpu", torch.bfloat16):
        cast = quantizer(latents)
    assert all(torch.equal(a, b) for a, b in zip(cast, quantizer(latents), strict=True))


class OneDeviceOnly(TorchDispatchMode):
    """Stricter than `meta` itself, which lets CPU scalars through."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        assert len(devices) <= 1, f"{operation} mixes {devices}"
        return operation(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts", [{"token_layout": "per_step"}, {"token_layout": "per_input"}, {"has_waypoints": True}]
)
def test_no_tensor_strays_to_the_cpu(parts):
    model = make_model(**parts, states=(2, 6), relative_states={"state1": "state0"})
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), make_batch(model))
    quantizer = model.to("meta").tokenizer.quantizer
    with OneDeviceOnly():
        quantizer.revive(torch.empty_like(quantizer.codebooks))
        losses = TokenizerLoss(model)(batch)
        losses.loss.backward()
        quantizer.update(**losses.totals)
        TransformerLoss(model)(batch).loss.backward()
        model.predict_chunk(batch.observation, batch.draws["code_noise"][:, 0])
        with pytest.raises(AssertionError, match="mixes"):
            quantizer.running_counts * torch.tensor(True)
    assert {buffer.device.type for buffer in model.buffers()} == {"meta"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "has_waypoints"), [(TokenizerLoss, False), (TransformerLoss, False), (TransformerLoss, True)]
)
def test_a_loss_compiles_as_one_graph(loss, has_waypoints):
    model = make_model(use_group_norm=True, has_waypoints=has_waypoints).eval()
    batch = make_batch(model)
    compiled = torch.compile(loss(model), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(batch).loss, loss(model)(batch).loss)


@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_fixed_cameras_keypoints_stay_where_they_are_in_the_image(is_fixed):
    encoder = make_model(vision_backbone="small", fixed_cameras=is_fixed, crop_shape=(24, 32)).cameras[0].eval()
    # Each keypoint finds the one bright cell.
    encoder.backbone.forward = lambda pixels: torch.nn.functional.avg_pool2d(pixels, 8).mean(1, keepdim=True)
    encoder.keypoints.forward = lambda maps: 10 * maps.expand(-1, 4, -1, -1)
    frames = torch.zeros(3, 1, 40, 56, 3, dtype=torch.uint8)
    frames[:, :, 16:24, 20:28] = 255
    shifted = encoder(frames, Draws(corners=torch.tensor([[0, 12], [8, 4], [16, 20]])))
    assert [torch.allclose(points, encoder(frames)[0], atol=1e-4) for points in shifted] == [is_fixed] * 3


def test_movement_is_scaled_by_its_own_size_wherever_the_joint_is():
    state_input = make_model(n_cameras=0, states=(1,), anchors=(0,)).state
    state_input.movement_scaler.fit(torch.tensor([[0.01], [-0.01]]))
    windows = torch.tensor([[[0.0], [0.02]], [[3.0], [2.99]], [[0.0], [5.0]]])
    expected = torch.tensor([[0.0, 2], [0, -1], [0, 10]])
    torch.testing.assert_close(state_input(windows)[..., -1], expected, atol=1e-3, rtol=0)


def test_a_lone_token_gives_what_it_would_as_the_first_of_two():
    transformer, tokens, first = make_model().transformer.eval(), torch.randn(6, 2, 12), torch.tensor([0])
    torch.testing.assert_close(transformer(tokens[:, :1], first), transformer(tokens, first))
