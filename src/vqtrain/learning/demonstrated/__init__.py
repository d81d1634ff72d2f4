"""Statistics of the demonstrations, which a policy stores to check its input and to limit its speed."""

import numpy as np

from vqtrain.config.features import Demonstrated
from vqtrain.data.dataset import Dataset, Split
from vqtrain.learning.demonstrated.cameras import describe_cameras
from vqtrain.learning.demonstrated.motion import sample_motion
from vqtrain.learning.grasps import possible_grippers

# As a share of its range.
_GRIP_MARGIN = 0.15


def demonstrated(split: Split, known: Demonstrated | None) -> Demonstrated:
    """The ranges also cover those in `known`, from an earlier run."""
    dataset = split.dataset
    state = split.dataset.state[split.training_timesteps]
    whole = list(filter(dataset.is_whole, split.training))
    starts = np.array([dataset.episodes[episode].start for episode in whole or split.training])
    vectors = np.split(state, np.cumsum([vector.width for vector in dataset.state_vectors], dtype=int), axis=1)[:-1]
    sizes = [np.quantile(np.linalg.norm(vector, axis=1), [0, 0.5, 1]).tolist() for vector in vectors]
    if known:
        state = np.vstack([state, known.lowest, known.highest])
        sizes = [[min(a[0], b[0]), b[1], max(a[2], b[2])] for a, b in zip(sizes, known.sizes, strict=True)]
    first_views, cameras = describe_cameras(split, starts, np.ptp(state, axis=0))
    return Demonstrated(
        lowest=state.min(axis=0).tolist(),
        highest=state.max(axis=0).tolist(),
        sizes=sizes,
        first_views=first_views,
        starts=[dataset.state[starts].min(axis=0).tolist(), dataset.state[starts].max(axis=0).tolist()],
        cameras=cameras,
        motion=sample_motion(split),
        final_grips=_final_grips(split.dataset, whole),
    )


def _final_grips(dataset: Dataset, episodes: list[int]) -> list[list[float]]:
    """The range of each gripper's last command. Quantiles ignore the few episodes that were stopped early."""
    if not episodes:
        return []
    grips = []
    for column in possible_grippers(dataset):
        commands = dataset.actions[:, column]
        low, high = np.quantile(commands[[dataset.episodes[episode][-1] for episode in episodes]], [0.15, 0.85])
        margin = _GRIP_MARGIN * np.ptp(commands)
        grips.append([column, float(low - margin), float(high + margin)])
    return grips
