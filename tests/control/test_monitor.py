"""Input that cannot be what the policy was trained on is refused, or with `force` warns once. Ordinary input passes."""

import contextlib

import gymnasium
import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.cli.main import main

from support import arm, encoded, tiny, write_dataset

pytestmark = pytest.mark.slow

TOP, SIDE = "observation.images.top", "observation.images.side"


def scene(key, row):
    """An orange table from above, or a green wall over a dark floor, and something that moves."""
    frame = np.zeros((32, 32, 3), np.uint8) + ([200, 120, 40] if key == TOP else [60, 160, 90])
    frame[20:] //= 1 if key == TOP else 3
    frame[4:18, :10] //= 4 if key == TOP else 1
    frame[:3, row % 30 : row % 30 + 3] = 255
    return frame.astype(np.uint8)


def ordinary(row):
    return {arm.STATE: arm.HOME + row % 30, TOP: scene(TOP, row), SIDE: scene(SIDE, row)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("watched"), np.array([ordinary(row)[arm.STATE] for row in range(60)])
    numbers, cameras = {arm.STATE: state, "action": state + 1}, {TOP: (32, 32), SIDE: (32, 32)}
    write_dataset(folder / "data", [30, 30], cameras=cameras, cell=encoded, draw=scene, numbers=numbers)
    assert main(tiny(folder / "data", folder / "run", steps=2)) == 0
    return folder / "run"


def warnings_in_two_episodes(run, capsys, change, n_steps=28):
    policy = Policy.from_pretrained(run, "cpu", force=True, limit_rate=False)
    capsys.readouterr()
    for _ in range(2):
        policy.reset()
        for seen in map(ordinary, range(n_steps)):
            policy.select_action(seen | change(seen))
    return " ".join("".join(capsys.readouterr()).split()).split("Warning: ")[1:]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda seen: {}, []),
        (lambda seen: {TOP: seen[TOP] // 4 * 3, arm.STATE: seen[arm.STATE] + 8}, []),
        (lambda seen: {arm.STATE: np.radians(seen[arm.STATE])}, [(arm.STATE, "radians in place of degrees")]),
        (lambda seen: {arm.STATE: 2048 + seen[arm.STATE] * 4096 / 360}, [(arm.STATE, "raw encoder ticks")]),
        (lambda seen: {arm.STATE: seen[arm.STATE][[0, 2, 1]]}, [(arm.STATE, "another joint order")]),
        (lambda seen: {TOP: 0 * seen[TOP]}, [(TOP, "is black")]),
        (lambda seen: {SIDE: scene(SIDE, 0)}, [(SIDE, "is frozen")]),
        (lambda seen: {TOP: seen[TOP][..., ::-1]}, [(TOP, "probably BGR")]),
        (lambda seen: {TOP: seen[TOP][:, ::-1]}, [(TOP, "is mirrored")]),
        (lambda seen: {TOP: seen[TOP][::-1, ::-1]}, [(TOP, "turned by 180")]),
        (lambda seen: {TOP: np.rot90(seen[TOP])}, [(TOP, "turned to the left")]),
        (lambda seen: {arm.STATE: seen[arm.STATE] * [1, 0, 1]}, [(arm.STATE, "")]),
        (lambda seen: {TOP: seen[SIDE], SIDE: seen[TOP]}, [(SIDE, "are swapped"), (TOP, "are swapped")]),
    ],
)
def test_each_fault_is_reported_once_with_its_key_and_cause(run, capsys, change, expected):
    found = sorted(warnings_in_two_episodes(run, capsys, change))
    assert len(found) == len(expected), found
    assert all(text.startswith(key) and cause in text for text, (key, cause) in zip(found, expected, strict=True))
    policy, first = Policy.from_pretrained(run, "cpu"), ordinary(0)
    for _ in range(2):  # Asking again does not get past it.
        is_sure = expected and "frozen" not in expected[0][1]
        with pytest.raises(ValueError, match=expected[0][1] or "arm|state") if is_sure else contextlib.nullcontext():
            policy.select_action(first | change(first))


class SparingWithFrames(gymnasium.Env):
    """Like the simulated arms, it draws only when watched. The episode of seed 0 ends early, between two plans."""

    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    observation_space = gymnasium.spaces.Dict(
        {arm.STATE: action_space} | dict.fromkeys((TOP, SIDE), gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8))
    )
    is_watched = True

    def reset(self, seed=None, options=None):
        self.row, self.drawn, self.ends_early = 0, ordinary(0), seed == 0
        return self.drawn, {}

    def step(self, action):
        self.row += 8
        self.drawn = ordinary(self.row) if self.is_watched else self.drawn
        return self.drawn | {arm.STATE: ordinary(self.row)[arm.STATE]}, 0.0, self.ends_early, False, {}


gymnasium.register("tests/SparingWithFrames-v0", SparingWithFrames, max_episode_steps=28, disable_env_checker=True)


def test_an_episode_that_has_ended_is_not_taken_for_a_frozen_camera(cli, run):
    episodes = ["--env.type=tests/SparingWithFrames-v0", "--seed=0", "--eval.n_episodes=2", "--eval.n_videos=0"]
    printed = cli("eval", f"--policy.path={run}", *episodes, "--output_dir=out")
    assert "in 2 episodes" in printed
    assert "Warning" not in printed


def test_a_joint_that_a_person_led_far_is_refused_only_at_the_first_start(run):
    policy, led = Policy.from_pretrained(run, "cpu"), ordinary(0) | {arm.STATE: arm.HOME + np.array([-40, 0, 0])}
    with pytest.raises(ValueError, match="another calibration"):
        policy.select_action(led)
    policy.select_action(ordinary(0))
    policy.reset()
    assert np.isfinite(policy.select_action(led)).all()
