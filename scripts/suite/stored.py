"""Names for what the suite stores. A name changes whenever anything that the content depends on changes."""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Iterable
from pathlib import Path

import vqtrain

SUITE = Path(__file__).parent
PACKAGE = Path(vqtrain.__file__).parent
RECIPES = [*PACKAGE.glob("recipes/*.yaml"), *PACKAGE.parents[1].glob("configs/*.yaml")]


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:10]


def of_contents(files: Iterable[Path]) -> str:
    return digest([(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in sorted(files)])


def of_folder(folder: Path) -> str:
    """For a dataset that the suite did not record."""
    return of_contents(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def libraries() -> list[str]:
    return sorted({f"{found.name}=={found.version}" for found in importlib.metadata.distributions()})


def recording_code() -> str:
    scripts = [*SUITE.glob("record*.py"), *SUITE.glob("*_script*.py")]
    simulators = [*PACKAGE.glob("evaluation/arms/*.py"), PACKAGE / "evaluation/press.py", PACKAGE / "video_writer.py"]
    return digest(of_contents(scripts + simulators), libraries())


def training_code() -> str:
    return digest(of_contents([*PACKAGE.rglob("*.py"), *RECIPES, SUITE / "mlp.py"]), libraries())
