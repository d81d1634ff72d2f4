"""A table of offline verdicts against success rates: `verdicts.py RUN...`.

Each run needs the result of `vqtrain eval --policy.path=RUN --env.type=... --output_dir=RUN/score`.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

from vqtrain.checkpoints import read_metrics
from vqtrain.evaluation.verdict import Level, judge_run

BANDS = ["under 30%", "30% to 80%", "over 80%"]


def band_of(run: Path) -> str:
    rate = json.loads((run / "score/eval.json").read_text())["success_rate"]
    return BANDS[(rate >= 0.3) + (rate > 0.8)]


def main(runs: list[Path]) -> None:
    counts = Counter((band_of(run), judge_run(read_metrics(run, sys.maxsize)).level) for run in runs)
    print(f"| Success | {' | '.join(get_args(Level))} |\n|---|---|---|---|")
    for band in BANDS:
        print(f"| {band} | {' | '.join(str(counts[band, level]) for level in get_args(Level))} |")


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
