import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from vqtrain.demo.task import Detour, demonstrate

from support import VQTRAIN, finish


def test_averaging_the_demonstrations_crashes():
    left, right = ([action for _, action in demonstrate(seed)] for seed in (0, 1))
    env = Detour()
    env.reset(seed=0)
    outcomes = [env.step(np.mean(pair, axis=0))[4]["outcome"] for pair in zip(left, right, strict=False)]
    assert "crashed" in outcomes


@pytest.mark.slow
def test_the_demo_succeeds_by_both_routes_without_a_network():
    printed = finish([*VQTRAIN, "--policy.device=auto"])
    assert all(text in printed for text in ("This is the demo", "success rate", "--dataset.root=", "report.html"))
    [run] = Path("outputs/train").glob("*/*_demo")
    scores = json.loads((run / "eval.json").read_text())
    outcomes = Counter(episode["outcome"] for episode in scores["episodes"])
    assert scores["success_rate"] >= 0.9
    assert min(outcomes["arrived by the left"], outcomes["arrived by the right"]) >= 10
    assert (run / "report.html").read_text().count('class="small"') == 3
