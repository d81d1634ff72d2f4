import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from vqtrain import Policy, TrainConfig
from vqtrain.export.upload import model_card

import support
from support import CAMERA, saved
from support.hub import WRITE_TOKEN

PUSH = ["--policy.push_to_hub=true", "--policy.repo_id=lab/policy"]


def tiny(*arguments, **options):
    """This Hub has no pretrained weights."""
    return [*support.tiny(*arguments, **options), "--policy.vision_backbone=small"]


@pytest.mark.slow
def test_an_uploaded_policy_has_a_card_and_loads_by_its_id(cli, hub, toy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    cli(*tiny(toy, "private"), "--policy.repo_id=lab/policy")
    assert hub.repositories == {}
    cli(*tiny(toy, "run"), *PUSH, "--policy.license=mit", "--policy.tags=['a: b']")
    _, header, card = hub.repositories["lab/policy"]["README.md"].decode().split("---\n", 2)
    assert (yaml.safe_load(header)["license"], yaml.safe_load(header)["tags"][-1]) == ("mit", "a: b")
    assert all(text in card for text in (CAMERA, "held_out_error", "gpt_n_layer", "from_pretrained('lab/policy')"))
    observation = {"observation.state": np.ones(3), CAMERA: np.zeros((32, 48, 3), np.uint8)}
    actions = [
        Policy.from_pretrained(name, "cpu", temperature=0, force=True).select_action(observation)
        for name in ("run", "lab/policy")
    ]
    np.testing.assert_array_equal(*actions)


@pytest.mark.parametrize(
    ("token", "flag", "message"),
    [
        ("", "--seed=0", "needs a Hub token"),
        ("wrong", "--seed=0", "did not confirm"),
        (WRITE_TOKEN, "--policy.repo_id=other/x", "cannot write"),
    ],
)
def test_credentials_are_checked_before_step_1(cli, hub, toy, monkeypatch, token, flag, message):
    monkeypatch.setenv("HF_TOKEN", token)
    assert message in cli(*tiny(toy, "run"), *PUSH, flag, status=2)
    assert saved("run") == []


@pytest.mark.slow
def test_a_failed_upload_does_not_fail_the_run_and_a_resume_retries_it(cli, hub, toy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    hub.refuses_uploads = True
    assert "upload to lab/policy failed" in cli(*tiny(toy, "run"), *PUSH)
    hub.refuses_uploads = False
    cli("--resume=true", "--output_dir=run")
    assert "model.safetensors" in hub.repositories["lab/policy"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "is_private"), [([], True), (["--policy.private=false"], False)])
def test_an_upload_is_private_by_default_and_holds_no_local_path(
    cli, hub, toy, monkeypatch, tmp_path, flags, is_private
):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    cli(*tiny(toy, "first", steps=2))
    cli(
        *tiny(toy, "run", steps=2),
        f"--policy.path={tmp_path / 'first'}",
        *PUSH,
        *flags,
        f"--env.kwargs={{scenes: [{toy}]}}",
    )
    assert (hub.created.get("private") or hub.created.get("visibility") == "private") == is_private
    for content in hub.repositories["lab/policy"].values():
        assert str(toy.parents[1]).encode() not in content


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "permission", "status"),
    [("lab", "repo.write", 0), ("lab", "repo.content.read", 2), ("x", "repo.write", 2)],
)
def test_a_fine_grained_token_must_write_to_this_repository(cli, hub, toy, monkeypatch, owner, permission, status):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    scope = {"entity": {"type": "user", "name": owner}, "permissions": [permission]}
    hub.token = {"role": "fineGrained", "fineGrained": {"scoped": [scope]}}
    printed = cli(*tiny(toy, "run", steps=2), *PUSH, status=status)
    assert ("can only read" in printed, not saved("run")) == (bool(status),) * 2


@pytest.mark.slow
def test_a_private_upload_to_a_public_repository_is_refused_before_step_1(cli, hub, toy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    hub.repositories["lab/policy"] = {}
    assert "--policy.private=false" in cli(*tiny(toy, "run", steps=2), *PUSH, status=2)
    assert (saved("run"), hub.repositories["lab/policy"]) == ([], {})
    cli(*tiny(toy, "run", steps=2), *PUSH, "--policy.private=false")
    assert "model.safetensors" in hub.repositories["lab/policy"]


@pytest.mark.slow
def test_no_run_takes_an_upload_over_from_another(cli, hub, toy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    cli(*tiny(toy, "first", steps=2), *PUSH)
    hub.repositories["lab/policy"] = {}
    lerobots = {"use_policy_training_preset": True, "policy": {"push_to_hub": True, "repo_id": "lab/policy"}}
    Path("lerobot.json").write_text(json.dumps(lerobots | {"wandb": {"enable": True}}))
    cli("--config_path=first/train_config.json", "--output_dir=again")
    cli("--resume=true", "--checkpoint_path=first/checkpoints/last", "--output_dir=branch", "--steps=3")
    assert "--wandb.enable" in cli("--config_path=lerobot.json", *tiny(toy, "trial", steps=2))
    assert hub.repositories["lab/policy"] == {}


@pytest.mark.slow
@pytest.mark.parametrize(("backbone", "has_terms"), [("frozen", True), ("small", False)])
def test_the_card_gives_imagenets_terms_and_only_its_own_weights_scores(cli, toy, backbone, has_terms):
    cli(*support.tiny(toy, "run", steps=2), f"--policy.vision_backbone={backbone}")
    config, folder = TrainConfig.load("run/train_config.json"), Path("run/checkpoints/last/pretrained_model")
    card = model_card(folder, config.policy, config.dataset, 2, [{"step": 1, "success_rate": 1.0}])
    assert ("non-commercial" in card, "success_rate" in card) == (has_terms, False)
