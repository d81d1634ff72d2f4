"""Endings in which a person resets the scene, and trimming them."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from support import CAMERA, load, write_dataset
from support.datasets import frame_numbers


@pytest.mark.slow
def test_check_points_out_a_hand_at_the_end_and_its_flag_removes_it(cli):
    path = np.tile(np.minimum(np.arange(50), 20), 6)[:, None] * np.array([1.0, 0.5])

    def draw(key, row):
        episode, step = divmod(row, 50)
        frame = np.full((64, 64, 3), 120, np.uint8)
        frame[5:9, 5:60] = 30
        frame[20:24, 10 + min(step, 20) : 14 + min(step, 20)] = 250
        if episode in (1, 4) and step >= 40:
            frame[40:, 20:40] = (220, 170, 140)
        return frame

    numbers = {"action": path, "observation.state": path}
    write_dataset(Path("data"), [50] * 6, cameras={CAMERA: (64, 64)}, draw=draw, numbers=numbers)
    printed = cli("check", "--dataset.root=data")
    assert "At the end of episodes 1, 4, something moves" in printed
    [flag] = shlex.split(re.search("--dataset.trim_end=.*", printed)[0])
    printed = cli("check", "--dataset.root=data", flag)
    assert "something moves" not in printed
    assert re.search(r"3[5-9] to 50 timesteps per episode", printed)


def test_trimming_keeps_the_start_of_every_column(cli, toy):
    whole, trimmed = load(toy), load(toy, trim_end=0.3)
    kept = np.concatenate([span[:-3] for span in whole.episodes.values()])
    np.testing.assert_array_equal(trimmed.actions, whole.actions[kept])
    assert list(frame_numbers(trimmed.images_at(np.arange(len(kept)))[0])) == kept.tolist()
    assert "names the episode 9" in cli("check", f"--dataset.root={toy}", "--dataset.trim_end={9: 1}", status=2)
    assert "leaves nothing of episode 1" in cli("check", f"--dataset.root={toy}", "--dataset.trim_end=0.8", status=2)
