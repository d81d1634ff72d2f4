"""Images that show what to record more of: where the policy looks, and where the objects were."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from vqtrain.data.dataset import Split
from vqtrain.data.scenery import as_image_tensors, difference, relit
from vqtrain.policy.model import VQBeT

Images = NDArray[np.uint8]

_DIRECTIONS = 3
_MOST_STARTS = 200
_DIFFERENT = 20  # levels
_MOST_DIFFERENT_PIXELS = 0.5
_AROUND = 21  # pixels
_GLOW = torch.tensor([0, 255, 255.0])


def influence(model: VQBeT, split: Split, timesteps: NDArray[np.int64]) -> list[torch.Tensor]:
    """Per camera, a saliency map (B, H, W): how much the detail at each pixel affects each timestep's chunk."""
    seen = split.dataset.windows(timesteps, model.config).observation
    pixels = [stack.float().requires_grad_() for stack in seen.images]
    even_noise = torch.full((len(timesteps), model.config.vqvae_n_layers, model.config.vqvae_n_embed), 0.5)
    with torch.enable_grad():
        chunks = model.predict_chunk(seen._replace(images=[stack.clone() for stack in pixels]), even_noise)
        scaled = model.targets.scaler(chunks).mean(dim=1).cpu()
    directions = torch.randn(_DIRECTIONS, *scaled.shape, generator=torch.Generator().manual_seed(0))
    gradients = [
        torch.autograd.grad(scaled, pixels, direction, retain_graph=True, materialize_grads=True)
        for direction in directions
    ]
    maps = []
    for stack, camera_gradients in zip(seen.images, zip(*gradients, strict=True), strict=True):
        images = as_image_tensors(stack[:, -1].numpy())
        # The gradient alone would highlight an empty table, where the policy would notice an object but sees none.
        detail = images - F.avg_pool2d(images, _AROUND, 1, _AROUND // 2, count_include_pad=False)
        shares = (torch.stack(camera_gradients)[:, :, -1].movedim(-1, -3) * detail).sum(dim=2)
        maps.append(F.avg_pool2d(F.avg_pool2d(shares, 7, 1, 3).square(), 5, 1, 2).sum(dim=0).sqrt())
    return maps


def where_it_looks(model: VQBeT, split: Split, episode: int, n_images: int) -> list[Images]:
    """Per camera, dimmed images from across one episode, with the saliency highlighted."""
    span = split.dataset.episodes[episode]
    timesteps = np.linspace(span[0], span[-1], n_images, endpoint=False, dtype=int)
    strips = []
    for images, saliency in zip(split.dataset.images_at(timesteps), influence(model, split, timesteps), strict=True):
        glow = (saliency / saliency.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30))[..., None] ** 2
        strips.append(torch.lerp(0.7 * torch.from_numpy(images), _GLOW, 0.8 * glow).byte().numpy())
    return strips


def where_objects_lay(split: Split) -> list[Images]:
    """Per camera, an overlay of the training episodes' first images. Each pixel is from the one that differs most."""
    starts = np.array([split.dataset.episodes[episode].start for episode in split.training])
    overlays = []
    for images in split.dataset.images_at(starts[:: len(starts) // _MOST_STARTS + 1]):
        usual = as_image_tensors(np.median(images, axis=0).astype(np.uint8))
        overlay = usual
        for image in images:
            candidate = relit(as_image_tensors(image), usual)
            if (difference(candidate, usual) > _DIFFERENT).float().mean() > _MOST_DIFFERENT_PIXELS:
                continue  # A black or covered image would hide all the others.
            overlay = torch.where(difference(candidate, usual) > difference(overlay, usual), candidate, overlay)
        overlays.append(overlay.clamp(0, 255).byte().permute(1, 2, 0).numpy()[None])
    return overlays
