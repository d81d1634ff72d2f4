"""Writing the folders that LeRobot loads: as its own VQ-BeT, or for our plugin."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vqtrain.checkpoints import CONFIG, WEIGHTS
from vqtrain.config.features import Features
from vqtrain.config.parsing import to_plain
from vqtrain.console import count
from vqtrain.files import json_bytes
from vqtrain.formats import native
from vqtrain.formats.lerobot import (
    CODE_HEAD,
    CODEBOOK_BUFFERS,
    SEQUENTIAL_CODE_HEADS,
    VQVAE,
    Weights,
    renamed,
)
from vqtrain.formats.lookup import PLUGIN_POLICY
from vqtrain.formats.native import SavedPolicy

PLUGIN_TYPE = "vqtrain_plugin"
SERVER_CONFIG = "policy_server.json"

_SHARED_SETTINGS = """
    n_obs_steps n_action_pred_token action_chunk_size normalization_mapping vision_backbone crop_is_random
    use_group_norm spatial_softmax_num_keypoints vqvae_n_embed vqvae_embedding_dim vqvae_enc_hidden_dim gpt_block_size
    gpt_input_dim gpt_output_dim gpt_n_layer gpt_n_head gpt_hidden_dim dropout offset_loss_weight sequentially_select
    primary_code_loss_weight secondary_code_loss_weight
"""


def beyond_stock(saved: SavedPolicy) -> list[str]:
    """What the policy has that LeRobot's own VQ-BeT cannot express."""
    config, features = saved.config, saved.features
    cameras, keys = features.cameras, [vector.key for vector in features.states + features.actions]
    traits = {
        f"{len(cameras)} cameras": len(cameras) != 1,
        "other feature names": keys != ["observation.state", "action"]
        or not all(camera.key.startswith("observation.image") for camera in cameras),
        "several tasks": features.takes_task,
        "goals": bool(config.goal_keys),
        "a depth camera": any(camera.depth_range for camera in cameras),
        "resizing": any(camera.resized != camera.recorded for camera in cameras),
        f"the {config.vision_backbone} encoder": bool(cameras) and not config.has_resnet,
        "smooth offsets": config.smooth_offsets,
        "one token a step": config.token_layout != "per_input",
        "relative actions": any(anchor is not None for anchor in features.anchors),
        "summed velocities": bool(features.summed_actions),
        "rotations": bool(features.space.rotations or features.space.state_rotations),
        "relative states": bool(config.relative_states),
        "the state's movement": config.state_movement,
        count(config.vqvae_n_layers, "residual layer"): config.vqvae_n_layers != 2,
        "partly executed chunks": config.n_executed_actions != config.action_chunk_size,
    }
    return [trait for trait, applies in traits.items() if applies]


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


def _write_processors(folder: Path, settings: dict[str, Any], statistics: Weights | None) -> None:
    def step(name: str, **config: Any) -> dict[str, Any]:
        return {"registry_name": f"{name}_processor", "config": config}

    before = [step("rename_observations", rename_map={}), step("to_batch"), step("device", device="cpu")]
    after = [step("device", device="cpu")]
    if statistics:
        features, file = settings["input_features"] | settings["output_features"], "statistics.safetensors"
        native.write_tensors(folder / file, statistics)
        scaling = {"eps": 1e-8, "features": features, "norm_map": settings["normalization_mapping"]}
        before.append(step("normalizer", **scaling) | {"state_file": file})
        after.insert(0, step("unnormalizer", **scaling) | {"state_file": file})
    for name, steps in (("policy_preprocessor", before), ("policy_postprocessor", after)):
        (folder / f"{name}.json").write_bytes(json_bytes({"name": name, "steps": steps}))


def write_for_plugin(folder: Path, saved: SavedPolicy, options: dict[str, bool]) -> None:
    """Our own folder, inside one that tells LeRobot to hand it raw observations."""
    settings = {"type": PLUGIN_TYPE, "n_obs_steps": 1} | options
    settings |= _common_settings(saved.features.without_goals) | {"action_feature_names": saved.features.action_names}
    native.write_policy(folder / PLUGIN_POLICY, saved)
    (folder / CONFIG).write_bytes(json_bytes(settings))
    _write_processors(folder, settings, None)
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


def write_stock(folder: Path, saved: SavedPolicy) -> None:
    plain, camera = to_plain(saved.config), saved.features.cameras[0]
    settings = {"type": "vqbet"} | _common_settings(saved.features) | {n: plain[n] for n in _SHARED_SETTINGS.split()}
    settings |= {
        "crop_shape": None if camera.cropped == camera.recorded else camera.cropped,
        "pretrained_backbone_weights": None,
        # LeRobot divides by it.
        "bet_softmax_temperature": max(saved.config.bet_softmax_temperature, 1e-8),
    }
    (folder / CONFIG).write_bytes(json_bytes(settings))
    weights = _network_weights(saved) | _constants(saved)
    native.write_tensors(folder / WEIGHTS, {f"vqbet.{name}": weight.clone() for name, weight in weights.items()})
    _write_processors(folder, settings, _statistics(saved))


def _network_weights(saved: SavedPolicy) -> Weights:
    ours, config = dict(saved.weights), saved.config
    # We give a constant state column a fixed value, where LeRobot would divide by its empty range.
    constant, projection = ours["state.scaler.spread"] == 0, ours["tokens.state.weight"]
    if config.normalization_mapping.STATE == "MIN_MAX":
        ours["tokens.state.bias"] = ours["tokens.state.bias"] - projection[:, constant].sum(dim=1)
    ours["tokens.state.weight"] = projection * ~constant

    weights = renamed(ours, config.gpt_n_layer, to_lerobot=True) | {"action_token": ours["tokens.query"][None, None]}
    for name, theirs in CODEBOOK_BUFFERS.items():
        for layer, values in enumerate(ours[f"tokenizer.quantizer.{name}"]):
            weights[f"{VQVAE}.vq_layer.layers.{layer}._codebook.{theirs}"] = values[None]
    if not config.sequentially_select:
        for kind in ("weight", "bias"):
            weights[f"{CODE_HEAD}.{kind}"] = torch.cat(
                [weights.pop(f"{head}.{kind}") for head in SEQUENTIAL_CODE_HEADS]
            )
    return weights


def _constants(saved: SavedPolicy) -> Weights:
    config = saved.config
    # A ResNet's map is a 32nd of its input, rounded up.
    y, x = (torch.linspace(-1, 1, math.ceil(side / 32)) for side in saved.features.cameras[0].cropped)
    causal = torch.ones(1, 1, config.gpt_block_size, config.gpt_block_size).tril()
    return {
        "rgb_encoder.pool.pos_grid": torch.cartesian_prod(y, x).flip(1),
        "select_target_actions_indices": torch.tensor(config.query_steps)[:, None]
        + torch.arange(config.action_chunk_size),
        f"{VQVAE}.discretized": torch.tensor(True),
        f"{VQVAE}.vq_layer.freeze_codebook": torch.tensor(True),
        **{f"{VQVAE}.vq_layer.layers.{layer}._codebook.initted": torch.ones(1) for layer in range(2)},
        **{f"policy.transformer.h.{block}.attn.bias": causal for block in range(config.gpt_n_layer)},
    }


def _statistics(saved: SavedPolicy) -> Weights:
    ours, scalings = saved.weights, saved.config.normalization_mapping

    def of(key: str, scaling: str, origin: Tensor, spread: Tensor) -> Weights:
        if scaling == "MIN_MAX":
            return {f"{key}.min": origin.clone(), f"{key}.max": origin + 2 * spread}
        return {f"{key}.mean": origin.clone(), f"{key}.std": spread.clone()}

    spread = ours["state.scaler.spread"]
    pixels = (ours[f"cameras.0.pixel_{name}"][:, None, None] for name in ("mean", "std"))
    return (
        {"action.min": ours["targets.lowest"], "action.max": ours["targets.highest"]}
        | of("action", scalings.ACTION, ours["targets.scaler.origin"], ours["targets.scaler.spread"])
        | of("observation.state", scalings.STATE, ours["state.scaler.origin"], spread.masked_fill(spread == 0, 1))
        | of(saved.features.cameras[0].key, "MEAN_STD", *pixels)
    )
