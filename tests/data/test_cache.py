import gc
import os
import shutil
import signal
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from vqtrain.data.frames.pack import Pack, PackWriter
from vqtrain.data.frames.video import VideoFile
from vqtrain.errors import RunError, UsageError

from support import (
    CAMERA,
    assert_same_weights,
    encoded,
    frame_numbers,
    frames_of,
    has_logged,
    load,
    numbered_frame,
    outcomes,
    ranks,
    tiny,
    wait_until,
    write_dataset,
)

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


@pytest.mark.slow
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


@pytest.mark.parametrize("place", [0, 100_000, -20, -3])
def test_a_cache_damaged_at_the_same_size_and_time_is_rebuilt(toy, empty_cache, place):
    load(toy)
    [file] = empty_cache.rglob("*.rgb")
    sound, before = file.read_bytes(), file.stat()
    damaged = bytearray(sound)
    damaged[place] ^= 1
    file.write_bytes(damaged)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert frame_numbers(frames_of(load(toy))[0]) == list(range(56))
    assert [path.read_bytes() == bytes(damaged) for path in empty_cache.rglob("*.rgb")] == [False]


@pytest.mark.slow
def test_a_cache_that_is_cut_under_a_run_ends_it_with_a_message_and_it_resumes(toy, empty_cache, cli):
    reads_at_every_step = ["--policy.n_vqvae_training_steps=2", "--policy.vision_backbone=small"]
    with ranks(1, [*tiny(toy, "run", steps=100_000), *reads_at_every_step]) as [process]:
        wait_until(has_logged("run", 5), process)
        os.truncate(next(empty_cache.rglob("*.rgb")), 0)
        statuses, printed = outcomes([process])
    assert statuses == [RunError.exit_status]
    assert "was cut short while in use" in printed and "Traceback" not in printed
    assert "Finished" in cli("--resume=true", "--output_dir=run", "--steps=6")


@pytest.mark.parametrize(
    "layout", [{"version": "v2.1"}, {"g": "4", "bf": "0", "qp": "0", "sc_threshold": "0"}, {"cell": encoded}]
)
def test_added_episodes_alone_are_decoded_even_in_a_shared_file(tmp_path, capsys, layout):
    load(write_dataset(tmp_path / "before", [8] * 5, **layout))
    assert "40/40" in capsys.readouterr().out
    grown = write_dataset(tmp_path / "after", [8] * 7, **layout)
    assert frame_numbers(frames_of(load(grown))[0]) == list(range(56))
    assert "16/16" in capsys.readouterr().out
    assert frame_numbers(frames_of(load(grown, episodes=[1, 6]))[0]) == [*range(8, 16), *range(48, 56)]
    assert "Caching" not in capsys.readouterr().out


def test_another_decoder_decodes_again(toy, monkeypatch, capsys):
    load(toy)
    monkeypatch.setattr(av, "__version__", "14.0.0")
    load(toy)
    assert capsys.readouterr().out.count("56/56") == 2


@pytest.mark.slow
def test_what_was_used_longest_ago_is_dropped_but_never_what_is_in_use(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VQTRAIN_CACHE_GB", str(3.5 * 10 * 32 * 48 * 3 / 1e9))
    roots = [
        write_dataset(tmp_path / str(n), [10], draw=lambda key, row, n=n: numbered_frame(10 * n + row))
        for n in range(5)
    ]

    def is_decoded(n):
        capsys.readouterr()
        load(roots[n])
        gc.collect()
        return "Caching" in capsys.readouterr().out

    in_use = load(roots[0])
    assert [is_decoded(n) for n in (1, 2, 1, 3)] == [True, True, False, True]
    assert [is_decoded(n) for n in (0, 1, 3, 2)] == [False, False, False, True]
    assert frame_numbers(frames_of(in_use)[0]) == list(range(10))


@given(arrays(np.uint8, st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(1, 9), st.just(3))), st.booleans())
def test_a_pack_gives_back_exactly_what_it_took(tmp_path_factory, frames, is_compressed):
    with (tmp_path_factory.mktemp("pack") / "partial").open("wb") as file:
        writer = PackWriter(file, is_compressed)
        for row in reversed(range(len(frames))):
            writer.add(frames[row], [(7, row), (8, row)])
        pack = Pack(writer.finish({7}))
    assert list(pack.episodes) == [7] and pack.is_intact(7)
    np.testing.assert_array_equal(pack.take(pack.episodes[7], frames.shape[1:3]), frames)


@pytest.mark.slow
def test_frames_beyond_the_limit_are_compressed_and_a_run_cannot_tell(toy, empty_cache, monkeypatch, cli):
    cli(*tiny(toy, "raw"), "--save_freq=4")
    shutil.rmtree(empty_cache)
    monkeypatch.setenv("VQTRAIN_CACHE_GB", "0.0001")
    shutil.copytree("raw", "resumed", symlinks=True, ignore=shutil.ignore_patterns("000008"))
    assert "compressed" in cli("--resume=true", "--output_dir=resumed")
    assert_same_weights("raw", "resumed")
    assert sum(path.stat().st_size for path in empty_cache.glob("frames/*")) < 100_000


def test_a_small_disk_gets_compressed_frames_and_a_full_one_a_refusal(toy, empty_cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match=r"Even compressed.*--policy\.image_size.*VQTRAIN_CACHE"):
        load(toy)
    assert [path.name for path in empty_cache.glob("frames/*")] in ([], [".lock"])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    assert frame_numbers(frames_of(load(toy))[0]) == list(range(56))


def test_a_limit_that_is_no_number_is_refused(toy, monkeypatch):
    monkeypatch.setenv("VQTRAIN_CACHE_GB", "20 GB")
    with pytest.raises(UsageError, match="VQTRAIN_CACHE_GB must be a number"):
        load(toy)


def test_files_that_the_cache_did_not_write_stay(toy, empty_cache, monkeypatch):
    monkeypatch.setenv("VQTRAIN_CACHE_GB", "0")
    theirs = [empty_cache / "frames" / name for name in ("day1.tar.zst", "cam0.rgb", "day-2.rgb", "film.partial")]
    theirs[0].parent.mkdir(parents=True)
    for path in theirs:
        path.write_bytes(b"the only copy")
    load(toy)
    assert [path.read_bytes() for path in theirs] == [b"the only copy"] * 4


@pytest.mark.slow
def test_each_demo_keeps_its_own_frames_as_files_come_and_go(tmp_path):
    import h5py

    random, root, present = np.random.default_rng(0), tmp_path / "data", {}
    root.mkdir()
    for _ in range(12):
        name = f"{random.choice(list('abcd'))}.hdf5"
        if name in present and len(present) > 1 and random.random() < 0.5:
            (root / name).unlink()
            del present[name]
        else:
            present[name] = random.integers(2**16, size=random.integers(1, 4)).tolist()
            with h5py.File(root / name, "w") as file:
                for index, number in enumerate(present[name]):
                    columns = {"actions": np.full((3, 1), float(number)), "obs/joints": random.random((3, 2))}
                    file.create_group(f"data/demo_{index}").update(
                        columns | {"obs/image": [numbered_frame(number)] * 3}
                    )
        dataset = load(root, fps=10, mend_wild_values=False)
        assert frame_numbers(frames_of(dataset)[0]) == dataset.actions[:, 0].tolist()
