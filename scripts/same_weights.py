"""Show that a refactoring changed no result: `same_weights.py COMMIT [vqtrain's flags]`.

It trains for a few hundred steps at COMMIT and in this working tree, and compares the two policies bit for bit. Without
flags, it trains with the defaults on the demo's data, which has a camera. The exit status is 1 if they differ.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

PROJECT = Path(__file__).resolve().parents[1]
SHORT_RUN = ["--dataset.repo_id=demo", "--steps=300", "--eval_steps=0", "--policy.device=cpu"]


def trained_weights(code: Path, flags: list[str], run: Path) -> dict[str, bytes]:
    settings = {flag.partition("=")[0]: flag for flag in [*SHORT_RUN, *flags, f"--output_dir={run}"]}
    environment = os.environ | {"PYTHONPATH": str(code / "src"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "vqtrain", *settings.values()]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(f"Training failed with the code in {code}:\n{finished.stderr}")
    weights = load_file(max(run.glob("checkpoints/[0-9]*")) / "pretrained_model/model.safetensors")
    return {name: values.tobytes() for name, values in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("commit")
    options, flags = parser.parse_known_args()
    archive = subprocess.run(["git", "archive", options.commit], cwd=PROJECT, stdout=subprocess.PIPE, check=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder / "code", filter="data")
        before = trained_weights(folder / "code", flags, folder / "before")
        after = trained_weights(PROJECT, flags, folder / "after")
    if changed := sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key)):
        sys.exit(f"{len(changed)} of {len(after)} tensors differ from {options.commit}'s, such as {changed[0]}.")
    print(f"All {len(after)} tensors equal {options.commit}'s.")


if __name__ == "__main__":
    main()
