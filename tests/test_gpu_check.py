import json
import sys
from pathlib import Path

import pytest

from support import DEVICE, PROJECT, finish
from support.guides import step_with

pytestmark = pytest.mark.slow


def checks(*arguments, status):
    printed = finish([sys.executable, PROJECT / "scripts/gpu_check.py", "--output=found.json", *arguments], status)
    if status == 0:
        step_with("gpus.md", "gpu-check").assert_printed(printed)
    return json.loads(Path("found.json").read_text())["checks"]


def test_it_trains_and_times_a_step():
    found = checks(f"--device={DEVICE}", "--only", "float32", "default_step", status=0)
    assert found["float32"]["found"]["device"].startswith(DEVICE)
    step = found["default_step"]["found"]
    assert 0 < step["host_ms"] <= step["step_ms"]
    assert any(name.startswith("aten::") for name in step["profile_host_ms"])


def test_it_goes_on_past_a_failure():
    found = checks("--device=xpu:99", "--only", "bf16", "resume", status=1)
    assert [(name, "xpu" in check["error"]) for name, check in found.items()] == [("bf16", True), ("resume", True)]
