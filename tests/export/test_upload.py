import numpy as np
import pytest
import yaml

from vqtrain import Policy

import support
from support import CAMERA, saved
from support.hub import WRITE_TOKEN

PUSH = ["--policy.push_to_hub=true", "--policy.repo_id=lab/policy"]


def tiny(*arguments, **options):
    """This Hub has no pretrained weights."""
    return [*support.tiny(*arguments, **options), "--policy.vision_backbone=small"]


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


def test_a_failed_upload_does_not_fail_the_run_and_a_resume_retries_it(cli, hub, toy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    hub.refuses_uploads = True
    assert "upload to lab/policy failed" in cli(*tiny(toy, "run"), *PUSH)
    hub.refuses_uploads = False
    cli("--resume=true", "--output_dir=run")
    assert "model.safetensors" in hub.repositories["lab/policy"]


@pytest.mark.parametrize(("flags", "is_private"), [([], True), (["--policy.private=false"], False)])
def test_an_upload_is_private_by_default_and_holds_no_local_path(
    cli, hub, toy, monkeypatch, tmp_path, flags, is_private
):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    cli(*tiny(toy, "first", steps=2))
    cli(*tiny(toy, "run", steps=2), f"--policy.path={tmp_path / 'first'}", *PUSH, *flags)
    assert (hub.created.get("private") or hub.created.get("visibility") == "private") == is_private
    for content in hub.repositories["lab/policy"].values():
        assert str(toy.parents[1]).encode() not in content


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
