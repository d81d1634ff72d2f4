"""Imports run one way between the packages."""

import ast
import sys

import pytest

from support import PROJECT, finish

pytestmark = pytest.mark.slow

SOURCE = PROJECT / "src/vqtrain"
# A package may import itself and the packages on later lines.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"training"},
    {"export", "diagnosis", "viewer"},
    {"evaluation"},
    {"control", "demo", "learning"},
    {"data", "policy", "recorder"},
    {"policy_io"},
    {"observation", "pixels", "video_writer", "device", "hub"},
    {"config"},
    {"checkpoints"},
    {"console", "registry", "files", "locks"},
    {"errors", "runtime"},
    {"shell"},
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}.__init__".split(".") for alias in node.names]
            yield from (parts[1] for parts in names if parts[0] == "vqtrain")


def test_no_package_imports_one_above_or_beside_it():
    edges = {
        (file.relative_to(SOURCE).parts[0].removesuffix(".py"), package)
        for file in SOURCE.rglob("*.py")
        for package in imported_packages(file)
    }
    assert ("training", "data") in edges
    assert {
        (package, other) for package, other in edges if package != other and DEPTH[other] <= DEPTH[package]
    } == set()


def test_a_config_needs_no_torch_and_a_robot_no_trainer():
    program = (
        "import sys, vqtrain; vqtrain.TrainConfig.load('demo'); assert 'torch' not in sys.modules;"
        "vqtrain.Policy; print(*sys.modules)"
    )
    loaded = set(finish([sys.executable, "-c", program]).split())
    assert "vqtrain.control.policy" in loaded
    assert loaded.isdisjoint({"accelerate", "pyarrow", "av", "gymnasium"})
