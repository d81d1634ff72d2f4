"""However a dataset was merged, cut or renumbered, each row gets its own frame or is refused."""

import contextlib
import io
import re
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vqtrain.errors import UsageError

from support import (
    CAMERA,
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


def following_the_advice(root, may_warn=False):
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
            is_told = may_warn and "more frames than the times" in warnings.getvalue()
            assert is_told or frame_numbers(frames_of(dataset)[0]) == dataset.state[:, 0].tolist()
            return list(dataset.episodes)


def rolled(*names):
    return lambda columns, n: columns.update(
        {name: np.roll(columns[name], 1 + n % 4) for name in names if name in columns}
    )


def set_one(name, change):
    return lambda columns, n: name in columns and columns[name].__setitem__(n, change(columns[name][n]))


# Each takes the table of episodes, and a number from 0 to 4.
DAMAGE = {
    "times run on": lambda c, n: c.update({FROM: (ENDS - LENGTHS) / 10, TO: ENDS / 10}),
    "all in one video": lambda c, n: c.update({FILE: [n % 2] * 5}),
    "videos exchanged": lambda c, n: c.update({FILE: 1 - np.array(c[FILE])}),
    "one in the other video": set_one(FILE, lambda file: 1 - file),
    "times are zero": lambda c, n: c.update({FROM: [0.0] * 5, TO: [0.0] * 5}),
    "times in frames": lambda c, n: c.update({name: np.array(c[name]) * 10 for name in (FROM, TO) if name in c}),
    "times at another rate": lambda c, n: c.update({name: np.array(c[name]) / 3 for name in (FROM, TO) if name in c}),
    "one starts late": set_one(FROM, lambda time: time + 0.4),
    "one starts early": set_one(FROM, lambda time: time - 0.3),
    "one has no start": set_one(FROM, lambda time: np.nan),
    "times of other episodes": rolled(FROM, TO),
    "places of other episodes": rolled(FILE, FROM, TO),
    "renumbered": rolled("episode_index"),
    "no ends": lambda c, n: c.pop(TO, None),
    "stale lengths": rolled("length"),
}


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from(list(DAMAGE)), st.integers(0, 4), max_size=2),
    st.sampled_from([(0,) * 5, (0, 0, 2, 0, 0), (2,) * 5]),
)
@example({"times run on": 0, "all in one video": 1}, (0,) * 5)
@example({"times run on": 0}, (0, 0, 30, 0, 0))
@example({"all in one video": 1, "one in the other video": 3}, (0,) * 5)
@example({"one starts late": 4, "times of other episodes": 2}, (0,) * 5)
@example({"one in the other video": 0, "times are zero": 0}, (0,) * 5)
@example({"places of other episodes": 2, "times run on": 0}, (0,) * 5)
@example({}, (3, -3, -2, 0, 2))
def test_every_row_is_paired_correctly_or_refused(tmp_path_factory, damages, surplus):
    """Under any two faults, of which a surplus of frames is one. Three can look just like a valid dataset."""
    if not (original := tmp_path_factory.getbasetemp() / f"surplus {surplus}").exists():
        in_two_videos(numbered(original), surplus)
    root = shutil.copytree(original, tmp_path_factory.mktemp("merged") / "data")
    damages = dict(list(damages.items())[: 2 - any(surplus)])
    for damage, number in damages.items():
        edit_table(root / EPISODES, lambda columns: DAMAGE[damage](columns, number))  # noqa: B023
    usable = following_the_advice(root, may_warn=any(surplus) and "times run on" in damages)
    if not any(surplus) and damages.keys() <= {
        "times run on",
        "all in one video",
        "times are zero",
        "no ends",
        "stale lengths",
    }:
        assert usable == list(range(5))


def test_videos_that_are_numbered_differently_from_their_tables_are_refused(tmp_path):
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


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV cannot write the tag")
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


def with_a_column_twice(path):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        pq.write_table(table.append_column(table.field(0), table.column(0)), path)
    else:
        path.write_bytes(path.read_bytes() * 2)


def next_number(path):
    return path.with_stem(re.sub(r"\d$", "9", path.stem) if path.stem[-1].isdigit() else f"{path.stem}9")


MISHAPS = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3]),
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "lost": lambda path: path.unlink(),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a dead link": lambda path: (path.unlink(), path.symlink_to("gone")),
    "repeated within": with_a_column_twice,
    "copied by a file manager": lambda path: shutil.copy(path, path.with_stem(f"{path.stem} (1)")),
    "copied to a later number": lambda path: shutil.copy(path, next_number(path)),
    "half copied to a later number": lambda path: next_number(path).write_bytes(path.read_bytes()[:100]),
    "left a temporary file": lambda path: path.with_name(f"tmp_{path.name}").write_bytes(path.read_bytes()[:100]),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Both versions. In v3.0, episodes 0 and 1 have their files, and the rest theirs."""
    roots = {version: numbered(tmp_path_factory.mktemp("original"), version) for version in ("v2.1", "v3.0")}
    in_two_videos(roots["v3.0"], [0] * 5)
    edit_table(roots["v3.0"] / EPISODES, lambda columns: columns.update({"data/file_index": FILES}))
    for path in list(roots["v3.0"].rglob("*.parquet")):
        table = pq.read_table(path)
        for file in (0, 1):
            pq.write_table(
                table.filter(np.take(FILES, table["episode_index"]) == file), path.with_stem(f"file-00{file}")
            )
    return roots


@pytest.mark.slow
@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize(
    ("version", "pattern", "at_stake"),
    [
        ("v2.1", "data/*/*2.parquet", [2]),
        ("v2.1", "videos/*/*/*2.mp4", [2]),
        ("v2.1", "meta/episodes.jsonl", []),
        *(
            ("v3.0", f"{folder}/**/*{file}.*", held)
            for folder in ("data", "videos", "meta/episodes")
            for file, held in enumerate([[0, 1], [2, 3, 4]])
        ),
    ],
)
def test_damage_to_one_file_costs_no_episode_of_another(tmp_path, originals, version, pattern, at_stake, mishap):
    [path] = shutil.copytree(originals[version], tmp_path / "data").glob(pattern)
    MISHAPS[mishap](path)
    assert set(following_the_advice(tmp_path / "data")) >= set(range(5)) - set(at_stake)
