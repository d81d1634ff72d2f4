"""Train, kill, resume and export, with files held open as a virus scanner holds them. `make test-windows` runs this."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO

import numpy as np

VQTRAIN = [sys.executable, "-m", "vqtrain"]
FLAGS = ["--config_path=demo", "--steps=120", "--save_freq=20", "--batch_size=8", "--policy.n_vqvae_training_steps=10"]
FLAGS += ["--env_eval_freq=0", "--eval_steps=0", "--resume=true", "--policy.device=cpu"]
WEIGHTS = "checkpoints/000120/pretrained_model/model.safetensors"


def start(command: list[str] | str, log: IO[bytes]) -> subprocess.Popen:
    """Text is run by the shell, as if pasted. It prints to a file, since Wine's services would keep a pipe open."""
    return subprocess.Popen(command, shell=isinstance(command, str), stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def finish(command: list[str] | str) -> str:
    with tempfile.TemporaryFile() as log:
        status = start(command, log).wait(timeout=600)
        log.seek(0)
        printed = log.read().decode(errors="replace")
    if status:
        sys.exit(f"{command} failed:\n{printed}")
    return printed


def expect(is_true: bool, what: str) -> None:
    if not is_true:
        sys.exit(f"FAILED: {what}")
    print(f"ok: {what}", flush=True)


def scan(run: Path, stop: threading.Event, scanned: set[Path]) -> None:
    """Opens each new checkpoint's config for half a second."""
    while not stop.wait(0.001):
        with contextlib.suppress(OSError):
            for file in set(run.glob("checkpoints/.*.partial/pretrained_model/config.json")) - scanned:
                with file.open("rb"):
                    scanned.add(file)
                    time.sleep(0.5)


def train_kill_and_resume(straight: Path, run: Path) -> None:
    finish([*VQTRAIN, *FLAGS, f"--output_dir={straight}"])
    with tempfile.TemporaryFile() as log:
        process = start([*VQTRAIN, *FLAGS, f"--output_dir={run}"], log)
    while process.poll() is None and not (run / "checkpoints/000040").exists():
        time.sleep(0.01)
    process.kill()
    process.wait()
    expect((run / "checkpoints/000040").exists() and not (run / WEIGHTS).exists(), "a run was killed on its way")

    stop, scanned = threading.Event(), set()
    threading.Thread(target=scan, args=(run, stop, scanned), daemon=True).start()
    with (run / "metrics.jsonl").open("rb"):
        finish([*VQTRAIN, *FLAGS, f"--output_dir={run}"])
    stop.set()
    expect(bool(scanned), "it resumed while other programs had its files open")
    expect((run / WEIGHTS).read_bytes() == (straight / WEIGHTS).read_bytes(), "its weights are a straight run's")


def export(run: Path) -> None:
    printed = finish([*VQTRAIN, "export", f"--policy.path={run}", "--format=lerobot", "--output_dir=for lerobot"])
    flags = next(line for line in printed.splitlines() if "lerobot-rollout" in line).split("lerobot-rollout")[1]
    Path("echo_flags.py").write_text("import sys; print(*sys.argv[1:], sep='\\n')")
    words = finish(f'"{sys.executable}" echo_flags.py {flags}').splitlines()
    expect("--policy.path=for lerobot" in words and words[-1].endswith("30}}"), "the shell reads the printed command")

    finish([*VQTRAIN, "export", f"--policy.path={run}", "--format=onnx", "--output_dir=onnx"])
    sys.path.insert(0, "onnx")
    from onnx_policy import OnnxPolicy

    policy = OnnxPolicy("onnx", force=True)
    seen = {vector["key"]: np.zeros(len(vector["names"])) for vector in policy.spec["states"]}
    seen |= {camera["key"]: np.zeros((*camera["recorded"], 3), np.uint8) for camera in policy.spec["cameras"]}
    expect(bool(np.isfinite(policy.select_action(seen)).all()), "the ONNX export acts")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
        os.environ["VQTRAIN_CACHE"] = str(Path(folder, "cache"))
        train_kill_and_resume(Path("straight"), Path("my run"))
        export(Path("my run"))
