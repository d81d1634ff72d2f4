"""Plant faults in sound datasets, and count those that `check` finds: `suspects.py FIRST_SEED N_SEEDS DATASET...`.

Each trial takes 40 episodes and spoils five, and two trials in a row plant each kind once. The camera is doubled by its
mirror image, so that two can be swapped. Suspects that `check` already names in the unspoiled episodes count as false.
"""

import contextlib
import io
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import h5py
import numpy as np

from vqtrain import TrainConfig, check_dataset
from vqtrain.data.assembly import Request, load_dataset

N_EPISODES, N_SPOILED, SIDE = 40, 5, 96
STATE, ACTION, TOP, OTHER = "observations/qpos", "action", "observations/images/top", "observations/images/other"


def plant(kind: str, episode: dict, actions: np.ndarray, fps: float, source: np.random.Generator) -> None:
    """`actions` are all the dataset's."""
    n, low, high = len(episode[ACTION]), actions.min(axis=0), actions.max(axis=0)
    onset = int(source.uniform(0, 0.5) * n)
    if kind == "shaky":
        episode[ACTION] = episode[ACTION] + source.normal(0, 0.25, episode[ACTION].shape) * actions.std(axis=0)
    elif kind == "saturated":
        episode[ACTION] = (actions.mean(axis=0) + 4 * (episode[ACTION] - actions.mean(axis=0))).clip(low, high)
    elif kind == "still":
        episode |= {key: values[:1].repeat(n, axis=0) for key, values in episode.items()}
    elif kind == "not following":
        episode[STATE] = episode[STATE][np.arange(n).clip(max=onset)]
    elif kind == "frozen":
        episode[TOP] = episode[TOP][np.arange(n).clip(max=onset)]
    elif kind == "black":
        episode[TOP] = episode[TOP] * (np.arange(n) < onset)[:, None, None, None]
    elif kind == "swapped":
        episode[TOP], episode[OTHER] = episode[OTHER], episode[TOP]
    elif kind == "out of step":
        lag = round(min(0.5 * fps, n / 6)) * source.choice([-1, 1])
        episode |= {key: episode[key][(np.arange(n) - lag).clip(0, n - 1)] for key in (TOP, OTHER)}
    elif kind == "cut short":
        episode |= {key: values[: n // 4 + onset // 2] for key, values in episode.items()}
    elif kind == "backwards":
        episode |= {key: values[::-1] for key, values in episode.items()}


KINDS = ["shaky", "saturated", "still", "not following", "frozen", "black", "swapped", "out of step", "cut short"]
KINDS += ["backwards"]


def trial(dataset, kinds: list[str], source: np.random.Generator, folder: Path) -> tuple[list[str], int, int]:
    """The kinds that were missed, the false suspects, and the number of episodes."""
    chosen = source.permutation(list(dataset.episodes))[:N_EPISODES]
    spoiled = dict(zip(source.permutation(len(chosen)).tolist(), kinds, strict=False))
    for index, number in enumerate(chosen):
        rows = np.array(dataset.episodes[number])
        frames = dataset.frames.take(rows)[0]
        episode = {STATE: dataset.state[rows], ACTION: dataset.actions[rows], TOP: frames, OTHER: frames[:, ::-1, ::-1]}
        plant(spoiled.get(index, ""), episode, dataset.actions, dataset.fps, source)
        with h5py.File(folder / f"episode_{index}.hdf5", "w") as file:
            file.update(episode)
    found = check_dataset(TrainConfig.load(dataset={"root": folder, "fps": dataset.fps}, output_dir=folder / "check"))
    unusual_episodes = {unusual["episode"] for unusual in found["suspects"]}
    return (
        [kind for index, kind in spoiled.items() if index not in unusual_episodes],
        len(unusual_episodes - set(spoiled)),
        len(chosen),
    )


def main(first_seed: int, n_seeds: int, roots: list[str]) -> None:
    print("| Dataset | Found | False suspects in 40 episodes | Missed |\n|---|---|---|---|")
    for root in roots:
        missed, n_false, n_episodes = Counter(), 0, 0
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            os.environ["VQTRAIN_CACHE"] = f"{scratch}/cache"
            config = TrainConfig.load(dataset={"root": root}, policy={"image_size": SIDE})
            dataset = load_dataset(Request(config.dataset, config.policy, {}))
            for seed in range(first_seed, first_seed + n_seeds):
                source = np.random.default_rng(seed)
                for kinds in source.permutation(KINDS).reshape(-1, N_SPOILED).tolist():
                    with tempfile.TemporaryDirectory() as folder:
                        lost, false, size = trial(dataset, kinds, source, Path(folder))
                    missed, n_false, n_episodes = missed + Counter(lost), n_false + false, n_episodes + size
        n_planted, misses = n_seeds * len(KINDS), ", ".join(f"{kind} ({n})" for kind, n in missed.items())
        found = f"{n_planted - missed.total()} of {n_planted}"
        print(f"| {Path(root).name} | {found} | {40 * n_false / n_episodes:.1f} | {misses} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
