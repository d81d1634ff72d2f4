"""Kill one run at seeded random moments, resume it each time, and compare its end with an unbroken run's.

    python scripts/kill_test.py --kills=100 -- [vqtrain's flags]

A tenth of the kills, the first among them, fall in a cache build. The others fall a random fraction of a second after
a random step, so that a short --save_freq puts many of them inside a save.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

DEMO_FLAGS = ["--config_path=demo", "--steps=1200", "--batch_size=8", "--save_freq=3", "--eval.n_episodes=10"]


def logged_lines(run: Path) -> list[dict[str, object]]:
    text = (run / "metrics.jsonl").read_text() if (run / "metrics.jsonl").exists() else ""
    return [json.loads(line) | {"step_seconds": None} for line in text.split("\n")[:-1]]


def final_files(run: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (run / "checkpoints/last").rglob("*.safetensors")}


def wait_for(condition: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"The run ended before its kill, with status {process.returncode}. If 0, give it more --steps.")
        time.sleep(0.002)


def kill_once(command: list[str], run: Path, cache: Path, step: int | None, delay: float) -> str:
    """Kill soon after this launch logs `step`, or without one, in the cache build. Returns where the kill fell."""
    if step is None:
        shutil.rmtree(cache / "frames", ignore_errors=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            if step is None:
                wait_for(lambda: list(cache.glob("frames/*")), process)
            else:
                progress = (line.split() for line in process.stdout if line.startswith((b"vqvae ", b"transformer ")))
                if not any(int(words[1].split(b"/")[0]) >= step for words in progress):
                    wait_for(lambda: False, process)
            time.sleep(delay)
        finally:
            process.kill()
    if list(cache.glob("frames/*.partial")):
        return "in a cache build"
    return "in a save or a pruning" if list(run.glob("checkpoints/.*.partial")) else "elsewhere"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="*", default=DEMO_FLAGS)
    arguments = parser.parse_args()
    draws = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        straight, killed, cache = (Path(folder, name) for name in ("straight", "killed", "cache"))
        os.environ["VQTRAIN_CACHE"] = str(cache)
        command = [sys.executable, "-m", "vqtrain", *arguments.flags, "--resume=true", "--log_freq=1"]
        command.append("--dataset.image_transforms.enable=true")
        command.append("--policy.dropout=0.1")
        subprocess.run([*command, f"--output_dir={straight}"], check=True, stdout=subprocess.DEVNULL)
        n_steps = json.loads((straight / "train_config.json").read_text())["steps"]

        command.append(f"--output_dir={killed}")
        places: Counter[str] = Counter()
        for index, step in enumerate(sorted(draws.randint(1, n_steps * 8 // 10) for _ in range(arguments.kills))):
            places[kill_once(command, killed, cache, step if index % 10 else None, draws.uniform(0, 0.05))] += 1
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

        if not final_files(straight) or final_files(killed) != final_files(straight):
            sys.exit("The final weights differ.")
        if logged_lines(killed) != logged_lines(straight):
            sys.exit("The metrics differ.")
        print(f"{arguments.kills} kills: the final weights are identical, and so are the metrics. {dict(places)}")


if __name__ == "__main__":
    main()
