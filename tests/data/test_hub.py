import shutil
from pathlib import Path

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.errors import UsageError

from support import CAMERA, frame_numbers, frames_of, load, tiny, write_dataset

OTHER = "observation.images.side"


@pytest.fixture
def published(hub, tmp_path):
    root = write_dataset(tmp_path / "data", version="v2.1", cameras={CAMERA: (32, 48), OTHER: (16, 16)})
    hub.publish("lab/task", root)
    hub.revisions = ["v2.1"]
    return root


def test_only_the_needed_files_are_fetched_from_the_formats_tag(hub, published):
    dataset = load(None, repo_id="lab/task", episodes=[1], camera_keys=[CAMERA])
    assert frame_numbers(frames_of(dataset)[0]) == list(range(6, 14))
    assert sorted(hub.downloaded) == [
        "data/chunk-000/episode_000001.parquet",
        "meta/episodes.jsonl",
        "meta/info.json",
        f"videos/chunk-000/{CAMERA}/episode_000001.mp4",
    ]


@pytest.mark.slow
def test_offline_what_is_cached_works_and_nothing_else_is_silently_dropped(hub, published, monkeypatch):
    online = load(None, repo_id="lab/task", camera_keys=[CAMERA])
    hub.close()
    np.testing.assert_array_equal(
        frames_of(load(None, repo_id="lab/task", camera_keys=[CAMERA]))[0], frames_of(online)[0]
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match=rf"{OTHER}.*unreachable"):
        load(None, repo_id="lab/task")


@pytest.mark.slow
def test_lerobots_own_copy_or_a_folder_needs_no_network(cli, hub, published, tmp_path, monkeypatch):
    hub.close()
    cli(*tiny(published, "run"), "--dataset.repo_id=lab/task", "--policy.vision_backbone=small")
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
    write_dataset(tmp_path / "lerobot/lab/task", [5])
    assert len(load(None, repo_id="lab/task").actions) == 5


def test_each_failure_has_its_own_words(cli, hub, published):
    assert "not found on the Hub" in cli("--dataset.repo_id=lab/other", status=2)
    assert "no such revision" in cli("--dataset.repo_id=lab/task", "--dataset.revision=v9", status=2)
    hub.gated.append("lab/task")
    assert "is gated" in cli("--dataset.repo_id=lab/task", status=2)
    hub.close()
    assert "unreachable" in cli("--dataset.repo_id=lab/new", status=2)


def test_a_local_copy_of_the_metadata_alone_does_not_hide_the_hubs(hub, toy, tmp_path, monkeypatch):
    hub.publish("lab/toy", toy)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
    shutil.copytree(toy / "meta", tmp_path / "lerobot/lab/toy/meta")
    assert len(load(None, repo_id="lab/toy").episodes) == 5


def test_a_limited_rate_says_to_wait_or_log_in(hub, cli):
    assert "Wait a few minutes" in cli("check", "--dataset.repo_id=lab/busy", status=2)


@pytest.mark.slow
def test_a_policys_nested_checkpoints_are_not_fetched(hub, cli, toy):
    cli(*tiny(toy, "run"), "--policy.vision_backbone=small")
    hub.publish("lab/policy", Path("run/checkpoints/last/pretrained_model"))
    hub.repositories["lab/policy"]["checkpoints/000100/pretrained_model/model.safetensors"] = b"large"
    Policy.from_pretrained("lab/policy")
    assert sorted(hub.downloaded) == ["checksums.json", "config.json", "model.safetensors", "train_config.json"]
