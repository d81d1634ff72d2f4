"""Clocks that disagree are warned of."""

import pytest

from support import CAMERA, edit_json, edit_table, load, numbered_frame, write_dataset, write_video


def declare_another_rate(root):
    edit_json(root / "meta/info.json", lambda info: info.update(fps=30))


def leave_a_gap(root):
    frames = [*range(20), *range(70, 90)]
    edit_table(root / "data/chunk-000/episode_000000.parquet", lambda columns: columns.update(frame_index=frames))


def slow_the_video(root):
    write_video(root / f"videos/chunk-000/{CAMERA}/episode_000000.mp4", list(map(numbered_frame, range(41))), fps=6)


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [(declare_another_rate, "timestamps say 10"), (leave_a_gap, "missing from episode 0"), (slow_the_video, "may lag")],
)
def test_a_doubtful_clock_is_warned_of(tmp_path, capsys, spoil, warning):
    root = write_dataset(tmp_path / "data", [40], "v2.1")
    load(root)
    assert not capsys.readouterr().err
    spoil(root)
    load(root)
    assert warning in capsys.readouterr().err
