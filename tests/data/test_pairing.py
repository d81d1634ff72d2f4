"""However a dataset was merged, cut or renumbered, each row gets its own frame or is refused."""

import contextlib
import io
import re

import av
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vqtrain.errors import UsageError

from support import (
    CAMERA,
    edit_json,
    edit_table,
    frame_numbers,
    frames_of,
    load,
    numbered_frame,
    write_dataset,
    write_video,
)

LENGTHS, FILES = [12, 20, 9, 16, 13], [0, 0, 1, 1, 1]
ENDS = np.cumsum(LENGTHS)
EPISODES, SIZE = "meta/episodes/chunk-000/file-000.parquet", (16, 16)
FILE, FROM, TO = (f"videos/{CAMERA}/{name}" for name in ("file_index", "from_timestamp", "to_timestamp"))


def numbered(root, version="v3.0"):
    """The state is the number of the row's own frame."""
    rows = {"observation.state": np.arange(ENDS[-1])[:, None]}
    return write_dataset(root, LENGTHS, version, cameras={CAMERA: SIZE}, numbers=rows)


def in_two_videos(root, surplus):
    """With true metadata. An episode's `surplus` frames repeat its last; a negative one cuts its end."""
    places = {FILE: FILES, FROM: [], TO: []}
    for file in (0, 1):
        frames = []
        for episode in np.flatnonzero(np.array(FILES) == file):
            places[FROM].append(len(frames) / 10)
            own = range(ENDS[episode] - LENGTHS[episode], ENDS[episode] + surplus[episode])
            frames += [numbered_frame(min(number, ENDS[episode] - 1), SIZE) for number in own]
            places[TO].append(len(frames) / 10)
        write_video(root / f"videos/{CAMERA}/chunk-000/file-{file:03d}.mp4", frames)
    edit_table(root / EPISODES, lambda columns: columns.update(places))


def following_the_advice(root):
    """The episodes that load, once any that a refusal names are excluded. Their rows must have their own frames."""
    excluded = []
    while True:
        try:
            with contextlib.redirect_stderr(io.StringIO()) as warnings:
                dataset = load(root, exclude_episodes=excluded)
        except UsageError as error:
            if not (flag := re.search(r"exclude_episodes='\[(.*)\]'", str(error))):
                return []
            assert flag[1].count(",") >= len(excluded)
            excluded = list(map(int, flag[1].split(",")))
        else:
            # Times that leave frames over cannot show where those lie.
            is_told = "more frames than the times" in warnings.getvalue()
            assert is_told or frame_numbers(frames_of(dataset)[0]) == dataset.state[:, 0].tolist()
            return list(dataset.episodes)


DAMAGE = {
    "times run on": lambda c: c.update({FROM: (ENDS - LENGTHS) / 10, TO: ENDS / 10}),
    "all in the last video": lambda c: c.update({FILE: [1] * 5}),
    "all in the first video": lambda c: c.update({FILE: [0] * 5}),
    "times are zero": lambda c: c.update({FROM: [0.0] * 5, TO: [0.0] * 5}),
    "no ends": lambda c: c.pop(TO, None),
    "stale lengths": lambda c: c.update(length=LENGTHS[::-1]),
}


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(list(DAMAGE)), max_size=2, unique=True),
    st.sampled_from([[0] * 5, [0, 0, 3, 0, 0], [2] * 5]),
)
@example(["times run on", "all in the last video"], [0] * 5)
@example(["times run on"], [0, 0, 30, 0, 0])
@example([], [3, -3, -2, 0, 2])
def test_every_row_is_paired_rightly_or_refused(tmp_path_factory, damages, surplus):
    root = numbered(tmp_path_factory.mktemp("merged"))
    in_two_videos(root, surplus)
    for damage in damages:
        edit_table(root / EPISODES, DAMAGE[damage])
    assert following_the_advice(root) == list(range(5)) or any(surplus)


def test_videos_that_are_numbered_otherwise_than_their_tables_are_refused(tmp_path):
    videos = sorted(numbered(tmp_path, "v2.1").glob("videos/*/*/*"))
    contents = [video.read_bytes() for video in videos]
    for video, content in zip(videos[2:], [*contents[3:], contents[2]], strict=True):
        video.write_bytes(content)
    assert following_the_advice(tmp_path) == [0, 1]


@pytest.mark.parametrize("flags", [{}, {"episodes": [0, 1, 2, 3, 4]}, {"exclude_episodes": [5]}])
def test_the_unfinished_tables_of_a_crashed_recording_cost_nothing_else(tmp_path, capsys, flags):
    for table in list(numbered(tmp_path).rglob("file-000.parquet")):
        table.with_stem("file-001").write_bytes(table.read_bytes()[:400])
    assert frame_numbers(frames_of(load(tmp_path, **flags))[0]) == list(range(ENDS[-1]))
    assert "file-001.parquet cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_video_is_turned_as_its_tag_asks(tmp_path, turns):
    root = write_dataset(tmp_path, [3, 3], "v2.1")
    with av.open(str(root / f"videos/chunk-000/{CAMERA}/episode_000001.mp4"), "w") as container:
        frames, stream = [np.rot90(numbered_frame(n), -turns) for n in (3, 4, 5)], container.add_stream("libx264", 10)
        stream.height, stream.width = frames[0].shape[:2]
        stream.set_display_rotation(90 * turns)
        for frame in [*(av.VideoFrame.from_ndarray(frame.copy()) for frame in frames), None]:
            container.mux(stream.encode(frame))
    assert frame_numbers(frames_of(load(root))[0]) == list(range(6))


def test_an_array_of_depths_is_left_out_and_blocks_nothing(tmp_path):
    root, key = write_dataset(tmp_path, [2]), "observation.images.depth"
    edit_json(
        root / "meta/info.json", lambda info: info["features"].update({key: {"dtype": "uint16", "shape": [8, 8, 1]}})
    )
    edit_table(root / "data/chunk-000/file-000.parquet", lambda c: c.update({key: np.full((2, 8, 8, 1), 900).tolist()}))
    assert [camera.key for camera in load(root).cameras] == [CAMERA]
