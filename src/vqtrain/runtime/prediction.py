"""What the network returns for one plan."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .guards import Actions


class Prediction(NamedTuple):
    chunk: Actions  # (B, C, A), without the skipped actions
    progress: NDArray[np.float32]  # (B,), from 0 to 1
    novelty: NDArray[np.float32]  # (B,); over 1, the observation is unlike the demonstrations
    # An ONNX graph gives none of these:
    codes: NDArray[np.int64] | None = None  # (B, G)
    probabilities: NDArray[np.float32] | None = None  # (B, G, K), before the temperature
    offsets: Actions | None = None  # (B, C, A): the chunk minus what its codes decode to
    # (B, cameras, keypoints, 2): x and y as shares of the image. Empty for an encoder without keypoints.
    keypoints: NDArray[np.float32] | None = None
