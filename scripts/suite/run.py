"""Record each task's demonstrations at home, train with the bare defaults, score in every room, and print the table.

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

from rows import ARM_ROWS, ROOMS, ROWS, WITH_A_WRIST, Flags, n_demonstrations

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
        arguments = [name, str(folder), str(n_demonstrations(name)), *["--wrist"] * (name in WITH_A_WRIST)]
        call([sys.executable, str(Path(__file__).with_name("record.py")), *arguments], folder.with_suffix(".log"))
    return folder


def success(run: Path, trials: list[Flags], flags: list[str], n_episodes: int) -> float:
    n_each, rates = max(1, n_episodes // len(trials)), []
    for number, own in enumerate(trials):
        episodes = [f"--eval.n_episodes={n_each}", f"--seed={FIRST_SCORED_SEED + number * n_each}", "--eval.n_videos=0"]
        policy = [f"--policy.path={run}", f"--output_dir={run}"]
        call([*VQTRAIN, "eval", *policy, *own, *flags, *episodes], run.with_suffix(".log"))
        rates.append(json.loads((run / "eval.json").read_text())["success_rate"])
    return statistics.mean(rates)


def train_and_score(name: str, seed: int, folders: dict[str, Path | None], options: argparse.Namespace) -> dict:
    """The minutes of training, and for each line of the table the success in each room."""
    row, run = ROWS[name], options.folder / "runs" / f"{name}-{seed}"
    file, roots = run / "rooms.json", [folders[data] for data in row.data]
    dataset = (
        f"--dataset.root={json.dumps(roots, default=str)}" if all(roots) else f"--dataset.repo_id=lerobot/{row.data[0]}"
    )
    if not file.exists():
        began, flags = time.monotonic(), [*row.flags, f"--seed={seed}", f"--output_dir={run}", "--resume=true"]
        call([*VQTRAIN, dataset, *flags, *options.flag], run.with_suffix(".log"))
        file.write_text(json.dumps({"minutes": (time.monotonic() - began) / 60, "lines": {}}))
    result = json.loads(file.read_text())
    for label, trials in row.trials.items():
        line = result["lines"].setdefault(label, {})
        for room in options.rooms if row.has_rooms else ["home"]:
            if room not in line:
                flags = [f"--env.room={room}"] * row.has_rooms + [dataset] * row.takes_goals
                line[room] = success(run, trials, flags, options.episodes)
                file.write_text(json.dumps(result))
    return result


def print_lines(name: str, results: list[dict], rooms: list[str]) -> None:
    labels, minutes = list(ROWS[name].trials), max(result["minutes"] for result in results)
    lines = {label: [label] for label in labels} | ({"mean": labels} if len(labels) > 1 else {})
    for title, own in lines.items():
        cells = [f"{name} {title}".strip()]
        for room in rooms:
            rates = [[r["lines"][label][room] for label in own if room in r["lines"][label]] for r in results]
            by_seed = [statistics.mean(seeds_own) for seeds_own in rates if seeds_own]
            each = ", ".join(f"{100 * rate:.0f}" for rate in by_seed)
            cells.append(f"{statistics.mean(by_seed):.0%} ({each})" if by_seed else "")
        print(f"| {' | '.join(cells)} | {minutes:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("outputs/suite"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ARM_ROWS), help="unset: the arms and PushT")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2], help="training seeds")
    parser.add_argument("--rooms", nargs="+", choices=ROOMS, default=ROOMS)
    parser.add_argument("--episodes", type=int, default=50, help="in each room")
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
        print(f"| Task (by seed) | {' | '.join(options.rooms)} | Minutes |\n{'|---' * (len(options.rooms) + 2)}|")
        for name, pending in jobs.items():
            print_lines(name, [job.result() for job in pending], options.rooms)


if __name__ == "__main__":
    main()
