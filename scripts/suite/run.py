"""Record each task's demonstrations at home, train with the defaults, score in every scene, and print the table.

The suite can be stopped and started again. A stored dataset, run or score is used again only if its flags, its data
and the code that made it are the same.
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
from typing import NamedTuple

import stored
from rows import ARM_ROWS, ROOMS, ROWS, STUDENTS, Flags, recording_arguments

VQTRAIN = [sys.executable, "-m", "vqtrain"]
BASELINE = "MLP baseline"


class Data(NamedTuple):
    folder: Path | None  # None for a dataset on the Hub
    identity: str


class Result(NamedTuple):
    minutes: float
    lines: dict[str, dict[str, float]]  # for each line of the table, the success in each room


def on_one_core() -> dict[str, str]:
    """The environment of every job, so that the number of jobs changes no result."""
    paths = os.pathsep.join(filter(None, [str(stored.SUITE), os.environ.get("PYTHONPATH")]))
    return os.environ | {"OMP_NUM_THREADS": "1", "LP_NUM_THREADS": "0", "PYTHONPATH": paths}


def call(command: list[str], log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        if subprocess.run(command, stdout=file, stderr=file, env=on_one_core(), check=False).returncode:
            sys.exit(f"{' '.join(command)} failed. See {log}.")


def course_flags(trial: Flags, course: Path | None) -> list[str]:
    """Tell the students' simulator where its files are."""
    return [f"--env.kwargs={json.dumps({'course': str(course)})}"] if "students:" in trial[0] else []


class Suite:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.recording_code = stored.recording_code()
        self.training_code = stored.training_code()

    def record(self, name: str) -> Data:
        if name.startswith("pusht"):
            folder = self.options.pusht and self.options.pusht / name
            return Data(folder, stored.of_folder(folder) if folder else name)
        if name in STUDENTS:
            return self.convert(name)
        task, *arguments = recording_arguments(name, self.options.demonstrations)
        identity = f"{name}-{stored.digest(task, arguments, self.recording_code)}"
        folder = self.options.folder / "data" / identity
        if not folder.exists():
            command = [sys.executable, str(stored.SUITE / "record.py"), task, str(folder), *arguments]
            if name == "press":
                command = [sys.executable, str(stored.SUITE / "record_press.py"), str(folder), *arguments]
            call(command, folder.with_suffix(".log"))
        return Data(folder, identity)

    def convert(self, name: str) -> Data:
        converter = stored.SUITE / "students.py"
        identity = f"{name}-{stored.of_contents([converter, self.options.course / f'demos/{name}.npz'])}"
        folder = self.options.folder / "data" / identity
        if not folder.exists():
            command = [sys.executable, str(converter), str(self.options.course), name, str(folder)]
            call(command, folder.with_suffix(".log"))
        return Data(folder, identity)

    def train_and_score(self, name: str, seed: int, datasets: list[Data]) -> Result:
        row = ROWS[name]
        flags = [*row.flags, *self.options.flag, f"--seed={seed}"]
        recipes = [Path(flag.partition("=")[2]) for flag in flags if flag.startswith("--config_path=")]
        own_recipes = stored.of_contents(filter(Path.is_file, recipes))
        identity = stored.digest(flags, own_recipes, [data.identity for data in datasets], self.training_code)
        run = self.options.folder / "runs" / f"{name}-{seed}-{identity}"
        roots = [data.folder for data in datasets]
        dataset = f"--dataset.root={json.dumps(roots, default=str)}"
        if not all(roots):
            dataset = f"--dataset.repo_id=lerobot/{row.data[0]}"

        timing = run / "minutes.json"
        if not timing.exists():
            began = time.monotonic()
            call([*VQTRAIN, dataset, *flags, f"--output_dir={run}", "--resume=true"], run.with_suffix(".log"))
            timing.write_text(json.dumps((time.monotonic() - began) / 60))

        evaluate = [*VQTRAIN, "eval", f"--policy.path={run}"]
        if row.takes_goals:
            evaluate.append(dataset)
        rooms = {room: [f"--env.room={room}"] for room in self.options.rooms} if row.has_scenes else {"home": []}
        lines = {
            label: {room: self.success(run, evaluate, trials, own) for room, own in rooms.items()}
            for label, trials in row.trials.items()
        }
        if row.has_baseline:
            baseline = [sys.executable, str(stored.SUITE / "mlp.py"), dataset, *row.flags]
            lines[BASELINE] = {"home": self.success(run, baseline, row.trials[""], [f"--training_seed={seed}"])}
        return Result(json.loads(timing.read_text()), lines)

    def success(self, run: Path, command: list[str], trials: list[Flags], flags: list[str]) -> float:
        n_each = max(1, self.options.episodes // len(trials))
        rates = []
        for number, trial in enumerate(trials):
            first_seed = self.options.first_seed + number * n_each
            own = [*trial, *flags, f"--eval.n_episodes={n_each}", f"--seed={first_seed}", "--eval.n_videos=0"]
            own += course_flags(trial, self.options.course)
            scores = run / "scores" / stored.digest(own) / "eval.json"
            if not scores.exists():
                call([*command, *own, f"--output_dir={scores.parent}"], run.with_suffix(".log"))
            rates.append(json.loads(scores.read_text())["success_rate"])
        return statistics.mean(rates)


def print_lines(name: str, results: list[Result], rooms: list[str]) -> None:
    lines = {label: [label] for label in results[0].lines}
    if len(ROWS[name].trials) > 1:
        lines["mean"] = list(ROWS[name].trials)
    minutes = max(result.minutes for result in results)
    for title, labels in lines.items():
        cells = [f"{name} {title}".strip()]
        for room in rooms:
            if room not in results[0].lines[labels[0]]:
                cells.append("")
                continue
            by_seed = [statistics.mean(result.lines[label][room] for label in labels) for result in results]
            each = ", ".join(f"{100 * rate:.0f}" for rate in by_seed)
            cells.append(f"{statistics.mean(by_seed):.0%} ({each})")
        cells.append("" if title == BASELINE else f"{minutes:.1f}")
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("outputs/suite"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ARM_ROWS), help="unset: the arms and PushT")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2], help="training seeds")
    parser.add_argument("--rooms", nargs="+", choices=ROOMS, default=ROOMS)
    parser.add_argument("--demonstrations", type=int, help="of each task. Unset: 50, or 30 of each named block")
    parser.add_argument("--episodes", type=int, default=50, help="scored in each room")
    parser.add_argument("--first-seed", type=int, default=100_000, help="of those. Use another one for tuning")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--pusht", type=Path, help="a folder with the PushT datasets, in place of the Hub")
    parser.add_argument("--course", type=Path, help="the folder that students.py describes")
    parser.add_argument("--flag", action="append", default=[], help="for every training, as in --flag=--steps=2000")
    options = parser.parse_args()
    if not options.pusht and any("pusht_keypoints_corner" in ROWS[name].data for name in options.rows):
        parser.error("pusht_keypoints_corner is not on the Hub. Name the folder that holds it with --pusht.")
    if not options.course and any(name in STUDENTS for name in options.rows):
        parser.error("Name the folder with the students' demonstrations with --course. students.py describes it.")

    suite = Suite(options)
    with ThreadPoolExecutor(options.jobs) as pool:
        names = list(dict.fromkeys(data for name in options.rows for data in ROWS[name].data))
        recorded = dict(zip(names, pool.map(suite.record, names), strict=True))
        jobs = {}
        for name in options.rows:
            datasets = [recorded[data] for data in ROWS[name].data]
            jobs[name] = [pool.submit(suite.train_and_score, name, seed, datasets) for seed in options.seeds]
        print(f"| Task (by seed) | {' | '.join(options.rooms)} | Minutes |\n{'|---' * (len(options.rooms) + 2)}|")
        for name, pending in jobs.items():
            print_lines(name, [job.result() for job in pending], options.rooms)


if __name__ == "__main__":
    main()
