import contextlib
import json
import sqlite3
from pathlib import Path

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import VQTRAIN, finish, metrics, saved, tiny

pytestmark = pytest.mark.slow


def test_both_real_clients_continue_one_run_across_a_resume(cli, toy, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    printed = cli(*tiny(toy, "run"), "--tensorboard.enable", "--wandb.enable", "--wandb.mode=offline")
    printed += cli("--resume=true", "--output_dir=run", "--steps=11")
    assert "failed" not in printed

    events = EventAccumulator("run/tensorboard").Reload().Scalars("transformer/loss")
    assert {event.step: event.value for event in events} == pytest.approx(
        {line["step"]: line["loss"] for line in metrics("run")[2:]}
    )
    run_id = json.loads(Path("run/checkpoints/last/training_state/position.json").read_text())["run_id"]
    logs = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{run_id}.wandb"}
    assert any(b"transformer/loss" in log.read_bytes() for log in logs)


def test_a_tracker_that_fails_does_not_end_the_run(cli, toy):
    Path("run").mkdir()
    Path("run/tensorboard").touch()
    assert "tensorboard failed" in cli(*tiny(toy, "run"), "--tensorboard.enable")
    assert saved("run")[-1] == 8


def test_trackio_continues_one_run_on_this_machine(toy, tmp_path):
    home = {"TRACKIO_DIR": str(tmp_path / "trackio")}
    printed = finish([*VQTRAIN, *tiny(toy, "run", steps=4), "--trackio.enable"], env=home)
    printed += finish([*VQTRAIN, "--resume=true", "--output_dir=run", "--steps=6"], env=home)
    assert "failed" not in printed
    with contextlib.closing(sqlite3.connect(tmp_path / "trackio/vqtrain.db")) as database:
        logged = database.execute("select distinct run_name, step from metrics").fetchall()
    assert (len({name for name, _ in logged}), sorted(step for _, step in logged)) == (1, [1, 2, 3, 4, 5, 6])


def test_wandb_hears_that_a_run_failed_and_gets_no_local_path(cli, toy, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    endings, finish_run = [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda run, **how: endings.append(how) or finish_run(run, **how))
    cli(*tiny(toy, "run"), "--wandb.enable", "--wandb.mode=offline", "--policy.optimizer_lr=1e15", status=1)
    assert endings == [{"exit_code": 1}]
    [log] = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert str(toy).encode() not in log.read_bytes()
