"""Record each task's demonstrations, train on them with the bare defaults, score by rollouts, and print the table.

What is already in the folder is kept, so the suite can be stopped and started again.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

N_DEMONSTRATIONS = 50
FIRST_SCORED_SEED = 100_000
VQTRAIN = [sys.executable, "-m", "vqtrain"]
# Without shadows and reflections, as the demonstrations are drawn.
PLAIN_FRAMES = "--env.kwargs={effects: false}"
ALOHA = ("--env.type=aloha", "--env.task=AlohaTransferCube-v0", PLAIN_FRAMES)


@dataclass(frozen=True)
class Row:
    data: str
    env: tuple[str, ...]
    flags: tuple[str, ...] = ()


def metaworld(task: str) -> Row:
    return Row(task, ("--env.type=metaworld", f"--env.task={task}-v3", PLAIN_FRAMES))


ROWS = {
    "aloha-position": Row(
        "aloha-steady", ALOHA, ("--dataset.camera_keys=[]", "--dataset.state_keys=[observation.state,objects]")
    ),
    "aloha-steady": Row("aloha-steady", ALOHA),
    "aloha-uneven": Row("aloha-uneven", ALOHA),
    **{task: metaworld(task) for task in ("pick-place", "assembly", "shelf-place", "basketball", "sweep-into")},
    "pusht-keypoints": Row("pusht_keypoints", ("--env.type=pusht",)),
    "pusht-camera": Row("pusht", ("--env.type=pusht",)),
}


def call(command: list[str], log: Path) -> None:
    """On one core, so that the number of jobs changes no result."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        one_core = os.environ | {"OMP_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}
        if subprocess.run(command, stdout=file, stderr=file, env=one_core, check=False).returncode:
            sys.exit(f"{' '.join(command)} failed. See {log}.")


def record(name: str, options: argparse.Namespace) -> str:
    """The flag that names the dataset."""
    if name.startswith("pusht"):
        return f"--dataset.root={options.pusht / name}" if options.pusht else f"--dataset.repo_id=lerobot/{name}"
    folder = options.folder / "data" / name
    if not folder.exists():
        script = Path(__file__).with_name("record.py")
        call([sys.executable, str(script), name, str(folder), str(N_DEMONSTRATIONS)], folder.with_suffix(".log"))
    return f"--dataset.root={folder}"


def train_and_score(name: str, seed: int, dataset: str, options: argparse.Namespace) -> dict:
    row, run = ROWS[name], options.folder / "runs" / f"{name}-{seed}"
    result, log = run / "suite.json", run.with_suffix(".log")
    if not result.exists():
        began = time.monotonic()
        call([*VQTRAIN, dataset, *row.flags, f"--seed={seed}", f"--output_dir={run}", "--resume=true"], log)
        minutes = (time.monotonic() - began) / 60
        episodes = [f"--eval.n_episodes={options.episodes}", f"--seed={FIRST_SCORED_SEED}", "--eval.n_videos=0"]
        call([*VQTRAIN, "eval", f"--policy.path={run}", *row.env, *episodes, f"--output_dir={run}"], log)
        success = json.loads((run / "eval.json").read_text())["success_rate"]
        result.write_text(json.dumps({"success": success, "minutes": minutes}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("outputs/suite"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2], help="training seeds")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--pusht", type=Path, help="a folder with pusht and pusht_keypoints, in place of the Hub")
    options = parser.parse_args()

    with ThreadPoolExecutor(options.jobs) as pool:
        names = list(dict.fromkeys(ROWS[name].data for name in options.rows))
        datasets = dict(zip(names, pool.map(lambda name: record(name, options), names), strict=True))
        jobs = {
            name: [
                pool.submit(train_and_score, name, seed, datasets[ROWS[name].data], options) for seed in options.seeds
            ]
            for name in options.rows
        }
        print("| Task | Success | By seed | Minutes of training |\n|---|---|---|---|")
        for name, pending in jobs.items():
            results = [job.result() for job in pending]
            rates, minutes = [result["success"] for result in results], max(result["minutes"] for result in results)
            each = ", ".join(f"{rate:.0%}" for rate in rates)
            print(f"| {name} | {statistics.mean(rates):.1%} | {each} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
