"""`vqtrain export`."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from vqtrain import checkpoints, console, shell
from vqtrain.config import layers
from vqtrain.config.commands import ExportConfig
from vqtrain.config.features import Features
from vqtrain.errors import UsageError
from vqtrain.evaluation import verdict
from vqtrain.export import onnx
from vqtrain.files import PARTIAL, json_bytes, read_json, rename, replace_file, writing_to
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_model
from vqtrain.policy_io import lerobot_export
from vqtrain.policy_io.lookup import find_policy
from vqtrain.policy_io.native import SavedPolicy
from vqtrain.registry import discover

_PLUGIN_FLAG = "--discover_packages_path=vqtrain.export.lerobot_plugin"
# Lists the files of an export while they are moved into place.
_MOVING = ".moving.json"


def export_policy(path_or_hub_id: str | Path, /, **flags: Any) -> Path:
    """Do what `vqtrain export` does, and return the folder. `flags` are the command's, with a dict for a group."""
    return run_export(layers.load(ExportConfig, None, [*flags.items(), ("policy.path", path_or_hub_id)]))


def run_export(config: ExportConfig) -> Path:
    path = config.policy.required_path
    output = config.output_dir
    if not (config.format and output):
        raise UsageError(
            "The export needs a format and a folder. Pass --format=lerobot or --format=onnx, and --output_dir=OUT."
        )
    if config.policy.device not in (None, "auto", "cpu"):
        raise UsageError("An export is always made on the CPU, and works on any device. Remove --policy.device.")
    discover(config.discover_packages_path)
    # A policy that was saved without guards gets them, unless the flags say otherwise.
    is_guarded = config.policy.limit_range is not False
    guards = {
        "limit_range": is_guarded,
        "limit_speed": is_guarded if config.policy.limit_speed is None else config.policy.limit_speed,
    }
    model = load_model(source := find_policy(path), **config.policy.changes | guards)
    if is_guarded and not model.targets.lowest.isfinite().all():
        raise UsageError(
            f"{path} does not store the range of its actions, so its export would have no guards (safety limits). "
            "Fine-tune it first, or export without guards: --policy.limit_range=false."
        )
    if config.format == "onnx" and (config.policy.force or config.policy.hold_still is not None):
        raise UsageError(
            "In ONNX, force and hold_still are arguments of OnnxPolicy. Remove the flags, and pass them there."
        )
    # Written to a temporary folder, so that a failed export leaves nothing that looks like a policy.
    staging = output / f".export{PARTIAL}"
    with writing_to(output):
        _remove_killed_export(staging)
        if output.exists() and os.listdir(output):
            raise UsageError(f"{output} is not empty. Choose a new --output_dir.")
        try:
            staging.mkdir(parents=True, exist_ok=True)
            write = _for_lerobot if config.format == "lerobot" else _for_onnx
            message = write(staging, model, config, output)
            names = os.listdir(staging)
            replace_file(staging / _MOVING, json_bytes({"names": names}))
            for name in names:
                rename(staging / name, output / name, patience=30)
            (staging / _MOVING).unlink()
        finally:
            with contextlib.suppress(OSError):
                _remove_killed_export(staging)
    console.say(message)
    if not is_guarded:
        console.warn("This export has no guards (safety limits), as you asked. Do not use it on a real robot.")
    if evaluations := checkpoints.metrics_behind(source):
        console.say(verdict.judge_run(evaluations).as_text())
    return output


def _remove_killed_export(staging: Path) -> None:
    """Remove an unfinished export, including the files that it had already moved into place."""
    moved = read_json(staging / _MOVING)["names"] if (staging / _MOVING).exists() else []
    moved_paths = [path for path in staging.parent.glob("*") if path.name in moved]
    for path in [*moved_paths, staging]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _for_lerobot(folder: Path, model: VQBeT, config: ExportConfig, output: Path) -> str:
    features = model.features
    flags = [f"--policy.path={output}", _PLUGIN_FLAG]
    saved = SavedPolicy(model.config, features, model.state_dict())
    options = {"force": True} if config.policy.force else {}
    if config.policy.hold_still is not None:
        options["hold_still"] = config.policy.hold_still
    lerobot_export.write_for_plugin(folder, saved, options)
    if model.config.goal_keys:
        flags.append("--policy.goal=GOAL.npz")
    if module := config.discover_packages_path:
        flags.append(f"--encoder.discover_packages_path={module}")
    rollout = ["lerobot-rollout", "--strategy.type=base", *flags, *_robot_flags(features)]
    message = (
        f"Wrote {output}. To run it, install vqtrain in the same Python environment as LeRobot.\n{_terms(features)}\n"
        f"To run it on a robot, replace the words in capitals with your own values:\n  {shell.command(rollout)}"
    )
    if simulator := _pusht_flags(features):
        message += f"\nTo run it in LeRobot's PushT simulator:\n  {shell.command(['lerobot-eval', *flags, *simulator])}"
    return message


def _pusht_flags(features: Features) -> list[str]:
    """Empty for a policy that cannot act in PushT."""
    if (
        len(features.action_names) != 2
        or features.input_keys[0] != "observation.state"
        or features.states[0].width != 2
    ):
        return []
    if features.input_keys[1:] == ["observation.environment_state"] and features.states[1].width == 16:
        # LeRobot renders videos of its rollouts unless it records them, and cannot render without a camera.
        return ["--env.type=pusht", "--env.obs_type=environment_state_agent_pos", "--eval.recording=true"]
    return ["--env.type=pusht"] if features.input_keys[1:] == ["observation.image"] else []


def _robot_flags(features: Features) -> list[str]:
    cameras: dict[str, dict[str, Any]] = {}
    for camera in features.without_goals.cameras:
        name = camera.key.removeprefix("observation.images.")
        height, width = camera.recorded
        if camera.depth_range:
            # LeRobot gives the depths of the camera `front` as `front_depth`.
            source = {"type": "intelrealsense", "serial_number_or_name": "SERIAL", "use_depth": True}
            cameras[name.removesuffix("_depth")] = source | {"height": height, "width": width, "fps": 30}
        else:
            usual = {"type": "opencv", "index_or_path": "CAMERA", "height": height, "width": width, "fps": 30}
            cameras.setdefault(name, usual)
    flags = [
        f"--fps={features.fps:g}" if features.fps else "--fps=DATASET_FPS",
        "--robot.type=ROBOT",
        "--robot.port=PORT",
        "--robot.id=RECORDING_ID",
    ]
    if features.takes_task:
        flags.append(f"--task={features.tasks[0]}")
    if cameras:
        flags.append(f"--robot.cameras={shell.mapping(cameras)}")
    return flags


def _terms(features: Features) -> str:
    rate = f"{features.fps:g} fps" if features.fps else "unknown; use the frame rate of the training dataset"
    rows = [["rate", rate], *([vector.key, ", ".join(vector.names)] for vector in features.states + features.actions)]
    rows += [["task", repr(task)] for task in features.tasks if features.takes_task]
    return f"The robot must use this control rate and this joint order:\n{console.table(rows)}"


def _for_onnx(folder: Path, model: VQBeT, config: ExportConfig, output: Path) -> str:
    gap = onnx.write_onnx(folder, model)
    return (
        f"Wrote {output / onnx.GRAPH} and {onnx.DESCRIPTION}, which describes its inputs. With the same inputs and "
        f"noise, its actions differ from PyTorch's by at most {gap:.2g}.\n{_terms(model.features)}\n"
        "Copy the whole folder to the robot. It needs only onnxruntime and NumPy. Run this inside the folder:\n"
        f"  from {onnx.LOOP} import OnnxPolicy\n  policy = OnnxPolicy('.')\n"
        "  action = policy.select_action(observation)  # once per control step"
    )
