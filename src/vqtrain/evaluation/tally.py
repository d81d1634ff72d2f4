"""Where a policy's trials are kept, and how they are read. The policy need not be one of vqtrain's."""

import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh32_hexdigest

from vqtrain import checkpoints, hub
from vqtrain.checkpoints import CHECKPOINTS, POLICY, WEIGHTS
from vqtrain.errors import UsageError
from vqtrain.files import flush, sha256
from vqtrain.policy_io.lookup import PLUGIN_POLICY

TRIALS = "trials.jsonl"
_BY_NAME = Path("outputs/trials")
_WEIGHT_FILES = (WEIGHTS, f"{POLICY}/{WEIGHTS}", f"{PLUGIN_POLICY}/{WEIGHTS}", "policy.onnx")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def _lines(folder: Path) -> list[str]:
    path = folder / TRIALS
    return path.read_text("utf-8-sig", errors="replace").splitlines() if path.exists() else []


def tried_steps(run: Path) -> set[int]:
    return {int(step) for line in _lines(run) for step in re.findall(r"step\W+(\d{1,12})", line)}


@dataclass(frozen=True)
class Tally:
    """Only trials of the same step and weights count: a run that was trained further, or again, is another policy."""

    name: str
    folder: Path
    step: int = 0
    weights: str = ""

    @classmethod
    def of(cls, given: str | Path) -> "Tally":
        """`given` is a run, a checkpoint, any policy's folder or file, or a name."""
        name = str(given)
        path = checkpoints.follow_names(Path(name).expanduser())
        if steps := checkpoints.saved_steps(path):
            return cls._of_checkpoint(name, path, steps[-1])
        if os.path.isdir(path):
            checkpoint = path.absolute().parent if path.name == POLICY else path.absolute()
            if checkpoint.parent.name == CHECKPOINTS and checkpoint.name.isdecimal():
                return cls._of_checkpoint(name, checkpoint.parent.parent, int(checkpoint.name))
            files = [path / file for file in _WEIGHT_FILES if (path / file).is_file()]
            return cls(name, path, weights=sha256(files[0])[:16] if files else "")
        is_file = os.path.isfile(path)
        is_a_name = len(path.parts) == 1 or (hub.is_hub_id(name) and not os.path.exists(path.parent))
        if not (is_file or is_a_name):
            raise UsageError(f"There is no policy at {name}. Name its folder, or give a name without a slash.")
        # The digest keeps apart the names that look alike once they are safe for a path.
        folder = f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:60]}-{xxh32_hexdigest(os.fsencode(name))}"
        return cls(name, _BY_NAME / folder, weights=sha256(path)[:16] if is_file else "")

    @classmethod
    def _of_checkpoint(cls, name: str, run: Path, step: int) -> "Tally":
        return cls(name, run, step, checkpoints.weights_digest(checkpoints.checkpoint_folder(run, step) / POLICY))

    @property
    def path(self) -> Path:
        return self.folder / TRIALS

    def outcomes(self) -> list[bool]:
        outcomes = list[bool]()
        for number, text in enumerate(_lines(self.folder), 1):
            try:
                line = json.loads(text)
                if int(line["step"]) == self.step and line.get("weights", self.weights) == self.weights:
                    is_undo = _TRUTHS[str(line.get("undo", False)).lower()]
                    outcomes = outcomes[:-1] if is_undo else [*outcomes, _TRUTHS[str(line["success"]).lower()]]
            except (ValueError, KeyError, TypeError) as error:
                is_cut_by_a_crash = text.startswith("{") and "}" not in text
                if text.strip() and not is_cut_by_a_crash:
                    raise UsageError(
                        f"Cannot read line {number} of {self.path}. Correct it or delete it. Each line must be JSON, "
                        'with a "step", and with "success": true or "success": false.'
                    ) from error
        return outcomes

    def append(self, **fields: bool) -> None:
        line = {"time": time.strftime("%FT%T"), "step": self.step, "weights": self.weights, **fields}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            is_cut = self.path.exists() and not self.path.read_bytes().endswith(b"\n")
            with self.path.open("a") as file:
                if is_cut:
                    file.write("\n")
                file.write(json.dumps(line) + "\n")
            flush(self.path)
        except OSError as error:
            raise UsageError(
                f"Cannot write {self.path}: {error.strerror or error}. Make the folder writable, or give the policy a "
                "plain name instead of its path."
            ) from error
