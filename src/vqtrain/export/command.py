"""`vqtrain export`."""

import json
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
from vqtrain.export import onnx, upload
from vqtrain.files import PARTIAL, writing_to
from vqtrain.formats import lerobot_export
from vqtrain.formats.lookup import find_policy
from vqtrain.formats.native import SavedPolicy
from vqtrain.policy.encoders import discover
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_model

# Not under `--policy.`: beside --policy.path, LeRobot 0.6.1 would take it for a setting of the policy.
_PLUGIN_FLAG = "--discover_packages_path=vqtrain.export.lerobot_plugin"


def export_policy(path_or_hub_id: str | Path, /, **flags: Any) -> Path:
    """Do what `vqtrain export` does, and return the folder. `flags` are the command's, with a dict for a group."""
    return run_export(layers.load(ExportConfig, None, [*flags.items(), ("policy.path", path_or_hub_id)]))


def run_export(config: ExportConfig) -> Path:
    path, output = config.policy.required_path, config.output_dir
    if not (config.format and output):
        raise UsageError("Say what to write and where: --format=lerobot or --format=onnx, and --output_dir=OUT.")
    if config.policy.device not in (None, "auto", "cpu"):
        raise UsageError("An export belongs to no device, and is made on the CPU. Drop --policy.device.")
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
            f"{path} does not know the range of its actions, so its export would have no guards. Fine-tune it first, "
            "or ask for one without: --policy.limit_range=false."
        )
    if config.format == "onnx" and (config.policy.force or config.policy.hold_still):
        raise UsageError(
            "In ONNX, force and hold_still are arguments of OnnxPolicy. Drop the flags, and pass them there."
        )
    model.config.task_encoder = upload.public_name(model.config.task_encoder)
    # Written aside, so that a failed export leaves nothing that looks like a policy.
    aside = output / f".export{PARTIAL}"
    with writing_to(output):
        if output.exists() and set(os.listdir(output)) - {aside.name}:
            raise UsageError(f"{output} is not empty. Choose a new --output_dir.")
        try:
            aside.mkdir(parents=True, exist_ok=True)
            write = _for_lerobot if config.format == "lerobot" else _for_onnx
            message = write(aside, model, config, output)
            for file in list(aside.iterdir()):
                file.rename(output / file.name)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    console.say(message)
    if not is_guarded:
        console.warn("This export has no guards, as asked. Keep it off a real robot.")
    for remark in verdict.judge_run(checkpoints.metrics_behind(source)):
        if remark.is_warning:
            console.warn(f"From its verdict: {remark.text}")
    return output


def _for_lerobot(folder: Path, model: VQBeT, config: ExportConfig, output: Path) -> str:
    features, flags = model.features, [f"--policy.path={output}"]
    saved = SavedPolicy(model.config, features, model.state_dict())
    options = {name: True for name in ("force", "hold_still") if getattr(config.policy, name)}
    has_guards = model.config.limit_range or model.config.limit_speed or config.policy.blend_chunks
    if traits := lerobot_export.beyond_stock(saved) + ["guards"] * bool(has_guards) + list(options):
        lerobot_export.write_for_plugin(folder, saved, options)
        flags += [_PLUGIN_FLAG, *["--policy.goal=GOAL.npz"] * bool(model.config.goal_keys)]
        if module := config.discover_packages_path:
            flags.append(f"--encoder.discover_packages_path={module}")
        how = f"LeRobot's own VQ-BeT cannot express it ({', '.join(traits)}), so install vqtrain beside LeRobot."
    else:
        lerobot_export.write_stock(folder, saved)
        how = "It is LeRobot's own VQ-BeT, and needs nothing of vqtrain."
    is_keypoints = features.input_keys == ["observation.state", "observation.environment_state"]
    # LeRobot 0.7 films its rollouts unless it records them, and cannot film without a camera.
    env = ["--env.type=pusht", *["--env.obs_type=environment_state_agent_pos", "--eval.recording=true"] * is_keypoints]
    rollout = ["lerobot-rollout", "--strategy.type=base", *flags, *_robot_flags(features)]
    return (
        f"Wrote {output}. {how}\n{_terms(features)}\nOn a robot, with your own in place of the capitals:\n"
        f"  {shell.command(rollout)}\nOr in simulation, with your --env.type:\n"
        f"  {shell.command(['lerobot-eval', *flags, *env])}"
    )


def _robot_flags(features: Features) -> list[str]:
    cameras = {
        camera.key.removeprefix("observation.images."): {
            "type": "opencv",
            "index_or_path": "CAMERA",
            "height": camera.recorded[0],
            "width": camera.recorded[1],
            "fps": 30,
        }
        for camera in features.without_goals.cameras
    }
    flags = [
        f"--fps={features.fps:g}" if features.fps else "--fps=DATASET_FPS",
        "--robot.type=ROBOT",
        "--robot.port=PORT",
        "--robot.id=RECORDING_ID",
    ]
    flags += [f"--task={features.tasks[0]}"] if features.takes_task else []
    return flags + [f"--robot.cameras={json.dumps(cameras)}"] * bool(cameras)


def _terms(features: Features) -> str:
    rate = f"{features.fps:g} fps" if features.fps else "its dataset's frame rate, which it does not know"
    rows = [["rate", rate], *([vector.key, ", ".join(vector.names)] for vector in features.states + features.actions)]
    rows += [["task", repr(task)] for task in features.tasks if features.takes_task]
    return f"The robot must keep to this rate, and to this order of joints:\n{console.table(rows)}"


def _for_onnx(folder: Path, model: VQBeT, config: ExportConfig, output: Path) -> str:
    gap = onnx.write_onnx(folder, model)
    return (
        f"Wrote {output / onnx.GRAPH}, and {onnx.DESCRIPTION}, which describes its inputs. "
        f"On the same inputs and noise, its actions are within {gap:.2g} of PyTorch's.\n{_terms(model.features)}\n"
        "Copy the whole folder to the robot. There, from within it, and with only onnxruntime and NumPy:\n"
        f"  from {onnx.LOOP} import OnnxPolicy\n  policy = OnnxPolicy('.')\n"
        "  action = policy.select_action(observation)  # once a tick"
    )
