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
from pathlib import Path

from rows import ARM_ROWS, ROWS

N_DEMONSTRATIONS = 50
FIRST_SCORED_SEED = 100_000
VQTRAIN = [sys.executable, "-m", "vqtrain"]


def call(command: list[str], log: Path) -> None:
    """On one core, so that the number of jobs changes no result."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        one_core = os.environ | {"OMP_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}
        if subprocess.run(command, stdout=file, stderr=file, env=one_core, check=False).returncode:
            sys.exit(f"{' '.join(command)} failed. See {log}.")


def record(name: str, options: argparse.Namespace) -> Path | None:
    """The dataset's folder, or None for one on the Hub."""
    if name.startswith("pusht"):
        return options.pusht and options.pusht / name
    folder = options.folder / "data" / name
    if not folder.exists():
        script = Path(__file__).with_name("record.py")
        call([sys.executable, str(script), name, str(folder), str(N_DEMONSTRATIONS)], folder.with_suffix(".log"))
    return folder


def train_and_score(name: str, seed: int, folders: dict[str, Path | None], options: argparse.Namespace) -> dict:
    row, run = ROWS[name], options.folder / "runs" / f"{name}-{seed}"
    result, log, roots = run / "suite.json", run.with_suffix(".log"), [folders[data] for data in row.data]
    if result.exists():
        return json.loads(result.read_text())
    dataset = (
        f"--dataset.root={json.dumps(roots, default=str)}" if all(roots) else f"--dataset.repo_id=lerobot/{row.data[0]}"
    )
    began = time.monotonic()
    call([*VQTRAIN, dataset, *row.flags, f"--seed={seed}", f"--output_dir={run}", "--resume=true", *options.flag], log)
    minutes, successes = (time.monotonic() - began) / 60, {}
    for label, trials in row.trials.items():
        n_episodes, rates = max(1, options.episodes // len(trials)), []
        for number, flags in enumerate(trials):
            episodes = [f"--eval.n_episodes={n_episodes}", f"--seed={FIRST_SCORED_SEED + number * n_episodes}"]
            policy = [f"--policy.path={run}", f"--output_dir={run}", *[dataset] * row.takes_goals]
            call([*VQTRAIN, "eval", *policy, *flags, *episodes, "--eval.n_videos=0"], log)
            rates.append(json.loads((run / "eval.json").read_text())["success_rate"])
        successes[label] = statistics.mean(rates)
    result.write_text(json.dumps({"successes": successes, "minutes": minutes}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("outputs/suite"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ARM_ROWS), help="unset: those of one task each")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2], help="training seeds")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--pusht", type=Path, help="a folder with the PushT datasets, in place of the Hub")
    parser.add_argument("--flag", action="append", default=[], help="for every training, as in --flag=--steps=2000")
    options = parser.parse_args()
    if not options.pusht and any("pusht_keypoints_corner" in ROWS[name].data for name in options.rows):
        parser.error("pusht_keypoints_corner is not on the Hub. Name the folder that holds it with --pusht.")

    with ThreadPoolExecutor(options.jobs) as pool:
        names = list(dict.fromkeys(data for name in options.rows for data in ROWS[name].data))
        folders = dict(zip(names, pool.map(lambda name: record(name, options), names), strict=True))
        jobs = {
            name: [pool.submit(train_and_score, name, seed, folders, options) for seed in options.seeds]
            for name in options.rows
        }
        print("| Task | Success | By seed | Minutes of training |\n|---|---|---|---|")
        for name, pending in jobs.items():
            results = [job.result() for job in pending]
            lines = {label: [r["successes"][label] for r in results] for label in ROWS[name].trials}
            if len(lines) > 1:
                lines["mean"] = [statistics.mean(r["successes"].values()) for r in results]
            minutes = max(r["minutes"] for r in results)
            for label, rates in lines.items():
                title, each = f"{name} {label}".strip(), ", ".join(f"{rate:.0%}" for rate in rates)
                print(f"| {title} | {statistics.mean(rates):.1%} | {each} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
