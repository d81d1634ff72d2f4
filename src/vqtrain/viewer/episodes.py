"""The episodes of a dataset or a recording, as steps for a `Timeline`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vqtrain.config.commands import ViewConfig
from vqtrain.config.features import Vector
from vqtrain.config.policy import PolicyConfig
from vqtrain.control.network import TorchNetwork
from vqtrain.data.assembly import Request, survey_dataset, with_images
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings
from vqtrain.policy.model import VQBeT
from vqtrain.recorder.folder import POLICY_KEY, RecordingFolder
from vqtrain.recorder.layout import IS_NEW_PLAN, Row
from vqtrain.recorder.reading import RecordedEpisode
from vqtrain.recorder.rows import by_key, plan_columns
from vqtrain.viewer.timeline import Images, Subject

Steps = Iterator[tuple[Row, Images]]

N_SHOWN = 5
_IMAGE_SIZE = 320


def subject_of_recording(folder: RecordingFolder) -> Subject:
    info = folder.info
    about = info[POLICY_KEY]
    states, actions = (
        [Vector(key, info["features"][key]["names"]) for key in about[kind]] for kind in ("states", "actions")
    )
    return Subject(info["fps"], states, actions, about["cameras"], about["measured_by"])


def recorded_steps(episode: RecordedEpisode) -> Steps:
    for row, *images in zip(episode.rows(), *map(episode.images, episode.cameras), strict=True):
        yield row, dict(zip(episode.cameras, images, strict=True))


def load_episodes(config: ViewConfig, model: VQBeT | None) -> Dataset:
    """With every timestep as it was recorded, also those that training would leave out or repair."""
    chosen = replace(
        config.dataset, root=config.path or config.dataset.root, keep_all_rows=True, mend_wild_values=False
    )
    policy = model.config if model else PolicyConfig(image_size=_IMAGE_SIZE, crop_shape=None)
    features = model.features if model else None
    request = Request(chosen, policy, config.rename_map, required=features, finds_unusual=False)
    if config.episode is not None:
        chosen.episodes = [config.episode]
    elif chosen.episodes is None:
        chosen.episodes = list(survey_dataset(request, Findings()).episodes)[:N_SHOWN]
    return with_images(survey_dataset(request, Findings()), request)


def subject_of_dataset(dataset: Dataset) -> Subject:
    states = [name for vector in dataset.state_vectors for name in vector.names]
    actions = [name for vector in dataset.action_vectors for name in vector.names]
    measured_by = {actions[action]: states[column] for action, column in dataset.space.drives.items()}
    cameras = [camera.key for camera in dataset.cameras]
    return Subject(dataset.fps, dataset.state_vectors, dataset.action_vectors, cameras, measured_by)


def demonstrated_steps(dataset: Dataset, episode: int, model: VQBeT | None) -> Steps:
    """With a model, also its most likely plans from the demonstration's observations."""
    space = dataset.space
    for index, timestep in enumerate(dataset.episodes[episode]):
        row = by_key(dataset.state_vectors, space.decode_state(dataset.state[timestep]))
        row |= by_key(dataset.action_vectors, space.decode(dataset.actions[timestep]))
        if model and index % model.config.n_executed_actions == 0:
            row |= _plan_at(dataset, timestep, model)
        stacks = dataset.images_at(np.array([timestep]))
        yield row, {camera.key: stack[0] for camera, stack in zip(dataset.cameras, stacks, strict=True)}


def _plan_at(dataset: Dataset, timestep: int, model: VQBeT) -> Row:
    config = model.config
    seen = dataset.windows(np.array([timestep]), config).observation
    assert seen.task is not None
    network = TorchNetwork(model)
    steps = [network.encode([stack[:, n].numpy() for stack in seen.images]) for n in range(config.n_frames)]
    history = seen.state if seen.history is None else seen.history
    tasks = seen.task.numpy() * (seen.task.numpy() <= len(model.features.tasks))  # An unknown task counts as none.
    even_noise = np.full((1, config.vqvae_n_layers, config.vqvae_n_embed), 0.5, np.float32)
    prediction = network.predict(seen.state.numpy(), steps, tasks, history.numpy(), even_noise)
    return plan_columns(prediction, 0, dataset.space) | {IS_NEW_PLAN: True}
