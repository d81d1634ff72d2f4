"""Kill a run at seeded random moments, resume it each time, and compare its end with an unbroken run's.

    python scripts/kill_test.py --kills=300 --ranks 1 2 3 -- [vqtrain's flags]

Without flags it trains on two cameras and two tasks. The cache is compressed. The kills are shared among the numbers of
ranks. Each hits one rank, and the others must then exit. A tenth of them, the first among them, fall in a cache build.
The others fall a moment after a random step, so that a short --save_freq puts many of them inside a save.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from gpu_check import N_EPISODES, TWO_CAMERAS, write_dataset

from vqtrain.cli.main import main as vqtrain

# Forked from a process that has made the slow imports, which are most of a short launch.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["__main__", "vqtrain.training.run", "torch._dynamo", "matplotlib.figure"])
SECONDS_TO_EXIT = 120


def own_data(root: Path) -> list[str]:
    write_dataset(root)
    episodes = [{"episode_index": n, "tasks": [("swing", "sway")[n % 2]]} for n in range(N_EPISODES)]
    (root / "meta/episodes.jsonl").write_text("".join(json.dumps(episode) + "\n" for episode in episodes))
    cameras = f"--dataset.camera_keys={','.join(TWO_CAMERAS)}"
    return [f"--dataset.root={root}", cameras, "--steps=800", "--batch_size=4", "--save_freq=3", "--eval_steps=100"]


def as_rank(flags: list[str], place: dict[str, str], log: Path) -> None:
    os.environ.update(place)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.exit(vqtrain(flags))


class Launch:
    def __init__(self, flags: list[str], n_ranks: int, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        self.log, self.ranks = folder / "log", []
        self.log.write_text("")
        for rank in map(str, range(n_ranks)):
            place = shared | {"WORLD_SIZE": str(n_ranks), "RANK": rank, "LOCAL_RANK": rank} if n_ranks > 1 else {}
            place["VQTRAIN_CACHE"] = str(folder / "cache")
            self.ranks.append(PROCESSES.Process(target=as_rank, args=(flags, place, self.log), daemon=True))
            self.ranks[-1].start()

    def step(self) -> int:
        return max(map(int, re.findall(r"^(?:vqvae|transformer) (\d+)/", self.log.read_text(), re.M)), default=0)

    def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            if not all(rank.is_alive() for rank in self.ranks):
                sys.exit(
                    f"The run ended before its kill. If it finished, give it more --steps.\n{self.log.read_text()}"
                )
            time.sleep(0.005)

    def finish(self) -> None:
        for rank in self.ranks:
            rank.join()
        if any(rank.exitcode for rank in self.ranks):
            sys.exit(self.log.read_text())

    def kill(self, victim: int) -> None:
        self.ranks[victim].kill()
        for rank in self.ranks:
            rank.join(SECONDS_TO_EXIT)
            if rank.is_alive():
                sys.exit(f"A rank outlived the death of rank {victim}.\n{self.log.read_text()}")


def kill_once(flags: list[str], n_ranks: int, folder: Path, step: int | None, draws: random.Random) -> str:
    """Kill soon after this launch logs `step`, or without one, in the cache build. Returns what was left half done."""
    if step is None:
        shutil.rmtree(folder / "cache/frames", ignore_errors=True)
    launch = Launch(flags, n_ranks, folder)
    launch.wait_for(lambda: list(folder.glob("cache/frames/*.partial")) if step is None else launch.step() >= step)
    time.sleep(draws.uniform(0, 0.05))
    launch.kill(draws.randrange(n_ranks))
    if list(folder.glob("cache/frames/*.partial")):
        return "a cache build"
    return "a save or a pruning" if list(folder.glob("killed/checkpoints/.*.partial")) else "nothing"


def logged_lines(run: Path) -> list[dict[str, object]]:
    return [json.loads(line) | {"step_seconds": None} for line in (run / "metrics.jsonl").read_text().splitlines()]


def final_files(run: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (run / "checkpoints/last").rglob("*.safetensors")}


def trial(flags: list[str], n_ranks: int, n_kills: int, folder: Path, draws: random.Random) -> None:
    flags = [*(flags or own_data(folder / "data")), "--resume=true", "--log_freq=1", "--policy.dropout=0.1"]
    flags += ["--dataset.image_transforms.enable=true"]
    straight, killed = folder / "straight", folder / "killed"
    Launch([*flags, f"--output_dir={straight}"], n_ranks, folder).finish()
    n_steps = json.loads((straight / "train_config.json").read_text())["steps"]

    flags.append(f"--output_dir={killed}")
    steps = sorted(draws.randint(1, n_steps * 8 // 10) for _ in range(n_kills))
    cut = Counter(kill_once(flags, n_ranks, folder, step if n % 10 else None, draws) for n, step in enumerate(steps))
    Launch(flags, n_ranks, folder).finish()

    if not final_files(straight) or final_files(killed) != final_files(straight):
        sys.exit("The final weights differ.")
    if logged_lines(killed) != logged_lines(straight):
        sys.exit("The metrics differ.")
    outcome = "the final weights are identical, and so are the metrics"
    print(f"{n_ranks} rank(s), {n_kills} kills: {outcome}. Left half done: {dict(cut)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", VQTRAIN_CACHE_GB="0")
    draws = random.Random(options.seed)
    for n_ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            trial(options.flags, n_ranks, options.kills // len(options.ranks), Path(folder), draws)


if __name__ == "__main__":
    main()
