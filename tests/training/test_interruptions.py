"""Things done to the real command, with dropout and augmentation on."""

import resource
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

from support import (
    DEVICE,
    PROJECT,
    VQTRAIN,
    assert_same_weights,
    finish,
    has_logged,
    metrics,
    outcomes,
    ranks,
    saved,
    tiny,
    wait_until,
)

pytestmark = pytest.mark.slow

BOUNDARY, STEPS = 40, 90


def flags(root, run, device=DEVICE):
    return [
        *tiny(root, run, STEPS, device),
        f"--policy.n_vqvae_training_steps={BOUNDARY}",
        "--save_freq=8",
        "--resume=true",
    ]


@pytest.mark.parametrize("n_ranks", [1, 3])
def test_whatever_stops_a_run_the_same_command_finishes_it_exactly(toy, n_ranks):
    device = DEVICE if n_ranks == 1 else "cpu"
    with ranks(n_ranks, flags(toy, "straight", device)) as processes:
        assert outcomes(processes)[0] == [0] * n_ranks

    # Before, at and after the phase change; to the last rank alone, or to all.
    blows = [
        (3, signal.SIGUSR1, slice(-1, None)),
        (BOUNDARY, signal.SIGKILL, slice(-1, None)),
        (55, signal.SIGTERM, slice(None)),
    ]
    for step, number, victims in blows:
        with ranks(n_ranks, flags(toy, "run", device)) as processes:
            wait_until(has_logged("run", step), *processes)
            for process in processes[victims]:
                process.send_signal(number)
            statuses, printed = outcomes(processes)
        if number == signal.SIGKILL:
            assert statuses == [1] * (n_ranks - 1) + [-number], printed
        else:
            assert statuses == [128 + number] * n_ranks, printed
            assert printed.count(f"Stopped by {number.name} at step {saved('run')[-1]}, and saved") == 1
    with ranks(n_ranks, flags(toy, "run", device)) as processes:
        assert outcomes(processes)[0] == [0] * n_ranks
    assert_same_weights("run", "straight")
    assert metrics("run") == metrics("straight")
    assert metrics("run", evaluations=True) == metrics("straight", evaluations=True)
    assert [line["step"] for line in metrics("run")] == list(range(1, STEPS + 1))


def test_seeded_random_kills(toy):
    script = [
        sys.executable,
        PROJECT / "scripts/kill_test.py",
        "--kills=3",
        "--",
        *tiny(toy, "unused", 150),
        "--save_freq=2",
    ]
    assert "3 kills: the final weights are identical" in finish(script)


def test_ctrl_c_during_evaluation_saves_and_the_printed_command_finishes_the_run(cli):
    arguments = ["--steps=12", "--eval.n_episodes=100000", "--eval_steps=0", "--env_eval_freq=5", "--log_freq=1"]
    with ranks(1, [*arguments, "--output_dir=my run"]) as [process]:
        wait_until(has_logged("my run", 5), process)
        assert "Another run is writing" in cli("--resume=true", "--output_dir=my run", status=2)
        process.send_signal(signal.SIGINT)
        statuses, printed = outcomes([process])
    assert (statuses, saved("my run")) == ([130], [3, 5])
    program, *resume = shlex.split(printed.splitlines()[-1])
    assert program == "vqtrain"
    cli(*resume, "--eval.n_episodes=2")
    assert [line["step"] for line in metrics("my run", evaluations=True)] == [5, 10, 12]


def test_a_second_ctrl_c_exits_at_once(toy):
    program = (
        "import time, vqtrain.training.run_folder as f, vqtrain.cli.main as m;"
        "f.RunFolder.save = lambda *a: (open('saving', 'w'), time.sleep(1000)); m.run()"
    )
    with ranks(1, flags(toy, "run"), [sys.executable, "-c", program]) as [process]:
        wait_until(Path("saving").exists, process)
        process.send_signal(signal.SIGINT)
        assert any("second Ctrl+C" in line for line in iter(process.stdout.readline, ""))
        time.sleep(0.1)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(100) == 130


def test_a_full_disk_leaves_earlier_checkpoints_whole(cli, toy):
    from_scratch = "--policy.vision_backbone=small"  # Its weights are smaller than their optimizer state.
    cli(*flags(toy, "straight"), from_scratch)
    # Phase 1's files fit under this limit, and phase 2's optimizer state does not.
    limit = Path("straight/checkpoints/000090/training_state/optimizers.safetensors").stat().st_size - 1
    printed = finish(
        [*VQTRAIN, *flags(toy, "run"), from_scratch],
        1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "Cannot write to run" in printed
    assert "last good checkpoint is run/checkpoints/000040" in printed
    assert "Traceback" not in printed
    assert list(Path("run").rglob("*.partial")) == []
    assert "after step 40" in cli(*flags(toy, "run"))
    assert_same_weights("run", "straight")


def test_a_signal_to_one_rank_ends_the_others_evaluation_too():
    arguments = ["--steps=4", "--batch_size=2", "--eval.n_episodes=1000000", "--policy.device=cpu", "--output_dir=run"]
    with ranks(3, arguments) as processes:
        wait_until(lambda: 4 in saved("run"), *processes)
        processes[1].send_signal(signal.SIGTERM)
        statuses, printed = outcomes(processes)
    assert statuses == [143] * 3, printed
    assert "-m vqtrain --resume=true --output_dir=run --policy.device=cpu" in printed
    assert metrics("run", evaluations=True) == []
