"""Run LeRobot and vqtrain in turn on the same work, and print medians, ranges and ratios. See docs/benchmarks.md."""

import argparse
import functools
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from commands import output_of, seconds_of, time_steps
from scaling import print_scaling

from vqtrain.data.frames.decoding import count_cores
from vqtrain.device import choose_device

BIN, PROBE = Path(sys.executable).parent, Path(__file__).with_name("probe.py")
PROGRAMS = {"lerobot": str(BIN / "lerobot-train"), "vqtrain": str(BIN / "vqtrain")}
WORKS = ["phase_1", "phase_2", "launch", "samples", "tick", "help"]
PHASE_2_FLOP = 727e9
PHASE_2 = "phase-2 step, s"

Figures = dict[str, float]


class Bench:
    """Each method named in WORKS measures one side once."""

    def __init__(self, data: Path, device: str, scratch: Path) -> None:
        self.data, self.device, self.scratch = data, device, scratch
        self.probe("vqtrain_cache", data / "pusht")
        print(f"Building our cache of cr5_v30 took {self.probe('vqtrain_cache', data / 'cr5_v30'):.1f} s.")

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch), "out")

    def _train(self, side: str, *flags: str, workers: int | None = None) -> list[str]:
        command = [PROGRAMS[side], f"--dataset.root={self.data / 'pusht'}", f"--policy.device={self.device}"]
        command += [
            "--batch_size=64",
            "--steps=250000",
            "--save_checkpoint=false",
            f"--output_dir={self._new_folder()}",
        ]
        if side == "vqtrain":
            return [*command, "--config_path=pusht_lerobot", *flags]
        command += ["--dataset.repo_id=local/x", "--policy.type=vqbet", "--policy.push_to_hub=false"]
        command += ["--policy.pretrained_backbone_weights=null", "--policy.use_group_norm=true"]
        return [*command, f"--num_workers={self._best_workers if workers is None else workers}", *flags]

    def _seconds_with_workers(self, workers: int) -> float:
        moments = time_steps(self._train("lerobot", "--log_freq=4", workers=workers), n_lines=7).moments
        return moments[-1] - moments[2]

    @functools.cached_property
    def _best_workers(self) -> int:
        best = min(sorted({0, count_cores(), 4}), key=self._seconds_with_workers)
        print(f"LeRobot is fastest with --num_workers={best}.", file=sys.stderr)
        return best

    @functools.cached_property
    def _policy(self) -> Path:
        """One policy that both sides load."""
        run, exported = self._new_folder(), self._new_folder()
        output_of(
            self._train("vqtrain", "--steps=2", "--batch_size=2", "--save_checkpoint=true", f"--output_dir={run}")
        )
        output_of(
            [PROGRAMS["vqtrain"], "export", f"--policy.path={run}", "--format=lerobot", f"--output_dir={exported}"]
        )
        return exported

    def probe(self, name: str, path: Path) -> float:
        return float(output_of([sys.executable, str(PROBE), name, str(path), self.device]).split()[-1])

    def phase_1(self, side: str) -> Figures:
        timed = time_steps(self._train(side, "--log_freq=8"), n_lines=6, seconds=5)
        return {"phase-1 step, ms": 1000 * timed.step_seconds(skip=2, log_freq=8)}

    def phase_2(self, side: str) -> Figures:
        timed = time_steps(self._train(side, "--log_freq=1", "--policy.n_vqvae_training_steps=1"), 5, seconds=10)
        return {
            PHASE_2: timed.step_seconds(skip=2, log_freq=1),
            "peak memory, GB": timed.peak_bytes / 1e9,
        }

    def launch(self, side: str) -> Figures:
        command = self._train(side, "--log_freq=1", workers=0)
        return {"launch to the first step, s": time_steps(command, n_lines=1).moments[0]}

    def samples(self, side: str) -> Figures:
        return {f"samples a second, {n}": self.probe(f"{side}_samples", self.data / n) for n in ("pusht", "cr5_v30")}

    def tick(self, side: str) -> Figures:
        return {"slowest control tick, ms": 1000 * self.probe(f"{side}_tick", self._policy)}

    def help(self, side: str) -> Figures:
        return {"--help, s": seconds_of([PROGRAMS[side], "--help"])}


def summary(values: list[float]) -> str:
    def brief(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return f"{brief(statistics.median(values))} ({brief(min(values))} to {brief(max(values))})"


def compare(measure: Callable[[str], Figures], repeats: int) -> Figures:
    """Print a row for each figure, and return our medians."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for side in [*PROGRAMS] * repeats:
        for title, value in measure(side).items():
            values[title][side].append(value)
    for title, sides in values.items():
        ratio = statistics.median(sides["lerobot"]) / statistics.median(sides["vqtrain"])
        ratio = 1 / ratio if title.startswith("samples") else ratio
        print(f"| {title} | {summary(sides['lerobot'])} | {summary(sides['vqtrain'])} | {ratio:.2f}x |", flush=True)
    return {title: statistics.median(sides["vqtrain"]) for title, sides in values.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("VQTRAIN_TEST_DATA"), help="has pusht and cr5_v30")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*WORKS, "scaling"], default=[*WORKS, "scaling"])
    arguments = parser.parse_args()
    if not all(arguments.data and (arguments.data / name).is_dir() for name in ("pusht", "cr5_v30")):
        parser.error("--data or VQTRAIN_TEST_DATA must name a folder that holds the datasets pusht and cr5_v30")
    device = choose_device(arguments.device).device.type
    print(f"{device}, {count_cores()} cores, torch {torch.__version__}, {arguments.repeats} repeats")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=f"{scratch}/hub", VQTRAIN_CACHE=f"{scratch}/cache")
        bench = Bench(arguments.data, device, Path(scratch))
        print("\n| Work | LeRobot | vqtrain | Ratio |\n|---|---|---|---|")
        ours: Figures = {}
        for work in WORKS:
            if work in arguments.only:
                ours |= compare(getattr(bench, work), arguments.repeats)
        if PHASE_2 in ours:
            limit, reached = bench.probe("matmul_flops", arguments.data), PHASE_2_FLOP / ours[PHASE_2]
            print(f"\nOur phase-2 step reaches {reached / limit:.0%} of this device's {limit / 1e9:,.0f} GFLOP/s.")
        if "scaling" in arguments.only:
            print_scaling(arguments.data / "pusht", device, arguments.repeats)


if __name__ == "__main__":
    main()
