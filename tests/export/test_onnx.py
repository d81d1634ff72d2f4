import sys
from pathlib import Path

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.policy_io.native import SavedPolicy, write_policy

from support import PROJECT, arm, finish, make_model, raw_observation
from support.exports import onnx_policy

EXPORT = ["export", "--policy.path=policy", "--format=onnx", "--output_dir=out"]


def save(**settings):
    model = make_model(bet_softmax_temperature=1, **settings)
    model.targets.lowest.fill_(-9)
    model.targets.highest.fill_(0.3)
    write_policy(Path("policy"), SavedPolicy(model.config, model.features, model.state_dict()))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"image_size": 40, "states": (2, 6), "relative_states": {"state1": "state0"}},
        {"sizes": [(72, 96)]},
        {
            "token_layout": "per_input",
            "states": (),
            "anchors": (None,),
            "vision_backbone": "small",
            "use_group_norm": True,
            "n_cameras": 1,
        },
    ],
)
def test_the_control_loop_acts_as_the_policy_does(cli, settings):
    model = save(**settings)
    assert "from PyTorch's by at most" in cli(*EXPORT, "--policy.n_skipped_actions=1")
    assert sorted(path.name for path in Path("out").iterdir()) == ["onnx_policy", "policy.json", "policy.onnx"]
    assert str(PROJECT).encode() not in Path("out/policy.onnx").read_bytes()
    ours, exported = Policy.from_pretrained("policy", "cpu", n_skipped_actions=1), onnx_policy("out")
    assert exported.spec["output"]["shape"] == exported.session.get_outputs()[0].shape
    ours.reset(seed=3)
    exported.reset(seed=3)
    for step in range(9):
        observation = raw_observation(model, step)
        np.testing.assert_allclose(exported.select_action(observation), ours.select_action(observation), atol=1e-4)
    camera = model.features.cameras[0].key
    doubled = observation | {camera: observation[camera].repeat(2, axis=0).repeat(2, axis=1)}
    np.testing.assert_allclose(exported.predict_action_chunk(doubled), ours.predict_action_chunk(doubled), atol=1e-3)
    with pytest.raises(ValueError, match="floats must be from"):
        exported.select_action(observation | {camera: observation[camera].astype(float)})
    assert "not empty" in cli(*EXPORT, status=2)


def test_skipping_past_the_end_of_the_chunk_is_refused(cli):
    save(n_cameras=0)
    assert "(3) cannot exceed --policy.action_chunk_size (4)" in cli(*EXPORT, "--policy.n_skipped_actions=3", status=2)


@pytest.mark.slow
def test_a_graph_that_disagrees_is_not_left_behind(cli, monkeypatch):
    save(n_cameras=0)
    monkeypatch.setattr("onnxruntime.InferenceSession.run", lambda *arguments: [np.zeros((4, 3), "f4")])
    assert "differ from PyTorch's" in cli(*EXPORT, status=1)
    assert list(Path("out").iterdir()) == []


def test_a_missing_extra_is_named_with_its_command(cli, monkeypatch):
    save(n_cameras=0)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'vqtrain[onnx]'" in cli(*EXPORT, status=2)


ON_A_BARE_ROBOT = """
import sys
sys.modules.update(vqtrain=None, torch=None)
import numpy as np
from onnx_policy import OnnxPolicy

policy = OnnxPolicy(".")
policy.reset(seed=0)
seen = np.load("../seen.npz")
np.save("../actions.npy", [policy.select_action({key: seen[key][step] for key in seen}) for step in range(20)])
policy.select_action({key: seen[key][0] * np.nan for key in seen})
"""


@pytest.mark.slow
def test_the_folder_carries_its_loop_which_guards_and_refuses_as_the_policy_does(cli, reaching):
    printed = cli("export", f"--policy.path={reaching[1]}", "--format=onnx", "--output_dir=out")
    assert "10 fps" in printed
    assert "pan, lift, wrist" in printed
    goal, far_out = arm.goals(1, seed=1)[0], arm.HOME - 25
    states, actions = arm.drive(Policy.from_pretrained(reaching[1], "cpu"), goal, n_steps=20, start=far_out)
    np.savez("seen.npz", **{arm.STATE: states, arm.GOAL: goal + 0 * states})
    printed = finish([sys.executable, "-c", ON_A_BARE_ROBOT], status=1, cwd="out")
    np.testing.assert_allclose(np.load("actions.npy"), actions, atol=1e-2)
    assert "holds NaN or infinity in pan" in printed

    Path("out/policy.onnx").write_bytes(Path("out/policy.onnx").read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="is damaged"):
        onnx_policy("out")
