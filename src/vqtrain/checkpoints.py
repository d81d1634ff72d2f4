"""The checkpoints of a run: where they are, and whether they are intact."""

import contextlib
import json
from pathlib import Path
from typing import Any

from vqtrain.console import warn
from vqtrain.errors import UsageError
from vqtrain.files import inside, json_bytes, read_json, sha256

FORMAT_VERSION = 4
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TRAIN_CONFIG = "train_config.json"
CHECKPOINTS = "checkpoints"
POLICY = "pretrained_model"
STATE = "training_state"
CHECKSUMS = f"{STATE}/checksums.json"
POSITION = f"{STATE}/position.json"
OPTIMIZERS = f"{STATE}/optimizers.safetensors"
RAW_WEIGHTS = f"{STATE}/raw_model.safetensors"
POLICY_CHECKSUMS = "checksums.json"
BEST = "best.json"
METRICS = "metrics.jsonl"
_CONFIG = f"{POLICY}/{CONFIG}"


class NewerFormat(UsageError):
    pass


def check_version(content: dict[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this vqtrain reads up to {FORMAT_VERSION}. Upgrade vqtrain."
        )


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"{step:06d}"


def saved_steps(run: Path) -> list[int]:
    """The steps that have a checkpoint folder, intact or not, oldest first."""
    names = [path.name for path in (run / CHECKPOINTS).glob("*") if path.is_dir()]
    return sorted(int(name) for name in names if name.isdecimal() and name == f"{int(name):06d}")


def write_checksums(checkpoint: Path) -> None:
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    checksums = {path.relative_to(checkpoint).as_posix(): sha256(path) for path in files}
    (checkpoint / CHECKSUMS).write_bytes(json_bytes(checksums))


def damage(checkpoint: Path, part: str = "") -> str | None:
    """What is wrong with the files whose names start with `part`, if anything."""
    try:
        if not (checkpoint / CHECKSUMS).exists():
            check_version(read_json(inside(checkpoint, _CONFIG)), checkpoint)
            # Loading a policy needs no checksums: LeRobot writes none, and users delete the training state.
            return None if part else f"{CHECKSUMS} is missing"
        checksums = read_json(inside(checkpoint, CHECKSUMS))
        # Trust the version only if the checksum matches: otherwise a flipped bit would look like a newer format.
        if sha256(inside(checkpoint, _CONFIG)) == checksums.get(_CONFIG):
            check_version(read_json(checkpoint / _CONFIG), checkpoint)
        required = [*(f"{POLICY}/{name}" for name in (CONFIG, WEIGHTS, TRAIN_CONFIG)), POSITION, OPTIMIZERS]
        for name in dict.fromkeys([*required, *checksums]):
            if not name.startswith(part):
                continue
            if not (path := inside(checkpoint, name)).is_file():
                return f"{name} is missing"
            if sha256(path) != checksums.get(name):
                return f"{name} does not match its checksum"
    except NewerFormat:
        raise
    except (UsageError, OSError) as error:
        return str(error).removesuffix(" Restore it from a good copy.").rstrip(".")
    return None


def weights_digest(policy: Path) -> str:
    """A short hash of a policy's weights. It ties scores and trials to those weights."""
    return sha256(policy / WEIGHTS)[:16] if (policy / WEIGHTS).is_file() else ""


def step_of(policy: Path) -> int | None:
    """The training step of a policy folder. None for one that was copied out of its checkpoint."""
    position = policy.parent / POSITION
    return read_json(position).get("step") if position.is_file() else None


def newest_whole(run: Path, part: str = "") -> Path | None:
    """The newest intact checkpoint. Warns about each damaged one that it skips."""
    for step in reversed(saved_steps(run)):
        checkpoint = checkpoint_folder(run, step)
        if not (problem := damage(checkpoint, part)):
            return checkpoint
        warn(f"Skipping the damaged checkpoint {checkpoint}: {problem}.")
    return None


def follow_names(path: Path) -> Path:
    """Resolve `checkpoints/last` and `checkpoints/best` in a path, whether or not the links exist."""
    for named in [path, *path.parents]:
        if named.parent.name != CHECKPOINTS or named.name not in ("last", "best"):
            continue
        run = named.parent.parent
        if named.name == "last":
            target = newest_whole(run, POLICY)
        elif (named.parent / BEST).exists():
            step = read_json(named.parent / BEST).get("step")
            target = checkpoint_folder(run, step) if isinstance(step, int) else None
        else:
            raise UsageError(
                f"{run} has no best checkpoint, because no checkpoint was evaluated. Name the run's folder to use its "
                "newest checkpoint."
            )
        return target / path.relative_to(named) if target else path
    return path


def read_metrics(run: Path, up_to_step: int) -> list[dict[str, Any]]:
    if not (run / METRICS).exists():
        return []
    lines = []
    for text in (run / METRICS).read_bytes().splitlines():
        # A killed run can leave an incomplete last line.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (line := json.loads(text))["step"] <= up_to_step:
                lines.append(line)
    return lines


def metrics_behind(policy: Path) -> list[dict[str, Any]]:
    """The logged scores of a policy, and of the one that it was fine-tuned from. Empty for a copy outside its run."""
    checkpoint = policy.resolve().parent
    is_in_a_run = checkpoint.parent.name == CHECKPOINTS and checkpoint.name.isdecimal()
    lines = read_metrics(checkpoint.parents[1], int(checkpoint.name)) if is_in_a_run else []
    evaluations = [line for line in lines if line["step"] == int(checkpoint.name) and "loss" not in line]
    if not evaluations:
        return []
    return [line for line in lines if line["step"] == 0] + evaluations
