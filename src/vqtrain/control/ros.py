"""`vqtrain ros`. An ONNX export runs without importing PyTorch."""

import importlib.util
from pathlib import Path

from vqtrain.config.commands import RosConfig
from vqtrain.errors import UsageError, import_extra
from vqtrain.registry import discover
from vqtrain.runtime.controller import Controller
from vqtrain.runtime.inputs import BadInput


def _load(config: RosConfig) -> Controller:
    settings = config.policy
    if Path(settings.required_path, "policy.onnx").expanduser().is_file():
        if config.record or any(value is not None for name, value in settings.changes.items() if name != "force"):
            raise UsageError(
                "An ONNX export keeps its settings and does not record. Remove those flags, or name the run."
            )
        import_extra("onnxruntime", "onnx")
        from vqtrain.runtime.onnx_policy import OnnxPolicy

        folder = Path(settings.required_path).expanduser()
        return OnnxPolicy(
            folder, background=True, force=settings.force, hold_still=settings.hold_still, limit_rate=False
        )
    from vqtrain.control.policy import Policy
    from vqtrain.device import device_for_a_robot
    from vqtrain.policy.weights import load_model
    from vqtrain.runtime.runner import Options

    discover(config.discover_packages_path)
    model = load_model(settings.required_path, **settings.changes).to(device_for_a_robot(settings.device))
    options = Options(background=True, force=settings.force, hold_still=settings.hold_still)
    return Policy(model, options, limit_rate=False, record=config.record)


def run_ros(config: RosConfig, ros_arguments: list[str]) -> None:
    if not importlib.util.find_spec("rclpy"):
        raise UsageError(
            "This Python cannot find rclpy, which comes with ROS 2. Source your ROS's setup.bash, and install vqtrain "
            "for the Python version that ROS uses."
        )
    from vqtrain.runtime.ros.node import run_node

    try:
        run_node(_load(config), ros_arguments)
    except BadInput as error:
        raise UsageError(str(error)) from None
