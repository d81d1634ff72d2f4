"""Short runs whose every bit is pinned: a refactoring must not move them.

Each repeats a config that a run saved, so a later default does not move them either. Another CPU or
library rounds differently; there the losses are compared, and the digests are not.
"""

import hashlib
import json
import re
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from support import encoded, metrics, outcomes, ranks, weights, write_dataset

PINNED = Path(__file__).with_name("pinned")
N_RANKS = {"demo": 1, "keypoints": 1, "two_cameras": 1, "two_ranks": 2, "frozen": 1}


def arithmetic():
    """What decides how sums are rounded."""
    cpu = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.findall(r"^(?:vendor_id|cpu family|model)\s*: (.*)", cpu, re.MULTILINE)[:3]
    return " ".join([*model, *(f"{name}=={version(name)}" for name in ("torch", "numpy", "av"))])


def data_flags(name):
    if name == "demo":
        return []
    lengths, cameras = [12, 9, 14, 11, 10], {"observation.images.a": (32, 48), "observation.images.b": (40, 40)}
    corners = {"observation.environment_state": np.random.default_rng(1).normal(size=(56, 6)).cumsum(axis=0)}
    options = {"cameras": {}, "numbers": corners} if name == "keypoints" else {"cameras": cameras, "cell": encoded}
    return [f"--dataset.root={write_dataset(Path('data'), lengths, **options)}"]


def outcome(name, config_flags):
    with ranks(N_RANKS[name], [*config_flags, *data_flags(name), "--policy.device=cpu", "--output_dir=run"]) as started:
        statuses, printed = outcomes(started)
    assert set(statuses) == {0}, printed
    tensors = sorted(pair for pair in weights("run").items() if ":memory." not in pair[0])
    position = json.loads(Path("run/checkpoints/last/training_state/position.json").read_text())
    return {
        "arithmetic": arithmetic(),
        "losses": [line["loss"] for line in metrics("run")],
        "names": hashlib.sha256(" ".join(key for key, _ in tensors).encode()).hexdigest(),
        "weights": hashlib.sha256(b"".join(tensor.numpy().tobytes() for _, tensor in tensors)).hexdigest(),
        "fingerprint": position["data"]["fingerprint"],
    }


@pytest.mark.parametrize("name", N_RANKS)
def test_a_pinned_run_has_not_moved(name):
    expected = json.loads((PINNED / name / "expected.json").read_text())
    found = outcome(name, [f"--config_path={PINNED / name / 'train_config.json'}"])
    assert found["names"] == expected["names"]
    np.testing.assert_allclose(found["losses"], expected["losses"], rtol=2e-2)
    if found["arithmetic"] == expected["arithmetic"]:
        assert found == expected
