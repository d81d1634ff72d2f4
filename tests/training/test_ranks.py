"""Real CPU ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import PROJECT, assert_same_weights, finish, free_port, metrics, outcomes, ranks, saved, tiny, torchrun

pytestmark = pytest.mark.slow

SPY = Path(__file__).with_name("spy.py")


def assert_no_gloo_threads_left(printed):
    """One that outlives the run hangs or aborts the process's exit, but too rarely for a test to wait for."""
    left = [line for line in printed.splitlines() if "Threads left:" in line]
    assert left
    assert [line for line in left if "gloo" in line] == []


@pytest.mark.parametrize("encoder", ["--policy.vision_backbone=frozen", "--policy.use_group_norm=true"])
def test_ranks_and_accumulation_do_not_change_the_result(toy, encoder):
    def flags(run, *more):
        exact = ["--policy.dropout=0", encoder, "--policy.teacher_forcing=false"]
        # Adam turns rounding into a step of the full rate, so the rates are tiny, and gradients are compared.
        rates = ["--policy.optimizer_lr=1e-7", "--policy.optimizer_vqvae_lr=1e-7", "--policy.n_vqvae_training_steps=3"]
        return [SPY, *tiny(toy, run, steps=6, device="cpu"), "--dataset.start_repeats=1", *exact, *rates, *more]

    finish([sys.executable, *flags("whole", "--batch_size=16")])
    finish([sys.executable, *flags("accumulated", "--batch_size=8", "--gradient_accumulation_steps=2")])
    printed = finish(
        [*torchrun(2), *flags("ranks", "--batch_size=8", "--policy.device=auto")], env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert printed.count("16 samples, shared by 2 processes") == 1
    assert_no_gloo_threads_left(printed)
    whole, accumulated, first, second = (
        torch.load(f"{n}.pt") for n in ("whole-0", "accumulated-0", "ranks-0", "ranks-1")
    )

    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert first["wrote"]
    assert second["wrote"] == []
    assert all(
        torch.equal(torch.cat(parts), both)
        for *parts, both in zip(first["samples"], second["samples"], whole["samples"], strict=True)
    )
    assert len(torch.cat(first["samples"][:2] + second["samples"][:2]).unique(dim=0)) == 32
    for run, record in (("accumulated", accumulated), ("ranks", first)):
        for line, wanted in zip(metrics(run), metrics("whole"), strict=True):
            assert (line.pop("phase"), line["lr"]) == (wanted.pop("phase"), wanted["lr"])
            assert line == pytest.approx(wanted, rel=1e-3)
        for gradient, wanted in zip(record["gradients"], whole["gradients"], strict=True):
            assert (gradient - wanted).norm() < 1e-3 * wanted.norm()
        torch.testing.assert_close(*(r["weights"][-1]["tokenizer.quantizer.codebooks"] for r in (record, whole)))


@pytest.mark.parametrize("encoder", ["frozen", "small"])
def test_a_derived_batch_is_shared_among_the_ranks_even_unevenly_and_with_batch_norm(toy, encoder):
    def flags(run):
        given = [flag for flag in tiny(toy, run, steps=5, device="cpu") if not flag.startswith("--batch_size")]
        rates = ["--policy.optimizer_lr=1e-7", "--policy.optimizer_vqvae_lr=1e-7", "--policy.n_vqvae_training_steps=2"]
        return [SPY, *given, "--policy.dropout=0", f"--policy.vision_backbone={encoder}", *rates]

    finish([sys.executable, *flags("alone")])
    assert "32 samples, shared by 3 processes" in finish([*torchrun(3), *flags("ranks")])
    alone, *shares = (torch.load(f"{name}.pt") for name in ("alone-0", "ranks-0", "ranks-1", "ranks-2"))
    assert [len(share["samples"][-1]) for share in shares] == [11, 11, 10]
    assert [share["n_encoded"] for share in shares] == [n * alone["n_encoded"] // 32 for n in (11, 11, 10)]
    pairs = zip(shares[0]["gradients"], alone["gradients"], strict=True)
    errors = [(gradient - wanted).norm() / wanted.norm() for gradient, wanted in pairs]
    # Rounding now and then tips a unit over a ReLU's kink, in one step. A wrong share would show in every step.
    assert max(*errors[:2], min(errors[2:])) < 1e-4
    assert max(errors) < 2e-2
    assert [line["loss"] for line in metrics("ranks")] == pytest.approx([n["loss"] for n in metrics("alone")], rel=1e-3)
    for share in shares:
        torch.testing.assert_close(share["weights"][-1], alone["weights"][-1], atol=1e-3, rtol=1e-3)
    assert Path("ranks/train_config.json").read_text() == Path("alone/train_config.json").read_text()


def test_accelerate_launches_ranks_that_share_rollouts_without_changing_the_score(cli):
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        "--mixed_precision=bf16",
    ]
    launcher += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", "-m", "vqtrain"]
    printed = finish(
        [*launcher, "--policy.device=cpu", "--steps=30", "--batch_size=4", "--eval.n_episodes=25", "--output_dir=run"]
    )
    assert "bf16" in printed
    assert "shared by 2 processes" in printed
    cli(
        "eval",
        "--policy.path=run",
        "--policy.device=cpu",
        "--env.type=demo",
        "--eval.n_episodes=25",
        "--output_dir=alone",
    )
    shared, alone = (json.loads(Path(folder, "eval.json").read_text()) for folder in ("run", "alone"))
    assert shared["episodes"] == alone["episodes"]
    assert "shared by" not in cli(
        "--resume=true", "--output_dir=run", "--steps=31", "--batch_size=8", "--policy.device=cpu"
    )
    assert metrics("run")[-1]["samples"] == 31 * 8


def test_two_launchers_with_their_own_caches_train_and_resume(toy, tmp_path):
    def on_two_machines(*flags):
        launcher = [*torchrun(1), "--nnodes=2"]
        processes = [
            subprocess.Popen(
                [*launcher, f"--node_rank={node}", PROJECT / "src/vqtrain/__main__.py", *flags],
                env=os.environ | {"VQTRAIN_CACHE": str(tmp_path / f"cache{node}")},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for node in (0, 1)
        ]
        statuses, printed = outcomes(processes)
        assert statuses == [0, 0], printed

    on_two_machines(*tiny(toy, "run", device="cpu"), "--save_freq=1")
    assert [len(list(tmp_path.glob(f"cache{node}/frames/*.rgb"))) for node in (0, 1)] == [1, 1]
    on_two_machines(
        "--resume=true", "--checkpoint_path=run/checkpoints/000001", "--output_dir=branch", "--policy.device=cpu"
    )
    assert saved("branch")[0] == 2
    assert_same_weights("run", "branch")


def test_when_one_rank_raises_the_other_exits(toy, monkeypatch):
    monkeypatch.setenv("FAIL_AT", "4")
    with ranks(2, tiny(toy, "run", device="cpu"), [sys.executable, SPY]) as processes:
        statuses, printed = outcomes(processes)
    assert statuses == [1, 1], printed
    assert "a bug on one rank" in printed
    assert "Lost contact with another rank" in printed
    assert_no_gloo_threads_left(printed)


def test_a_mistake_is_told_once_and_every_rank_exits_with_2():
    with ranks(2, tiny("nowhere", "run", device="cpu")) as processes:
        statuses, printed = outcomes(processes)
    assert statuses == [2, 2]
    assert printed.count("There is no folder") == 1
    assert "Traceback" not in printed


def test_a_launcher_that_would_start_one_process_of_two_is_refused(toy):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=2", "-m", "vqtrain"]
    assert "torchrun --nproc_per_node=2" in finish([*launcher, *tiny(toy, "run")], status=1)
    assert saved("run") == []
