"""A run outlives its terminal, its copies and its odd names."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support import (
    VQTRAIN,
    edit_json,
    edit_table,
    finish,
    has_logged,
    outcomes,
    ranks,
    saved,
    tiny,
    wait_until,
    write_dataset,
)


@pytest.fixture
def hangups_heard():
    """Tests that run under nohup themselves would hand it down to every child."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


@pytest.mark.slow
@pytest.mark.usefixtures("hangups_heard")
@pytest.mark.parametrize(("prefix", "status"), [([], 128 + signal.SIGHUP), (["nohup"], 0)])
def test_a_closed_terminal_saves_and_stops_unless_under_nohup(toy, prefix, status):
    with ranks(1, tiny(toy, "run", steps=120), program=[*prefix, *VQTRAIN]) as processes:
        wait_until(has_logged("run", 2), *processes)
        processes[0].send_signal(signal.SIGHUP)
        assert outcomes(processes)[0] == [status]
    assert (saved("run")[-1] == 120) == (status == 0)


@pytest.mark.slow
def test_a_run_starts_with_its_streams_closed(toy):
    finish(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *VQTRAIN, *tiny(toy, "run", steps=2)])
    assert saved("run") == [1, 2]


@pytest.mark.slow
def test_a_finished_run_refuses_other_data_but_needs_none(cli, tmp_path):
    cli(*tiny(write_dataset(tmp_path / "data"), "run"))
    shutil.move("data", "moved")
    resume = ["--resume=true", "--output_dir=run"]
    assert "is complete" in cli(*resume)
    assert "is complete" in cli(*resume, "--dataset.root=moved")
    other = write_dataset(tmp_path / "other", [6, 8, 6])
    assert "not the data that the run began with" in cli(*resume, f"--dataset.root={other}", status=2)
    write_dataset(tmp_path / "data", [6, 8, 7, 9])  # One more episode is recorded.
    assert "not the data that the run began with" in cli(*resume, status=2)


@pytest.mark.slow
def test_copies_in_place_of_the_links_do_not_go_stale(cli, toy):
    cli(*tiny(toy, "run"))
    shutil.copytree("run", "copy", symlinks=False)
    cli("--resume=true", "--output_dir=copy", "--steps=10")
    assert Path("copy/checkpoints/last").resolve().name == "000010"
    assert Path("copy/checkpoints/best").is_symlink()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, names must be Unicode")
def test_a_folder_whose_name_is_not_utf8_resumes(cli, toy):
    run = os.fsdecode(b"caf\xe9")
    cli(*tiny(toy, run))
    assert "after step 8" in cli("--resume=true", f"--output_dir={run}", "--steps=10")


@pytest.mark.slow
def test_a_joints_name_cannot_forge_a_line_or_turn_the_text(cli, tmp_path):
    root = write_dataset(tmp_path / "data", [6] * 5, cameras={})
    edit_table(root / "data/chunk-000/file-000.parquet", lambda c: c.update(action=[[1, a[0]] for a in c["action"]]))
    edit_json(root / "meta/info.json", lambda i: i["features"]["action"].update(names=["a\nforged", "b\u202e"]))
    for printed in (cli(*tiny(root, "run")), cli("check", f"--dataset.root={root}")):
        assert "a\\nforged" in printed
        assert "\nforged" not in printed
        assert "\u202e" not in printed


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.toml", "[env.kwargs]\nday = 2026-01-01", "quote a date"),
        ("c.toml", f"[env.kwargs]\nx = {'[' * 300}{']' * 300}", "20 levels"),
        ("c.yaml", "job_name: x\n" + "# padding\n" * 30_000, "256 KiB of YAML"),
    ],
    ids=["date", "nested", "large"],
)
def test_a_config_beyond_the_limits_is_refused(cli, name, text, message):
    Path(name).write_text(text)
    assert message in cli(f"--config_path={name}", status=2)
