"""Starts a recorder for a model. A robot that does not record never imports its libraries."""

from pathlib import Path
from typing import TYPE_CHECKING

from vqtrain.policy.model import VQBeT

if TYPE_CHECKING:
    from vqtrain.recorder.layout import Layout
    from vqtrain.recorder.listener import Recorder


def layout_of(model: VQBeT) -> "Layout":
    from vqtrain.recorder.layout import Layout

    config = model.config
    chunk_size = config.action_chunk_size - config.n_skipped_actions
    n_keypoints = model.encoders[0].n_keypoints if model.cameras else 0
    return Layout(model.features, chunk_size, (config.vqvae_n_layers, config.vqvae_n_embed), n_keypoints)


def recorder_for(model: VQBeT, folder: str | Path | None) -> "Recorder | None":
    if folder is None:
        return None
    from vqtrain.recorder.layout import policy_digest
    from vqtrain.recorder.listener import Recorder

    return Recorder(folder, layout_of(model), policy_digest(model.state_dict()), model.config.n_executed_actions)
