import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from vqtrain import Policy
from vqtrain.config.policy import PolicyConfig
from vqtrain.errors import RunError, UsageError
from vqtrain.observation import Observation
from vqtrain.policy.backbones import make_backbone
from vqtrain.policy.weights import load_model
from vqtrain.runtime.runner import Options

from support import (
    CAMERA,
    DEVICE,
    encoded,
    finish,
    frames_of,
    load,
    make_model,
    raw_observation,
    tiny,
    weights,
    write_dataset,
)


def act(model, observations, seed=0):
    policy = Policy(model.eval(), Options(force=True))
    policy.reset(seed=seed)
    return np.stack([np.asarray(policy.select_action(observation)) for observation in observations])


@pytest.mark.parametrize("layout", ["per_step", "per_input"])
@pytest.mark.parametrize(("n_skipped", "n_action_steps"), [(0, 1), (0, 4), (1, 2)])
def test_it_replans_from_the_last_n_observations(layout, n_skipped, n_action_steps):
    execution = {"n_skipped_actions": n_skipped, "n_action_steps": n_action_steps, "bet_softmax_temperature": 0}
    model = make_model(token_layout=layout, n_obs_steps=3, blend_chunks=False, **execution)
    seen = [raw_observation(model, seed) for seed in range(9)]
    actions = act(model, seen)
    for step in range(0, 9, n_action_steps):
        window = {
            key: torch.tensor(np.stack([seen[max(0, t)][key] for t in range(step - 2, step + 1)]))[None]
            for key in seen[0]
        }
        frames = [window[key][:, -model.config.n_frames :] for key in ("camera0", "camera1")]
        chunk = model.predict_chunk(
            Observation(torch.cat([window["state0"], window["state1"]], -1), frames), torch.rand(1, 3, 5)
        )[0]
        executed = actions[step : step + n_action_steps]
        np.testing.assert_allclose(executed, chunk[n_skipped:][: len(executed)].detach(), atol=1e-5)


@pytest.mark.parametrize(
    "form",
    [
        torch.from_numpy,
        lambda frame: frame.transpose(2, 0, 1),
        lambda frame: torch.from_numpy(frame).permute(2, 0, 1) / 255,
        lambda frame: np.dstack([frame, frame[..., 0]]),
        lambda frame: frame[..., ::-1].copy()[..., ::-1],
        np.ndarray.tolist,
    ],
)
def test_images_may_come_in_any_usual_form(form):
    model = make_model()
    plain = raw_observation(model)
    np.testing.assert_array_equal(act(model, [plain | {"camera0": form(plain["camera0"])}]), act(model, [plain]))


@pytest.mark.slow
def test_a_batch_acts_as_its_elements_do_and_seeds_repeat():
    model = make_model(bet_softmax_temperature=5)
    batch = raw_observation(model, batch=(3,))
    together = act(model, [batch] * 6, seed=7)
    for index in range(3):
        alone = act(model, [{key: value[index] for key, value in batch.items()}] * 6, seed=7 + index)
        np.testing.assert_allclose(together[:, index], alone, atol=1e-5)
    assert not np.allclose(together, act(model, [batch] * 6, seed=70))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: o.pop("state1"), r"lacks \['state1'\]"),
        (lambda o: o.update(state0=np.zeros(6)), r"shape \(6,\), not \(7,\)"),
        (lambda o: o["state1"].put(2, np.nan), r"NaN or infinity in state1\[2\]"),
        (lambda o: o.update(state0="up"), "array of numbers"),
        (lambda o: o.update(state0=np.zeros((2, 7))), "same size"),
        (lambda o: o.update(camera0=o["camera1"]), "recorded at 40x56"),
        (lambda o: o.update(camera0=o["camera0"].astype(float)), r"floats must be from 0 to 1"),
        (lambda o: o.update(camera0=o["camera0"] * np.nan), "camera0 cannot be used"),
    ],
)
def test_a_bad_observation_is_explained(change, message):
    model = make_model()
    observation = raw_observation(model)
    change(observation)
    with pytest.raises(UsageError, match=message):
        act(model, [observation])


def test_actions_are_finite_and_can_be_held_to_the_training_range():
    model = make_model(blend_chunks=False)
    model.targets.lowest.fill_(-0.01)
    model.targets.highest.fill_(0.02)
    seen = [raw_observation(model)] * 4
    np.testing.assert_array_equal(act(model, seen).clip(-0.0115, 0.0215), act(model, seen))
    model.offset_head.shared.bias.data.fill_(torch.nan)
    with pytest.raises(RunError, match="non-finite"):
        act(model, seen)


@pytest.mark.slow
def test_an_image_takes_the_same_path_on_the_robot_as_into_the_cache(cli, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(6, 150, 200, 3), dtype=np.uint8)
    root = write_dataset(
        tmp_path / "data", [6], cameras={CAMERA: (150, 200)}, cell=encoded, draw=lambda _, row: frames[row]
    )
    cli(*tiny(root, "run"))
    model, seen = load_model("run").to(DEVICE), []
    model.cameras[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0].cpu()))
    act(model, [{"observation.state": np.zeros(3), CAMERA: frames[4]}])
    assert seen[0].shape == (144, 192, 3)
    np.testing.assert_array_equal(seen[0], frames_of(load(root))[0][4])


@pytest.mark.slow
def test_a_robot_imports_no_trainer():
    heavy = "{'accelerate', 'av', 'pyarrow', 'matplotlib', 'gymnasium'}"
    program = f"import sys; from vqtrain import Policy; print({heavy} & set(sys.modules))"
    assert finish([sys.executable, "-c", program]).strip() == "set()"


@pytest.mark.slow
def test_pretrained_weights_come_from_a_file_or_the_flag_that_goes_without_is_named(cli, toy):
    flags = [*tiny(toy, "run", steps=2), "--policy.vision_backbone=resnet18", "--optimizer.type=adamw"]
    stored = make_backbone(PolicyConfig(vision_backbone="resnet18")).state_dict()
    save_file(stored | {"fc.bias": torch.zeros(3)}, "resnet.safetensors")
    for source in ("missing.safetensors", "nobody/nothing"):
        printed = cli(*flags, f"--policy.pretrained_backbone_weights={source}", status=2)
        assert "--policy.pretrained_backbone_weights=null" in printed
    from_file = "--policy.pretrained_backbone_weights=resnet.safetensors"
    assert "do not fit" in cli(*flags, from_file, "--policy.vision_backbone=resnet34", status=2)
    cli(*flags, from_file)
    assert torch.equal(
        weights("run", 1)["model:cameras.0.backbone.layer3.1.conv2.weight"], stored["layer3.1.conv2.weight"]
    )
