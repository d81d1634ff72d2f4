"""A phase-2 update's time, operations and memory, beside a commit's: `update.py COMMIT [vqtrain's flags]`.

Operations are those that torch dispatches on the CPU, without views. A recipe is each side's own.
"""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
N_TURNS, N_SKIPPED, N_TIMED = 3, 20, 80


def measure(flags: list[str]) -> None:
    """In a process of its own, with either side's vqtrain."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from vqtrain.cli.main import run
    from vqtrain.training.update import Updater

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += operation.namespace == "aten" and not (operation.is_view or "view" in operation.__name__)
            return operation(*args, **(kwargs or {}))

    update, moments = Updater.update, []

    def timed(updater, *arguments):
        moments.extend([time.perf_counter()] * updater.phase.observes)
        if len(moments) <= N_SKIPPED + N_TIMED:
            return update(updater, *arguments)
        seconds = statistics.median(b - a for a, b in itertools.pairwise(moments[N_SKIPPED:]))
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        with Counter() as counter:
            update(updater, *arguments)
        print(json.dumps([1000 * seconds, counter.count, memory / 1e6]), flush=True)
        os._exit(0)

    Updater.update = timed
    sys.argv[1:] = flags
    run()


def compare(commit: str, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=PROJECT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sides, results = {commit: Path(folder), "now": PROJECT}, {}
        for turn, (name, root) in itertools.product(range(N_TURNS), sides.items()):
            fixed = ["--policy.device=cpu", "--policy.n_vqvae_training_steps=2", f"--output_dir={folder}/{name}{turn}"]
            command, env = [sys.executable, __file__, "--", *flags, *fixed], {"PYTHONPATH": str(root / "src")}
            done = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, text=True, check=True)
            results.setdefault(name, []).append(json.loads(done.stdout.splitlines()[-1]))
    print("| | Update, ms | Operations | Peak memory, MB |\n|---|---|---|---|")
    for name, turns in results.items():
        milliseconds, operations, memory = map(statistics.median, zip(*turns, strict=True))
        print(f"| {name} | {milliseconds:.1f} | {operations} | {memory:,.0f} |")


if __name__ == "__main__":
    measure(sys.argv[2:]) if sys.argv[1] == "--" else compare(sys.argv[1], sys.argv[2:])
