"""The plots of the report and of `vqtrain check`, as PNG files in memory."""

import io
import warnings
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from vqtrain.data.dataset import Dataset
from vqtrain.evaluation.prediction import greedy_chunks
from vqtrain.policy.model import VQBeT

Tiles = list[tuple[str, bytes]]
"""Each plot's title and PNG file. They are separate pictures, so that a page can wrap them to any width."""

_TILE_WIDTH = 330
_TILE_HEIGHT = 230
_MOST_LAYERS = 3
_MOST_POINTS = 1000
_OTHERS_DRAWN = 10
_SHEET_EPISODES = 4
SHEET_IMAGES = 6


def _panels(titles: list[str], x_label: str) -> tuple[Figure, list[Axes]]:
    """One figure with all panels in a column, because each figure has a fixed cost."""
    n_panels = len(titles)
    figure = Figure(figsize=(_TILE_WIDTH / 100, n_panels * _TILE_HEIGHT / 100), dpi=100)
    panels = []
    for index, title in enumerate(titles):
        panel = figure.add_axes((0.17, (n_panels - index - 0.8) / n_panels, 0.79, 0.67 / n_panels))
        panel.set_title(title, fontsize=10, parse_math=False, y=1)
        panel.set_xlabel(x_label, fontsize=8)
        panel.tick_params(labelsize=8)
        panel.locator_params(nbins=4)
        panel.spines[["top", "right"]].set_visible(False)
        panels.append(panel)
    return figure, panels


def _tiles(figure: Figure) -> Tiles:
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        canvas.draw()  # type: ignore[no-untyped-call]
    pixels = np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
    parts = np.array_split(pixels, len(figure.axes))
    return [(panel.get_title(), png(Image.fromarray(part))) for panel, part in zip(figure.axes, parts, strict=True)]


def png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG")
    return content.getvalue()


def curves(lines: list[dict[str, Any]], names: list[str]) -> Tiles:
    figure, panels = _panels([name.replace("_", " ") for name in names], "step")
    for panel, name in zip(panels, names, strict=True):
        points = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
        panel.plot(
            *zip(*points[:: len(points) // _MOST_POINTS + 1], strict=True), marker="." if len(points) < 30 else ""
        )
    return _tiles(figure)


@torch.no_grad()
def codes(model: VQBeT) -> Tiles:
    """How often each code is used, and what the first layer's codes decode to, each with the commonest later codes."""
    counts = model.tokenizer.quantizer.running_counts
    chosen = counts.argmax(dim=-1).repeat(counts.shape[1], 1)
    chosen[:, 0] = torch.arange(counts.shape[1])
    chunks = model.targets.scaler.undo(model.tokenizer.decode(chosen)).cpu().numpy()
    shares = (counts / counts.sum(dim=-1, keepdim=True).clamp(min=1e-9)).cpu().numpy()[:_MOST_LAYERS]
    features = model.features
    joints = [
        n + (" - state" if a is not None else "") for n, a in zip(features.action_names, features.anchors, strict=True)
    ]
    for column in features.summed_actions:
        joints[column] += ", summed"
    figure, panels = _panels([f"usage, layer {n + 1}" for n in range(len(shares))] + joints, "step in the chunk")
    for panel, share in zip(panels, shares, strict=False):
        panel.stairs(share, np.arange(len(share) + 1) - 0.5, fill=True)
        panel.set_xlabel("code")
    for joint, panel in enumerate(panels[len(shares) :]):
        panel.plot(chunks[:64, :, joint].T, linewidth=1, marker="." if chunks.shape[1] == 1 else "")
    return _tiles(figure)


def predictions(model: VQBeT, dataset: Dataset, episode: int) -> Tiles:
    """What the policy would execute along a recorded episode, replanning from the recorded observations."""
    timesteps = np.array(dataset.episodes[episode][: 64 * model.config.n_executed_actions])
    n_executed = model.config.n_executed_actions
    planned = greedy_chunks(model, dataset.windows(timesteps[::n_executed], model.config).observation)[:, :n_executed]
    predicted = np.concatenate(list(planned))[: len(timesteps)]
    figure, panels = _panels(model.features.action_names, "timestep")
    for joint, panel in enumerate(panels):
        panel.plot(dataset.actions[timesteps, joint], color="0.55", label="recorded")
        panel.plot(predicted[:, joint], linewidth=1, label="predicted")
    panels[0].legend(fontsize=8, frameon=False)
    return _tiles(figure)


def episode_curves(dataset: Dataset, episode: int, peers: list[int]) -> Tiles:
    """An episode's actions and the states that they drive, over other episodes' actions. Constant ones come last."""
    names = [name for vector in dataset.action_vectors for name in vector.names]
    joints = np.argsort(np.ptp(dataset.actions, axis=0) == 0, kind="stable").tolist()
    timesteps = dataset.episodes[episode]
    figure, panels = _panels([names[joint] for joint in joints], "timestep")
    for joint, panel in zip(joints, panels, strict=True):
        for position, peer in enumerate(peers[:: len(peers) // _OTHERS_DRAWN + 1]):
            label = None if position else "other episodes' actions"
            panel.plot(dataset.actions[dataset.episodes[peer], joint], color="0.82", linewidth=1, label=label)
        panel.plot(dataset.actions[timesteps, joint], linewidth=1.2, label="action")
    for action, column in dataset.space.drives.items():
        executed = dataset.space.joints[action].executed(dataset.state[timesteps, column])
        panels[joints.index(action)].plot(executed, linewidth=1, linestyle="--", label="what the arm did")
    panels[0].legend(fontsize=8, frameon=False)
    return _tiles(figure)


def compared_paths(names: list[str], paths: dict[str, NDArray[np.float32]], fps: float, mark: float | None) -> Tiles:
    """Labelled paths (timesteps, columns) over time, with a line at `mark` seconds."""
    figure, panels = _panels(names, "seconds, at the policy's rate")
    for column, panel in enumerate(panels):
        for label, path in paths.items():
            panel.plot(np.arange(len(path)) / fps, path[:, column], linewidth=1.2, label=label)
        if mark is not None:
            panel.axvline(mark, color="0.5", linestyle=":")
    panels[0].legend(fontsize=8, frameon=False)
    return _tiles(figure)


def contact_sheet(dataset: Dataset, episodes: list[int] | None = None) -> bytes:
    """Images of these episodes, or of some from across the dataset, resized and cropped as the policy sees them."""
    numbers = list(dataset.episodes)
    episodes = episodes or [
        numbers[i] for i in np.unique(np.linspace(0, len(numbers) - 1, _SHEET_EPISODES).astype(int))
    ]
    strips = {}
    for index, camera in enumerate(dataset.cameras):
        for episode in episodes:
            timesteps = dataset.episodes[episode]
            images = dataset.images_at(np.linspace(timesteps[0], timesteps[-1], SHEET_IMAGES).astype(int))[index]
            strips[f"{camera.key}, episode {episode}"] = images[:, *camera.centre_crop]
    return sheet(strips)


def sheet(strips: dict[str, NDArray[np.uint8]]) -> bytes:
    """A row of images (B, H, W, 3) under each caption."""
    caption = 16
    gap = 4
    width = max(360, *(len(images) * (images.shape[2] + gap) + gap for images in strips.values()))
    page = Image.new("RGB", (width, sum(images.shape[1] + caption + gap for images in strips.values())), "white")
    top = 0
    for text, images in strips.items():
        ImageDraw.Draw(page).text((gap, top + 2), text, fill="black")
        for position, image in enumerate(images):
            page.paste(Image.fromarray(image), (gap + position * (images.shape[2] + gap), top + caption))
        top += images.shape[1] + caption + gap
    return png(page)
