"""Every layout gives the same arrays, and each row its own frame."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.assembly import Request, load_dataset
from vqtrain.errors import UsageError

from support import (
    CAMERA,
    edit_json,
    edit_table,
    encoded,
    followed,
    frame_numbers,
    frames_of,
    load,
    numbered_frame,
    write_dataset,
    write_table,
    write_video,
)

TABLE, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
SHARED_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
SECOND_TABLE, SECOND_VIDEO = "data/chunk-000/episode_000001.parquet", f"videos/chunk-000/{CAMERA}/episode_000001.mp4"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load(write_dataset(tmp_path_factory.mktemp("plain")))


def assert_reads_as(root, plain):
    dataset = load(root)
    assert (dataset.episodes, dataset.fps) == (plain.episodes, plain.fps)
    np.testing.assert_array_equal(dataset.state, plain.state)
    np.testing.assert_array_equal(dataset.actions, plain.actions)
    assert frame_numbers(frames_of(dataset)[0]) == list(range(21))


LAYOUTS = {
    "v2.0": {"version": "v2.0"},
    "v2.1": {"version": "v2.1"},
    "av1": {"codec": "libsvtav1", "cameras": {CAMERA: (64, 96)}},
    "hevc": {"codec": "libx265", "cameras": {CAMERA: (64, 96)}, "x265-params": "log-level=none"},
    "vp9": {"codec": "libvpx-vp9", "suffix": "webm"},
    "mjpeg": {"codec": "mjpeg", "suffix": "avi", "version": "v2.1"},
    "h264 in avi": {"suffix": "avi"},
    "mpeg4": {"codec": "mpeg4", "suffix": "mkv", "bf": "2"},
    "bytes": {"cell": encoded, "version": "v2.1"},
    "struct": {"cell": lambda frame: {"bytes": encoded(frame), "path": "gone.png"}},
    "grey": {"cell": lambda frame: encoded(frame, "L")},
    "rgba": {"cell": lambda frame: encoded(frame, "RGBA")},
    "16 bits": {"cell": lambda frame: encoded(frame[..., 0].astype(np.uint16) << 8, "I;16")},
    "lists": {"cell": np.ndarray.tolist},
    "float planes": {"cell": lambda frame: (frame.transpose(2, 0, 1) / 255).tolist()},
    "grey lists": {"cell": lambda frame: frame[..., 0].tolist()},
    "flat lists": {"cell": lambda frame: frame.ravel().tolist()},
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_alike(tmp_path, plain, layout):
    assert_reads_as(write_dataset(tmp_path / "a [1]: {b}", **LAYOUTS[layout]), plain)


@pytest.mark.slow
@pytest.mark.parametrize("as_struct", [False, True])
def test_images_may_be_paths_and_a_changed_one_is_noticed(tmp_path, plain, as_struct):
    def cell(frame):
        name = f"{frame_numbers(frame[None])[0]}.png"
        Image.fromarray(frame).save(tmp_path / name)
        return {"bytes": None, "path": name} if as_struct else name

    assert_reads_as(write_dataset(tmp_path, cell=cell), plain)
    Image.fromarray(numbered_frame(99)).save(tmp_path / "3.png")
    assert frame_numbers(frames_of(load(tmp_path))[0])[3] == 99


def info(change):
    return lambda root: edit_json(root / "meta/info.json", change)


def tables(change):
    return lambda root: [edit_table(path, change) for path in (root / "data").rglob("*.parquet")]


def without(*names):
    return tables(lambda columns: [columns.pop(name) for name in names])


def remove_episode_table(root):
    shutil.rmtree(root / "meta/episodes", ignore_errors=True)
    (root / "meta/episodes.jsonl").unlink(missing_ok=True)


def claim_other_version(root):
    is_shared = (root / TABLE).exists()
    other = write_dataset(root.parent / "other", lengths=[5, 9, 7], version="v2.1" if is_shared else "v3.0")
    shutil.copytree(other / "meta", root / "meta", dirs_exist_ok=True)


SLOPPY = {
    "totals": info(lambda i: i.update(total_frames=5, total_episodes=90, splits={"train": "0:1"})),
    "no totals": info(lambda i: [i.pop(name) for name in ("total_frames", "total_episodes", "codebase_version")]),
    "no fps": info(lambda i: i.pop("fps")),
    "fps as text": info(lambda i: i.update(fps="10")),
    "shapes": info(lambda i: [i["features"][k].update(shape=s) for k, s in ((CAMERA, [3, 640, 480]), ("action", [9]))]),
    "dtypes": info(lambda i: [i["features"][k].update(dtype=d) for k, d in ((CAMERA, "image"), ("action", "int8"))]),
    "no features": info(lambda i: i.pop("features")),
    "no templates": info(lambda i: i.update(data_path=None, video_path=None)),
    "wrong templates": info(lambda i: i.update(data_path="t/{0.__class__}.parquet", video_path="v/{x:99999999999d}")),
    "other variables": info(
        lambda i: i.update(
            {k: i[k].replace("_index", "_id").replace("video_key", "camera") for k in ("data_path", "video_path")}
        )
    ),
    "no episode table": remove_episode_table,
    "another version's metadata": claim_other_version,
    "no frame_index": without("frame_index"),
    "no timestamps": without("timestamp"),
    "no episode_index": without("episode_index"),
    "no bookkeeping": without("episode_index", "frame_index", "timestamp"),
    "floats and lists": tables(
        lambda c: c.update({k: [[float(v)] for v in c[k]] for k in ("episode_index", "frame_index")})
    ),
    "wall clock": tables(lambda c: c.update(timestamp=[1.7e9 + 1.3 * t for t in c["timestamp"]])),
    "rows reversed": tables(lambda c: c.update({name: values[::-1] for name, values in c.items()})),
    "an unread column is bad": tables(lambda c: c.update(effort=[[np.nan]] * len(c["action"]))),
    "litter": lambda root: (root / "data/chunk-000/._episode_000000.parquet").write_bytes(b"\0"),
    "byte-order mark": lambda root: (root / "meta/info.json").write_text(
        (root / "meta/info.json").read_text(), "utf-8-sig"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("fault", SLOPPY)
def test_the_data_is_trusted_over_the_metadata(tmp_path, plain, capsys, version, fault):
    root = write_dataset(tmp_path / "data", version=version)
    SLOPPY[fault](root)
    assert_reads_as(root, plain)
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Note")]
    assert len(notes) == len(set(notes))
    assert notes or fault not in ("no fps", "no episode table", "wrong templates")


@pytest.mark.slow
def test_a_file_name_wins_over_its_episode_index(tmp_path, plain):
    root = write_dataset(tmp_path, version="v2.1")
    tables(lambda columns: columns.update(episode_index=[0] * len(columns["action"])))(root)
    assert_reads_as(root, plain)


@pytest.mark.slow
def test_without_an_episode_table_frame_counts_place_episodes_in_shared_videos(tmp_path, plain):
    root = write_dataset(tmp_path)
    remove_episode_table(root)
    write_video(root / SHARED_VIDEO, [numbered_frame(n) for n in range(14)])
    second = root / SHARED_VIDEO.replace("000.mp4", "001.mp4")
    write_video(second, [numbered_frame(n) for n in range(14, 21)])
    assert_reads_as(root, plain)
    write_video(second, [numbered_frame(n) for n in range(14, 20)])
    with pytest.raises(UsageError, match="do not agree"):
        load(root)


@pytest.mark.parametrize("n_workers", [1, 4])
def test_rows_get_their_own_frames_with_or_without_cores_to_spare(tmp_path, empty_cache, n_workers):
    config = DatasetConfig(root=write_dataset(tmp_path, [40, 37]))
    dataset = load_dataset(Request(config, PolicyConfig(), {}, n_workers))
    assert frame_numbers(frames_of(dataset)[0]) == list(range(77))


@pytest.mark.slow
@pytest.mark.parametrize("spare", [0, 3])
def test_rows_get_their_own_frames_late_in_a_long_shared_video(tmp_path, spare):
    root = write_dataset(tmp_path, [1500, 1403, 97], cameras={CAMERA: (16, 16)})
    write_video(
        root / SHARED_VIDEO, [numbered_frame(n, (16, 16)) for n in range(3000 + spare)], fps="30000/1001", g="50"
    )

    def in_float32(columns):
        for name in (f"videos/{CAMERA}/from_timestamp", f"videos/{CAMERA}/to_timestamp"):
            columns[name] = np.float32(np.array(columns[name]) * 10 * 1001 / 30000)

    edit_table(root / EPISODES, in_float32)
    assert frame_numbers(frames_of(load(root, episodes=[2]))[0]) == list(range(2903, 3000))
    assert frame_numbers(frames_of(load(root, exclude_episodes=[1]))[0]) == [*range(1500), *range(2903, 3000)]


@pytest.mark.parametrize(
    ("fps", "n_frames", "start", "wanted"),
    [
        (30, 24, 0, range(0, 24, 3)),
        (10, 11, 0, range(8)),
        (10, 11, 0.2, range(2, 10)),
        (10, 9, 1.7e9, range(8)),
        (4, 4, 0, [0, 0, 1, 1, 2, 2, 2, 3]),
    ],
)
def test_other_videos_are_matched_by_time(tmp_path, fps, n_frames, start, wanted):
    root = write_dataset(tmp_path, version="v2.1")
    write_video(root / SECOND_VIDEO, [numbered_frame(n) for n in range(n_frames)], fps=fps)
    edit_table(root / SECOND_TABLE, lambda columns: columns.update(timestamp=start + np.arange(8) / 10))
    assert frame_numbers(frames_of(load(root, episodes=[1]))[0]) == list(wanted)


@pytest.mark.slow
@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 9), st.sampled_from(["per_step", "per_input"]))
def test_a_window_never_leaves_its_episode(plain, n_obs, n_pred, chunk, layout):
    config = PolicyConfig(n_obs_steps=n_obs, n_action_pred_token=n_pred, action_chunk_size=chunk, token_layout=layout)
    windows = plain.windows(np.arange(21), config)
    for rows in plain.episodes.values():
        for row in rows:
            steps = range(row - n_obs + 1, row + n_pred + chunk - 1)
            nearest = [min(max(step, rows[0]), rows[-1]) for step in steps]
            assert windows.is_padding[row].tolist() == [step not in rows for step in steps]
            assert np.array_equal(windows.actions[row], plain.actions[nearest])
            assert np.array_equal(windows.observation.state[row], plain.state[nearest[:n_obs]])
            assert frame_numbers(windows.observation.images[0][row].numpy()) == nearest[:n_obs][-config.n_frames :]


@pytest.mark.slow
def test_keys_are_joined_in_order_and_what_is_not_chosen_is_not_read(tmp_path, plain):
    root = write_dataset(tmp_path, version="v2.1", cameras={CAMERA: (32, 48), "observation.images.b": (16, 16)})
    (root / SECOND_TABLE).write_bytes(b"junk")
    (root / f"videos/chunk-000/{CAMERA}/episode_000000.mp4").write_bytes(b"junk")
    dataset = load(
        root,
        episodes=[0],
        camera_keys=["observation.images.b"],
        state_keys=[],
        action_keys=["observation.state", "action"],
    )
    np.testing.assert_array_equal(dataset.actions, np.hstack([plain.state, plain.actions])[:6])
    assert (dataset.state.shape, frames_of(dataset)[0].shape) == ((6, 0), (6, 16, 16, 3))


@pytest.mark.slow
def test_several_datasets_train_together_if_they_agree(tmp_path):
    first, second = write_dataset(tmp_path / "a"), write_dataset(tmp_path / "b", [4, 5], "v2.1", {CAMERA: (64, 96)})
    dataset = load([first, second], exclude_episodes=[3])
    assert list(dataset.episodes) == [0, 1, 2, 4]
    assert frame_numbers(frames_of(dataset)[0]) == [*range(21), *range(4, 9)]
    for root, names in ((first, ["x", "y"]), (second, {"motors": ["y", "x"]})):
        info(lambda i, names=names: i["features"]["action"].update(names=names))(root)
    np.testing.assert_array_equal(load([first, second]).actions[21:], load(second).actions[:, ::-1])
    info(lambda i: i.update(fps=30))(second)
    with pytest.raises(UsageError, match="disagree in fps"):
        load([first, second])
    with pytest.raises(UsageError, match="disagree in cameras"):
        load([first, write_dataset(tmp_path / "c", cameras={})])


@pytest.mark.parametrize(
    ("recorded", "settings", "resized", "cropped"),
    [
        ((96, 96), {}, (144, 144), (126, 126)),
        ((96, 128), {}, (108, 144), (94, 126)),
        ((96, 96), {"image_size": 96}, (96, 96), (84, 84)),
        ((96, 96), {"vision_backbone": "small"}, (96, 96), (84, 84)),
        ((96, 96), {"crop_shape": (84, 84)}, (96, 96), (84, 84)),
        ((480, 640), {}, (144, 192), (126, 168)),
        ((480, 640), {"vision_backbone": "small"}, (96, 128), (84, 112)),
        ((480, 640), {"image_size": 320, "crop_shape": None}, (240, 320), (240, 320)),
        ((480, 640), {"crop_shape": (84, 84)}, (480, 640), (84, 84)),
    ],
)
def test_the_policy_sees_the_whole_image_or_is_warned(tmp_path, capsys, recorded, settings, resized, cropped):
    camera = load(write_dataset(tmp_path, [2], cameras={CAMERA: recorded}), PolicyConfig(**settings)).cameras[0]
    assert (camera.resized, camera.cropped) == (resized, cropped)
    assert ("keeps only 2%" in capsys.readouterr().err) == (resized == (480, 640))


def test_position_targets_are_found_from_the_data(tmp_path):
    dataset = load(write_dataset(tmp_path, [200], cameras={}))
    assert followed(dataset) == [2, None]


@pytest.mark.slow
def test_an_empty_episode_table_file_does_no_harm(tmp_path, plain):
    root = write_dataset(tmp_path)
    write_table(root / EPISODES, {"episode_index": []})
    (root / "meta/stats.json").write_text(json.dumps({"action": {"min": "wrong"}}))
    assert_reads_as(root, plain)


def test_a_wrong_file_index_never_gives_an_episode_anothers_frames(tmp_path):
    root = write_dataset(tmp_path, [6] * 4)
    for file, first in (("000.mp4", 0), ("001.mp4", 12)):
        write_video(root / SHARED_VIDEO.replace("000.mp4", file), [numbered_frame(first + n) for n in range(12)])
    times = {f"videos/{CAMERA}/from_timestamp": [0, 0.6] * 2, f"videos/{CAMERA}/to_timestamp": [0.6, 1.2] * 2}
    edit_table(root / EPISODES, lambda columns: columns.update(times))
    assert frame_numbers(frames_of(load(root, episodes=[2, 3]))[0]) == list(range(12, 24))
    (root / SHARED_VIDEO.replace("000.mp4", "001.mp4")).unlink()
    with pytest.raises(UsageError, match="do not agree on where"):
        load(root, episodes=[2, 3])


def test_an_episode_that_goes_on_in_a_table_that_is_not_listed_for_it_is_refused(tmp_path):
    root = write_dataset(tmp_path)
    shutil.copy(root / TABLE, second := root / TABLE.replace("000.p", "001.p"))
    for path, rows in ((root / TABLE, slice(10)), (second, slice(10, None))):
        edit_table(
            path, lambda columns, rows=rows: columns.update({name: values[rows] for name, values in columns.items()})
        )
    edit_table(root / EPISODES, lambda columns: columns.update({"data/file_index": [0, 0, 1]}))
    with pytest.raises(UsageError, match="episode 1: it is also in"):
        load(root, exclude_episodes=[2])


def number_from_one(root):
    for path in sorted(root.rglob("episode_0*"), reverse=True):
        path.rename(path.with_stem(f"episode_{int(path.stem[-6:]) + 1:06d}"))


def add_second_chunk(root):
    info(lambda i: i.update(data_path=i["data_path"].replace("{episode_chunk:03d}", "000")))(root)
    (root / "data/chunk-001").mkdir()
    (root / SECOND_TABLE).rename(root / SECOND_TABLE.replace("chunk-000", "chunk-001"))


def add_pose(root):
    info(lambda i: i["features"].update({"observation.camera_pose": {"dtype": "float32", "shape": [2, 4, 4]}}))(root)
    tables(lambda c: c.update({"observation.camera_pose": [np.full((2, 4, 4), -1.0).tolist()] * len(c["action"])}))(
        root
    )


def add_placeholder_camera(root):
    info(lambda i: i["features"].update({"observation.images.gone": {"dtype": "video"}}))(root)
    tables(lambda c: c.update({"observation.images.gone": [None] * len(c["action"])}))(root)


def add_backup(root):
    shutil.copytree(root / "meta/episodes", root / "meta/episodes_backup")
    edit_table(root / EPISODES.replace("episodes", "episodes_backup"), lambda c: c.update(episode_index=[2, 1, 0]))


def reverse_without_frame_index(columns):
    columns["index"] = columns.pop("frame_index")
    columns.update({name: values[::-1] for name, values in columns.items()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "change"),
    [
        ("v2.1", number_from_one),
        ("v2.1", add_second_chunk),
        ("v2.1", add_pose),
        ("v2.1", add_placeholder_camera),
        ("v2.1", tables(reverse_without_frame_index)),
        ("v2.1", tables(lambda c: c.update(timestamp=[[t, t] for t in c["timestamp"]]))),
        ("v2.1", info(lambda i: i.update(codebase_version="1.0"))),
        ("v2.1", lambda root: (root / "videos/chunk-000/alias").symlink_to(CAMERA)),
        ("v2.1", lambda root: (root / "videos/circle").symlink_to("..")),
        ("v2.1", lambda root: shutil.copy(root / SECOND_TABLE, root / SECOND_TABLE.replace("1.p", "0_old.p"))),
        ("v3.0", add_backup),
        ("v3.0", tables(lambda c: c.update(episode_index=[0] * 21))),
    ],
)
def test_other_oddities_that_leave_no_doubt(tmp_path, plain, version, change):
    change(root := write_dataset(tmp_path, version=version))
    dataset = load(root)
    np.testing.assert_array_equal(dataset.actions, plain.actions)
    assert [frame_numbers(frames) for frames in frames_of(dataset)] == [list(range(21))]
    assert list(dataset.episodes.values()) == list(plain.episodes.values())


def test_what_is_in_doubt_is_refused(tmp_path):
    root = write_dataset(tmp_path, version="v2.1")
    edit_table(root / SECOND_TABLE.replace("1.p", "0.p"), lambda columns: columns.pop("observation.state"))
    info(lambda i: i.pop("video_path"))(root)
    shutil.copy(root / SECOND_VIDEO, root / SECOND_VIDEO.replace(".mp4", "_old.mp4"))
    with pytest.raises(UsageError, match=r"(?s)observation\.state: it is missing.*episode 1 has several videos"):
        load(root)


def test_a_videos_tags_need_not_be_utf_8(tmp_path):
    video = (root := write_dataset(tmp_path / "data", [4])) / SHARED_VIDEO
    assert b"VideoHandler" in video.read_bytes()
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert frame_numbers(frames_of(load(root))[0]) == [0, 1, 2, 3]
