"""`vqtrain check` on recordings with a planted cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from vqtrain.config.features import Camera
from vqtrain.diagnosis.attempt import Attempt
from vqtrain.diagnosis.first_images import FirstImages
from vqtrain.recorder.folder import RecordingFolder

from support import arm, tiny
from support.recordings import episodes_in, reach, recording, watch

pytestmark = pytest.mark.slow


def diagnoses(cli, run, outcomes):
    folder = RecordingFolder(Path("robot_runs"))
    for episode, outcome in zip(folder.listed(), outcomes, strict=True):
        folder.set_outcome(episode.started, outcome)
    printed = cli("check", "--dataset.root=robot_runs", f"--policy.path={run}", "--output_dir=found")
    return {d["episode"]: d for d in json.loads(Path("found/check.json").read_text())["diagnoses"]}, printed


def test_it_names_each_planted_cause_and_none_for_a_normal_episode(cli, reaching, monkeypatch):
    now, period = 0, 0

    def clock():
        nonlocal now
        now += period
        return now

    monkeypatch.setattr("vqtrain.recorder.listener.perf_counter", clock)
    policy = recording(reaching[1], force=True)
    period = 1 / policy.fps
    reach(policy, goal=arm.goals(30, seed=0)[7], n_steps=60)
    reach(policy, start=arm.HOME + np.array([0, 15, 0]))
    reach(policy, goal=arm.HOME + np.array([90, -20, 30]))
    reach(policy, lag=np.array([arm.LAG, 0, arm.LAG]))
    reach(policy, seed=2, n_steps=60)
    reach(policy, seed=3, n_steps=60)
    period *= 2
    reach(policy, seed=4, n_steps=60)
    policy.close()
    found, printed = diagnoses(cli, reaching[1], [False, False, False, False, True, None, None])
    assert {n: d["cause"] for n, d in found.items()} == {0: None, 1: "start", 2: "start", 3: "joint", 6: "slow_loop"}
    assert (found[0]["left_at"], found[0]["nearest_demonstration"], found[1]["left_at"]) == (None, 7, 0)
    assert 0 < found[3]["left_at"] < 30 / policy.fps
    assert "Likely cause: lift did not follow its commands" in printed
    assert "training can start" not in printed
    assert Path("found/check.html").read_text().count('alt="wrist"') == 5


def test_a_caller_of_whole_chunks_has_no_joint_blamed_for_its_last_one(cli, reaching):
    policy = recording(reaching[1])
    state = arm.HOME
    for _ in range(2):
        for action in policy.predict_action_chunk({arm.STATE: state, arm.GOAL: arm.goals(1, 1)[0]})[
            : policy.spec["n_action_steps"]
        ]:
            state = state + arm.LAG * (action - state)
    policy.close()
    assert len(Attempt(episodes_in()[0], policy._model.features).state) == policy.spec["n_action_steps"] + 1
    assert diagnoses(cli, reaching[1], [False])[0][0]["cause"] is None


def test_the_page_shows_the_images_and_the_demonstrations_must_be_at_hand(cli, toy):
    shutil.copytree(toy, "data")
    cli(*tiny("data", "run"), "--eval_steps=0")
    policy = recording("run", force=True)
    watch(policy)
    policy.close()
    diagnoses(cli, "run", [False])
    assert "Bottom: the nearest demonstration" in Path("found/check.html").read_text()
    shutil.rmtree("data")
    assert "Restore it, unchanged" in cli("check", "--dataset.root=robot_runs", "--policy.path=run", status=2)


def scene(random, place=None, table=(150, 120, 90), mug=False, shift=0, gain=1):
    image = np.full((96, 128, 3), 200.0)
    image[25:85, 15:115] = table
    image[30:34, 20:110] = image[40:80, 104:108] = 40
    y, x = place or random.integers([45, 25], [60, 50])
    image[y : y + 8, x : x + 8] = (220, 30, 30)
    if mug:
        image[66:76, 80:90] = (40, 180, 60)
    return (np.roll(image, shift, axis=1) * gain + random.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({}, None, ""),
        ({"place": (66, 80)}, "start", "an object in a new place"),
        ({"mug": True}, "scene", "something that is not in any demonstration"),
        ({"table": (60, 130, 110)}, "scene", "unlike any demonstration"),
        ({"shift": 5}, "scene", "has moved"),
        ({"gain": 0.7}, "scene", "The light"),
    ],
)
def test_a_first_image_tells_a_moved_object_from_a_changed_scene(change, kind, words):
    random = np.random.default_rng(0)
    camera = Camera("front", (96, 128), (96, 128), (96, 128), mount="fixed")
    known = FirstImages(camera, np.stack([scene(random) for _ in range(30)]))
    causes = [known.cause(scene(random, **change)) for _ in range(5)]
    assert {cause and cause.kind for cause in causes} == {kind}
    assert all(words in cause.text for cause in filter(None, causes))
