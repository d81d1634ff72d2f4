"""Mounts, the usual scene, and the augmentations that depend on them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from vqtrain.data.scenery import find_scenes
from vqtrain.learning.augmentation import Augmentation

from support import encoded, frame_numbers, load, split_of, tiny, write_dataset
from support.table import BLUE, FRONT, RED, WRIST, write_table


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table") / "data", n_episodes=12, cameras=(FRONT, WRIST))


def mounts(printed):
    words = {"is fixed": "fixed", "moves with the robot": "moving"}
    return {key: words[said] for key, said in re.findall(r"^  camera +(\S+):.*; the camera (.*)", printed, re.M)}


@pytest.mark.slow
def test_each_mount_is_found_shown_and_stored(cli, table):
    assert mounts(cli(*tiny(table, "run", steps=2))) == {FRONT: "fixed", WRIST: "moving"}
    saved = json.loads(Path("run/checkpoints/last/pretrained_model/config.json").read_text())
    assert [camera["mount"] for camera in saved["features"]["cameras"]] == ["fixed", "moving"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        (f"{{{FRONT}: false}}", ["moving", "moving"]),
        (f"{{{WRIST}: true}}", ["fixed", "fixed"]),
        ("false", ["moving"] * 2),
    ],
)
def test_a_flag_overrides_one_mount_or_all(cli, table, flag, expected):
    assert list(mounts(cli("check", f"--dataset.root={table}", f"--policy.fixed_cameras={flag}")).values()) == expected


@pytest.mark.slow
def test_a_fine_tune_keeps_the_mounts_whatever_its_few_episodes_show(cli, table, tmp_path):
    cli(*tiny(table, "run", steps=2))
    resting = write_table(tmp_path / "data", n_episodes=2, cameras=(FRONT, "observation.images.other"))
    flags = ["--policy.path=run", f"--dataset.root={resting}", f"--rename_map={{observation.images.other: {WRIST}}}"]
    assert mounts(cli("check", *flags))[WRIST] == "moving"


def test_a_camera_over_a_bare_table_is_fixed(tmp_path):
    def draw(key, row):
        frame = np.full((48, 64, 3), 120, np.uint8)
        frame[20:26, 4 * row : 4 * row + 6] = RED
        return frame

    assert (
        load(write_dataset(tmp_path / "data", [12], cameras={FRONT: (48, 64)}, draw=draw)).cameras[0].mount == "fixed"
    )


def test_check_reports_data_in_which_every_episode_has_a_damaged_frame(cli, tmp_path):
    def cell(frame):
        return encoded(frame)[: 60 if frame_numbers(frame[None])[0] in (2, 8) else None]

    root = write_dataset(tmp_path / "data", [6, 6], cell=cell)
    assert "damaged" in cli("check", f"--dataset.root={root}", status=2)


@pytest.mark.slow
def test_a_mount_for_an_unknown_camera_is_refused(cli, table):
    printed = cli(*tiny(table, "run"), "--policy.fixed_cameras={wrist: false}", status=2)
    assert f"names wrist, but the cameras are: {FRONT}, {WRIST}" in printed


@pytest.mark.slow
def test_a_goal_has_the_mount_of_its_camera(cli, table):
    assert mounts(cli("check", f"--dataset.root={table}", f"--policy.goal_keys=[{WRIST}]"))[f"goal.{WRIST}"] == "moving"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mount"), [("cr5_v21", "moving"), ("pusht", "fixed")])
def test_real_cameras(real_data, name, mount):
    assert load(real_data / name, episodes=[0, 1]).cameras[0].mount == mount


@pytest.mark.slow
@pytest.mark.parametrize("colour", [RED, BLUE])
def test_objects_keep_their_colour_while_the_table_changes(table, colour):
    dataset = load(table)
    scene, frame = find_scenes(split_of(dataset, 0))[0], dataset.images_at(np.array(0))[0]
    is_block = torch.from_numpy(np.abs(frame - np.array(colour)).max(axis=-1) < 20)
    how = Augmentation(objects=True, paint=True)
    views = torch.stack([how(frame, dataset.cameras[0], scene, np.random.default_rng(seed)) for seed in range(30)])
    changes = (views.float() - torch.from_numpy(frame)).abs().amax(dim=-1)
    assert is_block.sum() > 20
    assert changes[:, is_block].max() == 0
    assert (changes.amax(dim=0) > 40).float().mean() > 0.9


@pytest.mark.slow
def test_light_never_turns_red_into_blue(table):
    dataset = load(table)
    scene, frame = find_scenes(split_of(dataset, 0))[0], np.full((48, 64, 3), RED, np.uint8)
    how = Augmentation(light=True)
    views = torch.stack([how(frame, dataset.cameras[0], scene, np.random.default_rng(seed)) for seed in range(50)])
    assert (views.argmax(dim=-1) == 0).all()
    assert views[..., 0].float().mean(dim=(1, 2)).std() > 20
