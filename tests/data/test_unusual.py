"""A dot on two cameras follows its targets to a goal and back, at its own pace in each episode."""

import json
import re
import shlex
from html import unescape
from pathlib import Path

import numpy as np
import pytest

from vqtrain import TrainConfig, check_dataset

from support import CAMERA, arm, name_tasks, tiny, write_dataset

pytestmark = pytest.mark.slow

SIDE, STATE, FPS = "observation.images.side", "observation.state", 20


def demonstration(source, is_astray=False):
    pace = np.abs(np.convolve(source.normal(size=source.integers(70, 90)), np.hanning(12), "same")) + 0.3
    corners = np.array([[0.1, 0.1], [0.8, 0.3], [0.7, 0.8], [0.3, 0.7]]) + source.normal(0, 0.04, (4, 2))
    corners = corners[[0, 3, 2, 1]] if is_astray else corners
    actions = np.stack([np.interp(pace.cumsum() / pace.sum(), np.linspace(0, 1, 4), axis) for axis in corners.T], 1)
    states = [actions[0]]
    for action in actions[:-1]:
        states.append(states[-1] + 0.5 * (action - states[-1]))
    y, x = np.mgrid[0:1:32j, 0:1:32j]
    dots = np.array([np.exp(-((x - a) ** 2 + (y - b) ** 2) / 0.01) for a, b in states])[..., None]
    views = [np.uint8(scene[..., None] * np.ones(3) + 120 * dots) for scene in (40 + 60 * x, 130 - 90 * y)]
    return {
        "action": actions + source.normal(0, 0.002, actions.shape),
        STATE: np.array(states),
        CAMERA: views[0],
        SIDE: views[1],
    }


def held(values, start):
    return values[np.arange(len(values)).clip(max=start)]


FAULTS = {
    "shaky": lambda e, source: {"action": e["action"] + source.normal(0, 0.05, e["action"].shape)},
    "saturated": lambda e, source: {"action": (3 * e["action"] - 1).clip(0, 1)},
    "arm moves very little": lambda e, source: {key: held(values, 0) for key, values in e.items()},
    "does not follow": lambda e, source: {key: held(e[key], 30) for key in (STATE, CAMERA, SIDE)},
    "is frozen in": lambda e, source: {SIDE: held(e[SIDE], 0)},
    "frozen from timestep": lambda e, source: {SIDE: held(e[SIDE], 30)},
    "black in episode": lambda e, source: {CAMERA: 0 * e[CAMERA]},
    "% of the timesteps.": lambda e, source: {CAMERA: np.concatenate([e[CAMERA][:40], 0 * e[CAMERA][40:]])},
    "seem swapped": lambda e, source: {CAMERA: e[SIDE], SIDE: e[CAMERA]},
    "0.4 s late": lambda e, source: {CAMERA: e[CAMERA][(np.arange(len(e[CAMERA])) - 8).clip(min=0)]},
    "cut short": lambda e, source: {key: values[:35] for key, values in e.items()},
    "path is different": lambda e, source: demonstration(source, is_astray=True),
}


def write(root, episodes):
    columns = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    lengths, cameras = [len(episode[STATE]) for episode in episodes], dict.fromkeys((CAMERA, SIDE), (32, 32))
    numbers = {key: columns[key] for key in (STATE, "action")}
    return write_dataset(
        root, lengths, cameras=cameras, draw=lambda key, row: columns[key][row], numbers=numbers, fps=FPS, g="2"
    )


def suspects_of(root, **flags):
    found = check_dataset(TrainConfig.load(dataset={"root": root} | flags))
    assert found["problems"] == []
    return {unusual["episode"]: " ".join(unusual["reasons"]) for unusual in found["suspects"]}


@pytest.mark.parametrize("half", [0, 1])
def test_each_fault_is_found_with_its_reason_and_no_good_episode(tmp_path, half):
    source = np.random.default_rng(half)
    episodes, planted = (
        [demonstration(source) for _ in range(40)],
        dict(zip(range(2, 40, 7), list(FAULTS)[half::2], strict=True)),
    )
    for number, fault in planted.items():
        episodes[number] |= FAULTS[fault](episodes[number], source)
    found = suspects_of(write(tmp_path / "data", episodes))
    assert found.keys() == planted.keys()
    assert {number: found[number] for number, fault in planted.items() if fault not in found[number]} == {}


def test_an_episode_is_compared_with_those_of_its_own_task(tmp_path):
    source = np.random.default_rng(0)
    root = write(tmp_path / "data", [demonstration(source, is_astray=n >= 14) for n in range(20)])
    assert suspects_of(name_tasks(root, ["clockwise"] * 15 + ["the other way"] * 5)).keys() == {14}


def test_check_advises_training_warns_and_a_finished_run_adds_its_errors(tmp_path, cli):
    source = np.random.default_rng(0)
    episodes = [demonstration(source) for _ in range(12)]
    episodes[3] |= FAULTS["shaky"](episodes[3], source)
    root = write(tmp_path / "<b>data", [*episodes, episodes[5]])
    printed = cli("check", f"--dataset.root={root}", "--dataset.exclude_episodes=[0]", "--output_dir=out")
    assert "Unusual: episode 12. It is a copy of episode 5." in printed
    page = Path("out/check.html").read_text()
    assert page.count("<img") == 6 and "<b>" not in page
    [flag] = shlex.split(unescape(re.search("<pre>(.*)</pre>", page)[1]))
    assert flag == "--dataset.exclude_episodes=[0,3,12]"
    assert "Unusual:" not in cli("check", f"--dataset.root={root}", flag)

    assert "Warning: Unusual episodes may make the policy worse: episodes 3, 12" in cli(*tiny(root, "run"))
    cli("check", f"--dataset.root={root}", "--policy.path=run", "--output_dir=again")
    by_run, by_check = (json.loads(Path(name, "check.json").read_text())["episode_errors"] for name in ("run", "again"))
    assert [entry["episode"] for entry in by_run] == list(range(13))
    assert [entry["error"] for entry in by_run] == pytest.approx([entry["error"] for entry in by_check], rel=0.01)


def test_an_episode_that_a_policy_cannot_predict_is_unusual(tmp_path, reaching):
    def go_elsewhere(columns):
        columns[arm.GOAL][38 * 4 : 38 * 5] = columns[arm.GOAL].mean(axis=0) * 2 - columns[arm.GOAL][38 * 4]

    root = arm.write_reaches(tmp_path / "data", spoil=go_elsewhere)
    found = check_dataset(TrainConfig.load(dataset={"root": root}, policy={"path": str(reaching[1])}))
    assert max(found["episode_errors"], key=lambda entry: entry["error"])["episode"] == 4
    assert [s["episode"] for s in found["suspects"] if "policy's error" in " ".join(s["reasons"])] == [4]
