"""What a release wrote must always load, act the same and resume. Add a folder for a new format; never change one.

Each has a dataset, runs of it that stopped in phase 2, and what that release went on to compute.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.formats.native import FORMAT_VERSION

from support import load, metrics

RELEASES = Path(__file__).with_name("releases")
# Commit 22c5172 saved `defaults`. The others are older, and lack `n_skipped_actions`.
RUNS = ("defaults", "camera", "averaged")


@pytest.fixture(params=[f"format_{n}/{run}" for n in range(1, FORMAT_VERSION + 1) for run in RUNS])
def expected(request):
    run = RELEASES / request.param
    shutil.copytree(run, "run")
    shutil.copytree(run.with_name("data"), "data")
    return json.loads(run.with_suffix(".json").read_text())


def actions_of(run):
    dataset, policy = load(Path("data")), Policy.from_pretrained(run, "cpu")
    policy.reset(seed=0)
    keys = ["observation.state", dataset.cameras[0].key]
    rows = zip(dataset.state[:10], dataset.frames[0], strict=False)
    return [policy.select_action(dict(zip(keys, row, strict=True))).tolist() for row in rows]


def test_it_acts_the_same(expected):
    np.testing.assert_allclose(actions_of("run"), expected["actions"], atol=1e-4)


def test_it_resumes_to_the_same_end(expected, cli):
    printed = cli("--resume=true", "--output_dir=run", "--dataset.root=data", "--policy.device=cpu")
    assert f"after step {expected['step']}," in printed
    np.testing.assert_allclose([line["loss"] for line in metrics("run")], expected["losses"], rtol=1e-3)
    np.testing.assert_allclose(actions_of("run"), expected["final_actions"], atol=1e-3)


def test_its_config_repeats_the_run(expected, cli):
    cli("--config_path=run/train_config.json", "--dataset.root=data", "--output_dir=again")
    assert len(metrics("again")) == len(expected["losses"])
