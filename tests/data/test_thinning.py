"""Frames that are left out of the cache, and frames that FFmpeg shrinks."""

from dataclasses import replace

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.assembly import Request, load_dataset
from vqtrain.data.frames import thinning
from vqtrain.learning.feature_cache.features import CachedFeatures
from vqtrain.pixels import resize

from support import CAMERA, assert_same_weights, encoded, frame_numbers, frames_of, tiny, write_dataset

LENGTHS = [23, 18, 21, 17, 24]


@pytest.fixture
def thins_short_data(monkeypatch):
    monkeypatch.setattr(thinning, "_FEWEST_IN_ALL", 1)
    monkeypatch.setattr(thinning, "_FEWEST_IN_AN_EPISODE", 1)


@pytest.mark.parametrize(
    ("fps", "lengths", "stride"),
    [(30, [600] * 50, 4), (29.97, [600] * 50, 4), (10, [600] * 50, 1), (30, [600] * 5, 1), (80, [60] * 500, 1)],
)
def test_only_long_fast_recordings_are_thinned(fps, lengths, stride):
    assert thinning.frame_stride(fps, lengths) == stride


@pytest.mark.slow
@pytest.mark.usefixtures("thins_short_data")
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    "stored",
    [
        {"codec": "libsvtav1", "g": "2", "cameras": {CAMERA: (64, 64)}},
        {"g": "2", "bf": "0"},
        {"g": "9", "bf": "3", "x264-params": "open-gop=1:b-adapt=0"},
        {"g": "3", "bf": "2", "suffix": "avi"},
        {"codec": "mjpeg", "suffix": "avi"},
        {"cell": encoded},
    ],
)
def test_each_timestep_uses_the_nearest_image_that_is_kept(tmp_path, version, stored):
    request = Request(
        DatasetConfig(write_dataset(tmp_path / "d", LENGTHS, version, fps=30, **stored)), PolicyConfig(), {}
    )
    thin = load_dataset(replace(request, thins_images=True))
    rows, shown = np.arange(sum(LENGTHS)), np.array(frame_numbers(frames_of(thin)[0]))
    kept = sorted({row for own in thin.episodes.values() for row in (*own[::4], own[-1])})
    assert thin.with_own_images(rows).tolist() == shown[kept].tolist() == kept
    assert np.abs(shown - rows).max() == 2
    assert (thin.episode_indices(shown) == thin.episode_indices(rows)).all()
    whole = load_dataset(request)
    assert frame_numbers(frames_of(whole)[0]) == rows.tolist()
    assert (thin.fingerprint, thin.frames.n_bytes / len(kept)) == (whole.fingerprint, whole.frames.n_bytes / len(rows))


@pytest.mark.slow
@pytest.mark.usefixtures("thins_short_data")
def test_a_run_learns_only_from_timesteps_with_their_own_images(cli, tmp_path, monkeypatch):
    root, seen, encode = write_dataset(tmp_path / "data", LENGTHS, fps=30), [], CachedFeatures._encode

    def watched(features, keys):
        rows = np.array([key.timestep for key in keys])
        recorded = features.dataset.cut_from[1][rows] if features.dataset.cut_from else rows
        seen.append(frame_numbers(features.dataset.images_at(rows)[0]) == recorded.tolist())
        return encode(features, keys)

    monkeypatch.setattr(CachedFeatures, "_encode", watched)
    assert "one image in 4 is kept" in cli(*tiny(root, "run"), "--save_freq=5")
    assert set(seen) == {True}
    cli("--resume=true", "--checkpoint_path=run/checkpoints/000005", "--output_dir=branch")
    assert_same_weights("run", "branch")
    assert "is kept" not in cli(*tiny(root, "history"), "--policy.token_layout=per_input", "--policy.n_obs_steps=2")


@pytest.mark.slow
@pytest.mark.parametrize("stored", [{}, {"codec": "mjpeg"}, {"colorspace": "bt709"}])
def test_training_and_the_robot_see_the_same_pixels_to_a_few_levels(tmp_path, stored):
    """The augmentation's faintest change, its noise, reaches three levels. Small objects keep their colours."""
    blobs = F.interpolate(
        torch.rand(6, 3, 24, 32, generator=torch.Generator().manual_seed(0)), (480, 640), mode="bilinear"
    )
    frames = (255 * blobs).byte().permute(0, 2, 3, 1).contiguous().numpy()
    frames[:, 200:210, 300:310] = 255, 0, 0
    root = write_dataset(
        tmp_path / "data", [6], cameras={CAMERA: (480, 640)}, draw=lambda key, row: frames[row], **stored
    )
    cached = frames_of(load_dataset(Request(DatasetConfig(root), PolicyConfig(), {})))[0]
    with av.open(next(root.rglob("*.mp4"))) as video:
        whole = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    differences = np.abs(cached.astype(int) - resize(torch.from_numpy(whole), (144, 192)).numpy())
    assert differences.mean() < 2
    # The two spread a video's coarse colours differently, which shows at a sharp, saturated edge alone.
    assert np.quantile(differences, 0.999) < 10
    assert differences[:, 61, 91].max() < 16
