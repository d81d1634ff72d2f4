"""Small models whose sizes all differ, so that no two axes can be confused unnoticed."""

from dataclasses import replace

import torch

from vqtrain.config.features import Camera, Features, Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.learning.batch import Batch
from vqtrain.learning.future_states import N_FUTURE_STATES
from vqtrain.learning.method import add_loss_terms
from vqtrain.observation import Observation
from vqtrain.policy.encoders import encoder_named
from vqtrain.policy.model import VQBeT

from support.runs import SMALL_MODEL


def make_model(
    n_cameras=2, states=(7, 4), anchors=(5, None, 0), sizes=((40, 56), (64, 36)), has_waypoints=False, **settings
):
    every_part = {"vqvae_n_layers": 3, "n_action_pred_token": 2, "state_movement": True, "dropout": 0.1}
    config = PolicyConfig(**(SMALL_MODEL | every_part | settings))
    wanted = encoder_named(config.vision_backbone).input_size
    cameras = [Camera.sized_for(f"camera{n}", size, config, wanted) for n, size in enumerate(sizes[:n_cameras])]
    cameras = [replace(camera, mount="moving" if config.fixed_cameras is False else "fixed") for camera in cameras]
    vectors = [Vector.unnamed(f"state{n}", width) for n, width in enumerate(states)]
    torch.manual_seed(0)
    features = Features(vectors, cameras, [Vector.unnamed("action", len(anchors))], list(anchors), 10)
    if has_waypoints:
        cameras[-1] = replace(cameras[-1], mount="moving")
        features = replace(features, grippers=[1], waypoint_joints={0: 5, 2: 0})
    model = VQBeT(config, features)
    add_loss_terms(model)
    model.tokenizer.quantizer.revive(torch.randn_like(model.tokenizer.quantizer.codebooks))
    return model


def make_batch(model, size=6):
    config, features = model.config, model.features
    state = torch.randn(size, config.n_obs_steps, len(features.state_names))
    frames = [torch.randint(256, (size, config.n_frames, *c.resized, 3), dtype=torch.uint8) for c in features.cameras]
    return Batch(
        observation=Observation(state, frames),
        actions=torch.randn(size, config.n_window_actions, len(features.anchors)),
        is_padding=torch.zeros(size, config.n_window_actions, dtype=torch.bool),
        draws={
            "state_noise": 0.1 * torch.randn_like(state),
            "corners": torch.randint(4, (size, len(features.cameras), 2)),
            "colours": torch.rand(size, len(features.cameras), 6),
            "keypoint_noise": 0.1 * torch.randn(size, len(features.cameras), config.n_frames, 8),
            "code_noise": torch.rand(size, len(config.query_steps), config.vqvae_n_layers, config.vqvae_n_embed),
        },
        targets={
            "outline": torch.randn(size, N_FUTURE_STATES, len(features.state_names)),
            "waypoint": torch.randn_like(state[:, :1]),
        },
        cached_features=[],
    )


def raw_observation(model, seed=0, batch=()):
    generator = torch.Generator().manual_seed(seed)
    states = {v.key: torch.randn(*batch, v.width, generator=generator) for v in model.features.states}
    frames = {
        c.key: torch.randint(256, (*batch, *c.recorded, 3), generator=generator).byte() for c in model.features.cameras
    }
    return {key: value.numpy() for key, value in (states | frames).items()}
