"""HDF5, zarr and plain tables."""

import json
import re
import shutil
import sys

import datasets
import h5py
import numpy as np
import pytest
import zarr

from vqtrain import Policy, TrainConfig, check_dataset, train
from vqtrain.config.commands import DatasetConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.assembly import Request, load_dataset
from vqtrain.errors import UsageError

from support import (
    SMALL_MODEL,
    archives,
    assert_same_weights,
    frame_numbers,
    frames_of,
    load,
    split_of,
    tiny,
    write_dataset,
)
from support.archives import LENGTHS, hugging_face, write_act, write_robomimic, write_zarr

N_ROWS = sum(LENGTHS)
FORMATS = {
    "robomimic": lambda root: write_robomimic(root / "demo.hdf5", rate=10),
    "LIBERO": lambda root: write_robomimic(root / "a_demo.hdf5", ("joint_states", "agentview_rgb"), "go", 10).parent,
    "ACT": write_act,
    "ACT, channels first": lambda root: write_act(root, lambda frames: np.moveaxis(frames, 3, 1)),
    "ALOHA": lambda root: write_act(root, archives.padded_jpegs, compress_len=[[0]]),
    "JPEG strings": lambda root: write_act(root, lambda frames: np.array(list(map(archives.jpeg, frames)))),
    "zarr 2": write_zarr,
    "zarr 3": lambda root: write_zarr(root, 3),
    "zarr of floats, in a folder": lambda root: write_zarr(root / "replay_buffer.zarr", pixels=np.float32).parent,
    "zip": lambda root: archives.zipped(write_zarr(root), with_its_name=False),
    "zip of a folder": lambda root: archives.zipped(write_zarr(root), with_its_name=True),
    "saved": archives.write_saved,
    "saved splits": lambda root: archives.write_saved(root, as_splits=True),
    "Parquet": archives.write_shards,
}


def assert_whole(dataset, episodes=range(11)):
    assert {episode: len(rows) for episode, rows in dataset.episodes.items()} == {e: LENGTHS[e] for e in episodes}
    states, actions, _ = zip(*(one for e, one in enumerate(archives.episodes()) if e in episodes), strict=True)
    np.testing.assert_allclose(dataset.actions, np.concatenate(actions), atol=1e-6)
    assert frame_numbers(frames_of(dataset)[0]) == dataset.state[:, 0].tolist() == np.concatenate(states)[:, 0].tolist()


def handed(table, **flags):
    return load_dataset(Request(DatasetConfig(fps=10, **flags), PolicyConfig(), {}, handed=table))


def refused(root, *told, **flags):
    """The episodes that the refusal says to exclude."""
    with pytest.raises(UsageError) as caught:
        load(root, fps=10, **flags)
    assert [text for text in told if text not in str(caught.value)] == [], caught.value
    return json.loads((re.findall(r"exclude_episodes='(.*)'", str(caught.value)) or ["[]"])[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_timesteps_and_images(tmp_path, name):
    root = FORMATS[name](tmp_path / "my [data] é")
    assert_whole(load(root, fps=10))
    assert_whole(load(root, fps=10, episodes=[2, 10]), [2, 10])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["robomimic", "ALOHA", "zip", "saved"])
def test_every_format_trains_and_resumes_exactly_after_a_move(tmp_path, cli, name):
    root = FORMATS[name](tmp_path / "data")
    cli(*tiny(root, "straight"), "--dataset.fps=10", "--save_freq=4")
    shutil.copytree("straight", "resumed", symlinks=True, ignore=shutil.ignore_patterns("000008"))
    moved = shutil.move(root, tmp_path / f"moved{root.suffix}")
    cli("--resume=true", "--output_dir=resumed", f"--dataset.root={moved}")
    assert_same_weights("straight", "resumed")


def test_formats_mix_under_lerobots_names(tmp_path):
    roots = [write_dataset(tmp_path / "lerobot"), write_act(tmp_path / "act")]
    dataset = load(roots, fps=10, exclude_episodes=[0, 3])
    assert list(dataset.episodes) == [1, 2, *range(4, 14)]
    assert frame_numbers(frames_of(dataset)[0]) == [*range(6, 21), *range(5, N_ROWS)]


@pytest.mark.slow
def test_robomimics_masks_rate_and_observations(tmp_path):
    path = write_robomimic(tmp_path / "image.hdf5")
    dataset = load(path)
    assert (dataset.fps, split_of(dataset, None).held_out, split_of(dataset, 0.05).held_out) == (20, [2, 10], [10])
    assert [v.key for v in dataset.state_vectors] == ["observation.robot0_eef_pos"]
    assert [v.key for v in load(path, camera_keys=[]).state_vectors][1:] == ["observation.object"]
    chosen = load(path, state_keys=["object", "obs/robot0_eef_pos"], camera_keys=["agentview_image"])
    assert [v.key for v in chosen.state_vectors + chosen.cameras] == ["object", "obs/robot0_eef_pos", "agentview_image"]
    refused(path, "declares 20 fps")
    with pytest.raises(UsageError, match=r"--dataset\.fps"):
        load(write_robomimic(tmp_path / "no_rate.hdf5", rate=None))


def test_liberos_files_are_tasks(tmp_path):
    for sentence in ("open the drawer", "shut the door"):
        write_robomimic(tmp_path / f"suite/{sentence}_demo.hdf5", sentence=sentence)
    dataset = load(tmp_path / "suite", tasks=["Shut the door."])
    assert (dataset.tasks, list(dataset.episodes)) == (["shut the door"], list(range(11, 22)))


@pytest.mark.parametrize(("others", "stored"), [({"compress_len": [[0]]}, [0, 0, 200]), ({}, [200, 0, 0])])
def test_red_stays_red_in_alohas_jpegs_and_in_plain_ones(tmp_path, others, stored):
    root = write_act(tmp_path, lambda frames: archives.padded_jpegs(0 * frames + np.uint8(stored)), **others)
    np.testing.assert_allclose(frames_of(load(root, fps=50))[0][0, 0, 0], [200, 0, 0], atol=3)


def replace(name, make):
    def change(path):
        with h5py.File(path, "a") as file:
            values = file.pop(name)[:]
            make(file, name, values)

    return change


SPOILED = {
    "is cut short": lambda path: path.write_bytes(path.read_bytes()[:3000]),
    "LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "column action: it is missing": replace("action", lambda *_: None),
    "it has 3 rows": replace("observations/images/top", lambda f, n, v: f.update({n: v[:3]})),
    "2 values per row": replace("observations/qpos", lambda f, n, v: f.update({n: v[:, :2]})),
    "row 0, column action[0]: NaN": replace("action", lambda f, n, v: f.update({n: v * np.nan})),
    "part of it was never written": replace("action", lambda f, n, v: f.create_dataset(n, v.shape, "f4")),
    "never written": replace(
        "observations/images/top",
        lambda f, n, v: f.create_dataset(n, v.shape, "u1", chunks=(1, *v.shape[1:])).__setitem__(0, v[0]),
    ),
}


@pytest.mark.parametrize("told", SPOILED)
def test_a_damaged_episode_is_named_and_the_advice_works(tmp_path, told):
    SPOILED[told](write_act(tmp_path) / "episode_3.hdf5")
    assert refused(tmp_path, "episode_3.hdf5", told) == [3]
    assert_whole(load(tmp_path, fps=10, exclude_episodes=[3]), [0, 1, 2, *range(4, 11)])


def test_a_stray_copy_of_an_episode_is_left_out_by_name(tmp_path, capsys):
    shutil.copy(write_act(tmp_path) / "episode_3.hdf5", tmp_path / "episode_3 (1).hdf5")
    assert_whole(load(tmp_path, fps=10))
    assert "episode_3 (1).hdf5" in capsys.readouterr().err


def virtual(file, name, values):
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource("episode_0.hdf5", name, values.shape)
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    "link",
    [
        lambda file, name, values: file.update({name: h5py.ExternalLink("episode_0.hdf5", name)}),
        lambda file, name, values: file.create_dataset(name, data=values, external="beside.bin"),
        virtual,
    ],
)
def test_hdf5_that_points_outside_is_refused(tmp_path, link):
    replace("action", link)(write_act(tmp_path / "data") / "episode_3.hdf5")
    refused(tmp_path / "data", "action in", "points outside")


@pytest.mark.slow
@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(("version", "chunk"), [(2, "action/1.0"), (2, "img/1.0.0.0"), (3, "state/c/1/0")])
def test_a_missing_chunk_is_never_read_as_zeros(tmp_path, version, chunk, is_zipped):
    root = write_zarr(tmp_path / "data.zarr", version)
    load(root, fps=10)
    (root / "data" / chunk).unlink()
    root = archives.zipped(root, with_its_name=False) if is_zipped else root
    assert refused(root, f"chunk data/{chunk} is missing") == [1, 2]
    assert_whole(load(root, fps=10, exclude_episodes=[1, 2]), [0, *range(3, 11)])


def edit_zarray(root, **changes):
    path = root / "data/action/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def link_out(root):
    shutil.move(root / "data/action/0.0", root.parent / "outside")
    (root / "data/action/0.0").symlink_to(root.parent / "outside")


@pytest.mark.parametrize(
    ("told", "spoil"),
    [
        ("cannot be decoded", lambda root: (root / "data/img/2.0.0.0").write_bytes(b"junk")),
        ("chunk meta/episode_ends/1 is missing", lambda root: (root / "meta/episode_ends/1").unlink()),
        ("is not increasing", lambda root: zarr.open_array(root / "meta/episode_ends").__setitem__(3, 1)),
        ("Cannot read", lambda root: (root / "data/action/.zarray").write_text("{")),
        ("would run code", lambda root: edit_zarray(root, filters=[{"id": "pickle"}])),
        ("action has 2", lambda root: edit_zarray(root, shape=[N_ROWS - 4, 2])),
        ("points outside", link_out),
        ("Its numeric columns are: cmd, state", lambda root: (root / "data/action").rename(root / "data/cmd")),
        ("--dataset.state_keys='[pose]'", lambda root: (root / "data/state").rename(root / "data/pose")),
    ],
)
def test_a_damaged_or_unclear_zarr_is_refused(tmp_path, told, spoil):
    spoil(root := write_zarr(tmp_path / "data.zarr"))
    refused(root, told)


@pytest.mark.parametrize(("module", "write", "extra"), [("h5py", write_act, "hdf5"), ("zarr", write_zarr, "zarr")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, write, extra):
    write(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    refused(tmp_path, f"pip install 'vqtrain[{extra}]'")


def test_a_dataset_is_read_as_its_user_sees_it():
    table = hugging_face()
    assert_whole(
        handed(table.shuffle(seed=0).filter(lambda row: row["episode"] % 2).with_format("torch")), range(1, 11, 2)
    )
    nested = table.map(
        lambda row: {
            "observation": {"state": row["state"]},
            "episode": f"take {row['episode']}",
            "task": row["episode"] % 2,
        },
        remove_columns="state",
    ).cast_column("task", datasets.ClassLabel(names=["push", "pull"]))
    assert_whole(dataset := handed(nested))
    assert (dataset.tasks, dataset.episodes_by_task[2]) == (["push", "pull"], [1, 3, 5, 7, 9])


@pytest.mark.parametrize(
    ("told", "change"),
    [
        ("It has: step, state, action, image", lambda table: table.remove_columns("episode")),
        ("has no rows", lambda table: table.select([])),
        ("occurs twice", lambda table: datasets.concatenate_datasets([table, table.select([0])])),
        ("not adjacent", lambda table: table.remove_columns("step").shuffle(seed=0)),
        ("Use Dataset.map", lambda table: table.with_transform(lambda rows: rows)),
        ("pass one split", lambda table: datasets.DatasetDict(train=table)),
        ("not IterableDataset", lambda table: table.to_iterable_dataset()),
        ("row 1 has 1 values", lambda t: t.map(lambda r: {"action": r["action"][: 1 + (r["state"][0] != 6)]})),
    ],
)
def test_a_dataset_that_cannot_be_read_correctly_is_refused(told, change):
    with pytest.raises(UsageError, match=told):
        handed(change(hugging_face()))


@pytest.mark.slow
def test_a_run_on_a_dataset_in_memory_resumes_exactly_and_notices_other_data():
    def config(folder):
        return TrainConfig.load(
            steps=8, save_freq=4, batch_size=4, policy=SMALL_MODEL, dataset={"fps": 10}, output_dir=folder, resume=True
        )

    table = hugging_face()
    assert check_dataset(config("check"), dataset=table)["problems"] == []
    policy = Policy.from_pretrained(train(config("straight"), dataset=table))
    assert policy.select_action({"observation.state": np.zeros(3), "observation.image": table[0]["image"]}).shape == (
        2,
    )
    shutil.copytree("straight", "resumed", symlinks=True, ignore=shutil.ignore_patterns("000008"))
    mirrored = table.map(lambda row: {"image": row["image"].rotate(180)})
    for folder in ("straight", "resumed"):
        with pytest.raises(UsageError, match="not the data that the run began with"):
            train(config(folder), dataset=mirrored)
    with pytest.raises(UsageError, match="pass it again to resume"):
        train(config("resumed"))
    train(config("resumed"), dataset=table.shuffle(seed=1))
    assert_same_weights("straight", "resumed")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Parquet", "ACT"])
def test_a_repository_without_lerobots_metadata(tmp_path, hub, name):
    hub.publish("lab/plain", FORMATS[name](tmp_path / "data"))
    assert_whole(load(None, repo_id="lab/plain", fps=10))


def test_a_lerobot_dataset_that_lost_its_metadata_is_not_taken_for_plain_tables(tmp_path):
    root = write_dataset(tmp_path / "data")
    refused(root / "data", f"Did you mean {root}?")
    shutil.rmtree(root / "meta")
    refused(root, "has no meta/info.json")


@pytest.mark.slow
def test_the_real_zarr_has_the_episodes_and_actions_of_its_lerobot_copy(real_data):
    ours = load(real_data / "pusht_corner.zarr", fps=10, camera_keys=[])
    theirs = load(real_data / "pusht_keypoints_corner")
    assert ours.episodes == theirs.episodes
    np.testing.assert_array_equal(ours.actions, theirs.actions)
    np.testing.assert_array_equal(ours.state[:, :2], theirs.state[:, :2])


@pytest.mark.slow
def test_the_real_robomimic_files(real_data):
    dataset = load(real_data / "robomimic/franka_reach.hdf5", fps=20)
    assert (dataset.state.shape, dataset.actions.shape, split_of(dataset, None).held_out) == (
        (1320, 3),
        (1320, 7),
        [10],
    )
    refused(real_data / "robomimic/lift_states_only.hdf5", "--dataset.state_keys='[states]'")
    assert load(real_data / "robomimic/lift_states_only.hdf5", fps=20, state_keys=["states"]).state.shape[1] == 32
