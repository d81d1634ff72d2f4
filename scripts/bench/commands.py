"""Time a real training command by the moments at which it logs its steps."""

import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

_LOGGED_STEP = re.compile(r"\bstep:\S+ smpl:|^(vqvae|transformer) \d+/\d+ .* loss ")


@dataclass
class Timed:
    moments: list[float]  # of each logged step, in seconds since the launch
    peak_bytes: int  # resident, of the largest process

    def step_seconds(self, skip: int, log_freq: int) -> float:
        """The median, after the first `skip` lines."""
        return statistics.median(b - a for a, b in itertools.pairwise(self.moments[skip - 1 :])) / log_freq


def time_steps(command: list[str], n_lines: int, seconds: float = 0) -> Timed:
    """Run `command` until it has logged `n_lines` steps, and for `seconds` after the first. Then end it."""
    started, moments, output = time.perf_counter(), [], []
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0)
    assert process.stdout
    try:
        for line in process.stdout:
            output.append(line)
            if _LOGGED_STEP.search(line):
                moments.append(time.perf_counter() - started)
                if len(moments) >= n_lines and moments[-1] - moments[0] >= seconds:
                    break
    finally:
        os.killpg(process.pid, signal.SIGTERM)
    process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    process.wait()
    if len(moments) < n_lines:
        sys.exit(f"{' '.join(command)} ended early:\n{''.join(output[-30:])}")
    return Timed(moments, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def seconds_of(command: list[str]) -> float:
    started = time.perf_counter()
    output_of(command)
    return time.perf_counter() - started
