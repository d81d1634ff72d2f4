"""Bad data is refused before step 1, by training and by `vqtrain check` alike, and the flag named goes on."""

import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from support import (
    CAMERA,
    edit_json,
    edit_table,
    encoded,
    frame_numbers,
    frames_of,
    load,
    numbered_frame,
    tiny,
    write_dataset,
    write_video,
)

TABLE, VIDEO = "data/chunk-000/episode_000001.parquet", f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def put(column, row, value):
    return lambda root: edit_table(root / TABLE, lambda columns: columns[column].__setitem__(row, value))


def cut(file, keep):
    return lambda root: (root / file).write_bytes((root / file).read_bytes()[:keep])


def scramble(path, start, stop):
    content = bytearray(path.read_bytes())
    content[start:stop] = b"\xff" * len(content[start:stop])
    path.write_bytes(content)


def repeat_column(root):
    table = pq.read_table(root / TABLE)
    pq.write_table(table.append_column("action", table["action"]), root / TABLE)


FAULTS = {
    "nan": (put("action", 3, [0, np.nan]), f"{TABLE}, episode 1, row 3, column action[1]: NaN"),
    "infinity": (put("observation.state", 5, [-np.inf, 0, 0]), "row 5, column observation.state[0]: -infinity"),
    "null": (put("action", 2, [None, 0]), "row 2, column action[0]: NaN or null"),
    "null row": (put("action", 2, None), "column action: row 2 has 0 values"),
    "ragged": (put("action", 4, [1, 2, 3]), "column action: row 4 has 3 values"),
    "repeated frame": (put("frame_index", 4, 3), "frame_index occurs twice"),
    "narrower": (lambda r: edit_table(r / TABLE, lambda c: c.update(action=[[1.0]] * 8)), "1 values per row, not 2"),
    "too wide": (
        lambda r: edit_table(r / TABLE, lambda c: c.update(action=[[1.0] * 10_001] * 8)),
        "10001 values per row",
    ),
    "no column": (lambda r: edit_table(r / TABLE, lambda c: c.pop("action")), "column action: it is missing"),
    "repeated column": (repeat_column, "the column action twice"),
    "no rows": (lambda r: edit_table(r / TABLE, lambda c: c.update({k: [] for k in c})), "it is empty"),
    "cut table": (cut(TABLE, -30), f"{TABLE} (episode 1) cannot be read"),
    "lfs table": (lambda root: (root / TABLE).write_text(LFS_POINTER), "Git LFS pointer"),
    "no table": (lambda root: (root / TABLE).unlink(), "lists episode 1, but"),
    "lfs video": (lambda root: (root / VIDEO).write_text(LFS_POINTER), "Git LFS pointer"),
    "no video": (lambda root: (root / VIDEO).unlink(), "--dataset.camera_keys='[]'"),
    "empty video": (cut(VIDEO, 0), VIDEO),
    "cut header": (cut(VIDEO, 300), VIDEO),
    "cut frames": (cut(VIDEO, -40), VIDEO),
    "damaged frames": (lambda root: scramble(root / VIDEO, -150, -60), f"{VIDEO}, episode 1, row"),
    "short video": (lambda root: write_video(root / VIDEO, [numbered_frame(0)] * 6), "does not cover the episode"),
    "other shape": (lambda root: write_video(root / VIDEO, [numbered_frame(0, (48, 32))] * 8), "48x32 here"),
    "playlist": (lambda root: (root / VIDEO).write_text("ffconcat version 1.0\nfile episode_000000.mp4\n"), VIDEO),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_episode_is_named_with_the_flag_that_skips_it(cli, tmp_path, fault):
    root, (spoil, message) = write_dataset(tmp_path / "data", version="v2.1"), FAULTS[fault]
    spoil(root)
    for printed in (cli(*tiny(root, "run"), status=2), cli("check", f"--dataset.root={root}", status=2)):
        assert message in printed
        assert "--dataset.exclude_episodes='[1]'" in printed
    assert not Path("run").exists()
    assert frame_numbers(frames_of(load(root, exclude_episodes=[1]))[0]) == [*range(6), *range(14, 21)]


@pytest.mark.parametrize(
    "spoil", [lambda path: scramble(path, -1500, -1200), lambda path: path.write_bytes(path.read_bytes()[:-1400])]
)
def test_damage_in_a_shared_video_costs_only_the_episodes_that_it_touches(cli, tmp_path, spoil):
    root = write_dataset(tmp_path / "data", [20] * 8, g="20", sc_threshold="0")
    spoil(root / f"videos/{CAMERA}/chunk-000/file-000.mp4")
    flag = re.search(r"exclude_episodes='\[(.*)\]'", cli(*tiny(root, "run"), "--num_workers=1", status=2))[1]
    excluded = list(map(int, flag.split(",")))
    assert 0 not in excluded
    assert frame_numbers(frames_of(load(root, exclude_episodes=excluded))[0]) == [
        n for n in range(160) if n // 20 not in excluded
    ]


@pytest.mark.parametrize(
    "cell", [None, b"not an image", encoded(numbered_frame(0))[:-40], encoded(numbered_frame(0, (8, 8)))], ids=range(4)
)
def test_a_bad_image_is_named_by_row(cli, tmp_path, cell):
    root = write_dataset(tmp_path / "data", version="v2.1", cell=encoded)
    put(CAMERA, 2, cell)(root)
    assert f"{TABLE}, episode 1, row 2, column {CAMERA}" in cli(*tiny(root, "run"), status=2)


@pytest.mark.slow
def test_a_camera_without_files_is_dropped_only_while_another_remains(cli, tmp_path):
    root = write_dataset(tmp_path / "data", cameras={CAMERA: (32, 48), "observation.images.b": (16, 16)})
    shutil.rmtree(root / "videos/observation.images.b")
    assert "Warning: " in cli(*tiny(root, "one"))
    assert "no files for" in cli(*tiny(root, "two"), "--dataset.camera_keys=observation.images.b", status=2)
    shutil.rmtree(root / "videos")
    assert "--dataset.camera_keys='[]'" in cli(*tiny(root, "none"), status=2)
    cli(*tiny(root, "none"), "--dataset.camera_keys=[]")


def info(**changes):
    return lambda root: edit_json(root / "meta/info.json", lambda content: content.update(changes))


def link_outside(root):
    (root / VIDEO).rename(root.parent / "outside.mp4")
    (root / VIDEO).symlink_to(root.parent / "outside.mp4")


def point_outside(root):
    Image.fromarray(numbered_frame(0)).save(root.parent / "outside.png")
    shutil.rmtree(root / "videos")
    for table in (root / "data").rglob("*.parquet"):
        edit_table(table, lambda columns: columns.update({CAMERA: ["../outside.png"] * len(columns["action"])}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: shutil.rmtree(root / "data"), "is empty"),
        (lambda root: [t.rename(t.with_suffix(".jsonl")) for t in root.glob("data/*/*")], "episode_000000.jsonl"),
        (lambda root: (root / "meta/info.json").unlink(), "not a LeRobot dataset"),
        (lambda root: (root / "meta/info.json").write_text("{"), "Cannot read"),
        (lambda root: (root / "meta/info.json").write_text("[" * 10**6), "nested too deeply"),
        (lambda root: (root / "meta/info.json").write_bytes(b" " * (2**26 + 1)), "larger than the limit"),
        (lambda root: write_video(root / VIDEO, [numbered_frame(0, (16, 8200))] * 8), "limit is 8192"),
        (info(codebase_version="v4.0"), "format v4.0"),
        (info(data_path="../{episode_index}.parquet"), "points outside"),
        (info(video_path="/etc/{video_key}"), "points outside"),
        (link_outside, "points outside"),
        (point_outside, "points outside"),
    ],
)
def test_a_bad_dataset_is_refused(cli, tmp_path, spoil, message):
    spoil(root := write_dataset(tmp_path / "data", version="v2.1"))
    assert message in cli(*tiny(root, "run"), status=2)
    assert message in cli("check", f"--dataset.root={root}", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset.episodes=[7]", "names episode 7, but the data has 0 to 4"),
        ("--dataset.episodes=[]", "no episode to use"),
        ("--dataset.camera_keys=observation.images.tpo", f"Did you mean {CAMERA}?"),
        ("--dataset.state_keys=[] --dataset.camera_keys=[]", "no input"),
        ("--dataset.eval_split=0.99", "leaves none"),
        ("--policy.crop_shape=[84,84]", "does not fit"),
        ("--policy.relative_actions=[3,0]", "below 3"),
        ("--policy.n_obs_steps=65", "--policy.gpt_block_size=65"),
        ("--env.type=demo", "does not fit the policy"),
    ],
)
def test_a_bad_choice_is_refused(cli, toy, flags, message):
    assert message in cli(*tiny(toy, "run"), *flags.split(), status=2)
    assert message in cli("check", f"--dataset.root={toy}", *flags.split(), status=2)


@pytest.mark.slow
def test_check_tells_everything_at_once(cli, tmp_path):
    def draw(key, row):
        return numbered_frame(0) // 30 if row < 6 else numbered_frame(7 if row < 12 else row)

    root = write_dataset(tmp_path / "data", [6] * 5, "v2.1", draw=draw, numbers={"action": np.ones((30, 1))})
    assert "training can start" in cli("check", f"--dataset.root={root}")
    edit_table(root / TABLE.replace("1.", "3."), lambda columns: columns["action"].__setitem__(0, [np.nan]))
    (root / VIDEO.replace("1.", "4.")).write_text(LFS_POINTER)
    info(video_path=None)(root)
    printed = cli("check", f"--dataset.root={root}", "--output_dir=out", status=2)
    for told in (
        "NaN",
        "LFS",
        "'[3,4]'",
        "Assumed: video_path",
        "black in episode 0.",
        "frozen in episode 1.",
        "Constant action",
        "0.1 MB",
    ):
        assert told in printed
    with Image.open("out/contact_sheet.png") as sheet:
        np.testing.assert_array_equal(
            np.array(sheet)[-32:-4, 4:46], frames_of(load(root, episodes=[2]))[0][0, 2:30, 3:45]
        )
