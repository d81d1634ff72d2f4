"""Writes the same episodes in each format but LeRobot's. State column 0 is the number drawn in the row's frame."""

import io
import json
import shutil

import numpy as np
from PIL import Image

from support.datasets import numbered_frame

LENGTHS = [5, 7, 6, 4, 8, 5, 6, 7, 4, 5, 6]


def episodes(lengths=LENGTHS):
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        rows = np.arange(end - length, end)
        state, action = np.c_[rows, np.sin(rows), np.cos(rows)], np.c_[np.sin(rows / 2), np.cos(rows / 3)]
        yield state, action, np.stack([numbered_frame(row) for row in rows])


def write_robomimic(path, names=("robot0_eef_pos", "agentview_image"), sentence=None, rate=20):
    import h5py

    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for index, (state, action, frames) in enumerate(episodes()):
            demo = file.create_group(f"data/demo_{index}")
            demo.update({"actions": action, "states": [0.0], "rewards": 0 * action[:, 0], "obs/object": state + 1})
            for group, shift in (("obs", 0), ("next_obs", -1)):
                demo[f"{group}/{names[0]}"] = np.roll(state, shift, axis=0)
                demo.create_dataset(f"{group}/{names[1]}", data=np.roll(frames, shift, axis=0), compression="gzip")
        file["data"].attrs.update(total=3, env_args=json.dumps({"env_kwargs": {"control_freq": rate} if rate else {}}))
        if sentence:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": sentence})
        else:
            file.update({"mask/valid": np.array([b"demo_2", b"demo_10"]), "mask/train": np.array([b"demo_0"])})
    return path


def jpeg(frame):
    content = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(frame)).save(content, "JPEG", quality=95)
    return content.getvalue()


def write_act(root, store=lambda frames: frames, **others):
    import h5py

    root.mkdir(parents=True, exist_ok=True)
    for index, (state, action, frames) in enumerate(episodes()):
        with h5py.File(root / f"episode_{index}.hdf5", "w") as file:
            file.update({"action": action, "observations/qpos": state, "observations/qvel": -state} | others)
            file["observations/images/top"] = store(frames)
    return root


def padded_jpegs(frames):
    contents = [jpeg(frame) for frame in frames]
    return np.array([list(content.ljust(max(map(len, contents)) + 9, b"\0")) for content in contents], np.uint8)


def write_zarr(root, version=2, pixels=np.uint8):
    import zarr

    group = zarr.open_group(root, mode="w", zarr_format=version)
    state, action, frames = map(np.concatenate, zip(*episodes(), strict=True))
    columns = {"data/state": state, "data/action": action, "data/img": frames.astype(pixels)}
    for name, values in (columns | {"meta/episode_ends": np.cumsum(LENGTHS)}).items():
        group.create_array(name, data=values, chunks=(8, *values.shape[1:]))
    return root


def zipped(folder, with_its_name):
    base = (folder.parent, folder.name) if with_its_name else (folder,)
    archive = shutil.make_archive(str(folder), "zip", *base)
    shutil.rmtree(folder)
    return folder.with_name(archive.rpartition("/")[2])


def hugging_face():
    import datasets

    datasets.disable_progress_bars()
    rows = [
        {"episode": index, "step": step, "state": state, "action": action, "image": Image.fromarray(frame)}
        for index, episode in enumerate(episodes())
        for step, (state, action, frame) in enumerate(zip(*episode, strict=True))
    ]
    return datasets.Dataset.from_list(rows)


def write_saved(root, as_splits=False):
    import datasets

    table = hugging_face()
    if as_splits:
        datasets.DatasetDict(train=table, test=table.select(range(3))).save_to_disk(root)
    else:
        table.save_to_disk(root, num_shards=3)
    return root


def write_shards(root):
    """As `push_to_hub` does, with no regard for where episodes end."""
    table = hugging_face()
    (root / "data").mkdir(parents=True)
    for index in range(4):
        table.shard(4, index).to_parquet(root / f"data/train-{index:05d}-of-00004.parquet", batch_size=5)
    table.select(range(3)).to_parquet(root / "data/test-00000-of-00001.parquet")
    return root
