import os
import shutil
import signal
from types import SimpleNamespace

import pytest

from vqtrain.data.frames.video import VideoFile
from vqtrain.errors import UsageError

from support import CAMERA, encoded, frame_numbers, frames_of, load, outcomes, ranks, tiny, wait_until, write_dataset

pytestmark = pytest.mark.usefixtures("empty_cache")


def test_frames_are_decoded_once_wherever_the_dataset_moves_and_it_is_never_written_to(tmp_path, monkeypatch):
    root = write_dataset(tmp_path / "data")
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    load(root)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before
    monkeypatch.setattr(VideoFile, "read", None)
    assert frame_numbers(frames_of(load(shutil.move(root, tmp_path / "moved")))[0]) == list(range(21))


def test_a_change_that_keeps_size_and_time_is_noticed(tmp_path):
    root = write_dataset(tmp_path / "data", [4, 4], "v2.1")
    videos = sorted(root.rglob("*.mp4"))
    contents = [path.read_bytes().ljust(5000, b"\0") for path in videos]
    for order, wanted in ((1, [0, 1, 2, 3, 4, 5, 6, 7]), (-1, [4, 5, 6, 7, 0, 1, 2, 3])):
        for path, content in zip(videos, contents[::order], strict=True):
            path.write_bytes(content)
            os.utime(path, (0, 0))
        assert frame_numbers(frames_of(load(root))[0]) == wanted


def test_a_cut_cache_is_rebuilt(toy, empty_cache):
    load(toy)
    os.truncate(next(empty_cache.rglob("*.rgb")), 1000)
    assert frame_numbers(frames_of(load(toy))[0]) == list(range(56))


def test_a_build_that_is_killed_is_done_again_by_one_process_while_the_others_wait(tmp_path, empty_cache):
    root = write_dataset(tmp_path / "data", [400], cameras={CAMERA: (240, 320)}, cell=encoded)
    with ranks(1, tiny(root, "run")) as [process]:
        wait_until(lambda: list(empty_cache.glob("frames/*.partial")), process)
        process.send_signal(signal.SIGKILL)
    assert not list(empty_cache.rglob("*.rgb"))
    with (
        ranks(1, ["check", f"--dataset.root={root}"]) as first,
        ranks(1, ["check", f"--dataset.root={root}"]) as second,
    ):
        statuses, printed = outcomes(first + second)
    assert (statuses, printed.count("400/400")) == ([0, 0], 1)
    assert frame_numbers(frames_of(load(root))[0]) == list(range(400))
    assert not list(empty_cache.glob("frames/*.partial"))


def test_a_cache_that_would_not_fit_is_refused_beforehand(toy, empty_cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(UsageError, match=r"needs 0\.3 MB.*--policy\.image_size.*VQTRAIN_CACHE"):
        load(toy)
    assert not list(empty_cache.rglob("*.rgb"))
