"""Writing the folder that LeRobot loads through our plugin."""

from pathlib import Path
from typing import Any

from vqtrain.checkpoints import CONFIG
from vqtrain.config.features import Features
from vqtrain.files import json_bytes
from vqtrain.policy_io import native
from vqtrain.policy_io.lookup import PLUGIN_POLICY
from vqtrain.policy_io.native import SavedPolicy

PLUGIN_TYPE = "vqtrain_plugin"
SERVER_CONFIG = "policy_server.json"


def _common_settings(features: Features) -> dict[str, Any]:
    inputs: dict[str, Any] = {
        vector.key: {
            "type": "ENV" if vector.key == "observation.environment_state" else "STATE",
            "shape": [vector.width],
        }
        for vector in features.states
    }
    inputs |= {c.key: {"type": "VISUAL", "shape": [1 if c.depth_range else 3, *c.recorded]} for c in features.cameras}
    outputs = {"action": {"type": "ACTION", "shape": [len(features.action_names)]}}
    return {"input_features": inputs, "output_features": outputs, "device": None, "push_to_hub": False}


def _write_processors(folder: Path) -> None:
    def step(name: str, **config: Any) -> dict[str, Any]:
        return {"registry_name": f"{name}_processor", "config": config}

    before = [step("rename_observations", rename_map={}), step("to_batch"), step("device", device="cpu")]
    after = [step("device", device="cpu")]
    for name, steps in (("policy_preprocessor", before), ("policy_postprocessor", after)):
        (folder / f"{name}.json").write_bytes(json_bytes({"name": name, "steps": steps}))


def write_for_plugin(folder: Path, saved: SavedPolicy, options: dict[str, bool]) -> None:
    """Write our policy folder inside one that tells LeRobot to pass it raw observations."""
    settings = {"type": PLUGIN_TYPE, "n_obs_steps": 1} | options
    settings |= _common_settings(saved.features.without_goals) | {"action_feature_names": saved.features.action_names}
    native.write_policy(folder / PLUGIN_POLICY, saved)
    (folder / CONFIG).write_bytes(json_bytes(settings))
    _write_processors(folder)
    (folder / SERVER_CONFIG).write_bytes(json_bytes(_server_settings(saved.features.without_goals)))


def _server_settings(features: Features) -> dict[str, Any]:
    """For `lerobot-policy-server`, which must be told every feature."""

    def feature(name: str, shape: list[int], dtype: str = "float32", **more: Any) -> dict[str, Any]:
        return {"name": name, "shape": shape, "dtype": dtype, "semantics": "as-recorded"} | more

    inputs = [feature(vector.key, [vector.width], names=vector.names) for vector in features.states]
    inputs += [
        feature(c.key, [*c.recorded, 1]) if c.depth_range else feature(c.key, [*c.recorded, 3], "uint8", kind="rgb")
        for c in features.cameras
    ]
    return {
        "deployment": "vqtrain",
        "semantics": "as-recorded",
        "model": {"device": "cpu"},
        "execution": {"action_fps": features.fps or 30, "supported_modes": ["chunk", "rtc_guided"]},
        "zenoh": {"listen_endpoints": ["tcp/127.0.0.1:7447"]},
        "features": inputs,
        "action_feature": feature("action", [len(features.action_names)], names=features.action_names),
    }
