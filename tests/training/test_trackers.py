import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import metrics, saved, tiny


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
