"""How often the status was right, over all episodes of some evaluations: `statuses.py EVAL_JSON...`."""

import json
import sys
from pathlib import Path


def main(files: list[Path]) -> None:
    evaluations = [json.loads(file.read_text()) for file in files]
    successes = [round(scores["success_rate"] * scores["n_episodes"]) for scores in evaluations]
    failures = [scores["n_episodes"] - n for scores, n in zip(evaluations, successes, strict=True)]
    print("| Episodes | Called finished | Called lost |\n|---|---|---|")
    for outcome, counts in (("successes", successes), ("failures", failures)):
        counted = [(n, scores) for n, scores in zip(counts, evaluations, strict=True) if n]
        if counted:
            shares = [
                sum(n * scores[f"{outcome}_called_{status}"] for n, scores in counted) / sum(counts)
                for status in ("finished", "lost")
            ]
            print(f"| {sum(counts)} {outcome} | {shares[0]:.0%} | {shares[1]:.0%} |")


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
