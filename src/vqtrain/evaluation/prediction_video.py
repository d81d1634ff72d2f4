"""A video of a recorded episode: its images, and for each joint the demonstrated motion with the policy's plans."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from vqtrain.data.dataset import Dataset
from vqtrain.evaluation.prediction import greedy_chunks
from vqtrain.policy.model import VQBeT
from vqtrain.video_writer import VideoWriter

_WIDTH = 600
_PLOTS_PER_ROW = 3
_PLOT_HEIGHT = 96
_TITLE_HEIGHT = 20
_MARGIN = 8
_MOST_PLANS = 40
_MOST_FRAMES = 120
_LONGEST_SECONDS = 12
_DEMONSTRATED = (150, 150, 150)
_PREDICTED = (220, 90, 0)
_NOW = (200, 215, 235)


class _Plots:
    """One plot for each action column. Earlier plans stay visible."""

    def __init__(self, names: list[str], actions: NDArray[np.float32]) -> None:
        self._n_timesteps = len(actions)
        self._lowest = actions.min(axis=0)
        self._ranges = np.maximum(np.ptp(actions, axis=0), 1e-6)
        self._n_columns = len(names)
        self.image = Image.new("RGB", (_WIDTH, _PLOT_HEIGHT * math.ceil(len(names) / _PLOTS_PER_ROW)), "white")
        pen = ImageDraw.Draw(self.image)
        for column, name in enumerate(names):
            left, top, _, _ = self._box(column)
            pen.text((left, top - _TITLE_HEIGHT + 2), name[-26:], fill="black", font_size=13)
        self.draw(0, actions, _DEMONSTRATED, width=4)

    def _box(self, column: int) -> tuple[float, float, float, float]:
        row, place = divmod(column, _PLOTS_PER_ROW)
        width = _WIDTH / _PLOTS_PER_ROW
        top = row * _PLOT_HEIGHT
        return place * width + _MARGIN, top + _TITLE_HEIGHT, (place + 1) * width - _MARGIN, top + _PLOT_HEIGHT - _MARGIN

    def draw(self, start: int, actions: NDArray[np.float32], colour: tuple[int, int, int], width: int) -> None:
        actions = actions[: self._n_timesteps - start]
        across = (start + np.arange(len(actions))) / self._n_timesteps
        heights = ((actions - self._lowest) / self._ranges).clip(-0.1, 1.1)
        for column in range(self._n_columns):
            left, top, right, bottom = self._box(column)
            points = np.stack([left + across * (right - left), bottom - heights[:, column] * (bottom - top)], axis=1)
            ImageDraw.Draw(self.image).line(points.ravel().tolist(), fill=colour, width=width)

    def at(self, timestep: int) -> Image.Image:
        image = self.image.copy()
        for column in range(self._n_columns):
            left, top, right, bottom = self._box(column)
            x = left + (right - left) * timestep / self._n_timesteps
            ImageDraw.Draw(image).line([x, top, x, bottom], fill=_NOW, width=2)
        return image


def _side_by_side(images: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    width = _WIDTH // max(2, len(images))
    height = max(round(width * image.shape[0] / image.shape[1]) for image in images)
    row = Image.new("RGB", (_WIDTH, height), "white")
    for index, image in enumerate(images):
        resized = Image.fromarray(image).resize((width, round(width * image.shape[0] / image.shape[1])))
        row.paste(resized, ((_WIDTH - len(images) * width) // 2 + index * width, 0))
    return np.asarray(row)


def prediction_video(model: VQBeT, dataset: Dataset, episode: int) -> bytes:
    """As MP4. A long episode is played faster."""
    timesteps = np.array(dataset.episodes[episode])
    interval = max(model.config.n_executed_actions, math.ceil(len(timesteps) / _MOST_PLANS))
    chunks = greedy_chunks(model, dataset.windows(timesteps[::interval], model.config).observation)
    plots = _Plots(model.features.action_names, dataset.actions[timesteps])
    shown = range(0, len(timesteps), math.ceil(len(timesteps) / _MOST_FRAMES))
    video = VideoWriter(len(shown) / min(len(timesteps) / dataset.fps, _LONGEST_SECONDS))
    n_drawn = 0
    for index in shown:
        while n_drawn * interval <= index:
            plots.draw(n_drawn * interval, chunks[n_drawn], _PREDICTED, width=2)
            n_drawn += 1
        images = [stack[0] for stack in dataset.images_at(timesteps[[index]])]
        parts = [_side_by_side(images)] if images else []
        video.add(np.vstack([*parts, np.asarray(plots.at(index))]))
    return video.finish()
