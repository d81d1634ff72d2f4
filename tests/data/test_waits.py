"""Waits in mid-task are left out, unless something happens in them."""

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.config.policy import PolicyConfig
from vqtrain.learning.pauses import active_stretches
from vqtrain.learning.waits import without_waits

from support import CAMERA, arm, buttons, encoded, load, write_dataset, write_episodes

WAIT = slice(20, 45)
LENGTH = 70


def halting_path(seed):
    """Two joints that move, wait with a tremor, move on and come to rest."""
    random, speeds = np.random.default_rng(seed), np.ones(LENGTH)
    speeds[WAIT] = speeds[-8:] = 0
    return speeds.cumsum()[:, None] * random.uniform(1, 2, 2) + random.normal(0, 0.1, (LENGTH, 2))


def cut(tmp_path, columns=lambda path: {}, **options):
    paths = [halting_path(seed) for seed in range(4)]
    episodes = [{arm.STATE: np.vstack([p[:1], p[:-1]]), "action": p} | columns(p) for p in paths]
    numbers = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    root = write_dataset(tmp_path / "data", [LENGTH] * 4, numbers=numbers, **({"cameras": {}} | options))
    dataset = without_waits(load(root), keeps_timed=False)
    return dataset, [LENGTH - len(rows) for rows in dataset.episodes.values()]


def test_a_trembling_wait_goes_and_the_rest_at_the_end_stays(tmp_path):
    dataset, n_cut = cut(tmp_path)
    assert all(20 <= n <= 26 for n in n_cut)
    np.testing.assert_array_equal(dataset.actions[-12:], dataset.as_recorded.actions[-12:])


def test_velocities_still_add_up_to_the_path(tmp_path):
    dataset, n_cut = cut(tmp_path, lambda path: {"action": np.diff(path, axis=0, prepend=path[:1])})
    assert min(n_cut) >= 20
    for rows in dataset.episodes.values():
        np.testing.assert_allclose(dataset.actions[rows][:-1], np.diff(dataset.state[rows], axis=0), atol=1e-3)


def test_pressing_against_a_stop_is_no_wait(tmp_path):
    def pressing(path):
        speeds = np.diff(path, axis=0, prepend=path[:1])
        speeds[WAIT, 0] = 0.6
        return {"action": speeds}

    assert cut(tmp_path, pressing)[1] == [0] * 4


def test_a_wait_stays_while_the_state_shows_something_happen(tmp_path):
    level = np.interp(np.arange(LENGTH), [WAIT.start, WAIT.stop], [0, 1])[:, None]
    assert cut(tmp_path, lambda path: {arm.GOAL: level})[1] == [0] * 4


@pytest.mark.parametrize("arrives", [False, True])
def test_a_wait_stays_while_a_camera_sees_something_arrive(tmp_path, arrives):
    def draw(key, row):
        frame = np.full((48, 64, 3), 90, np.uint8)
        frame[:6], frame[-6:], frame[0, 0] = 200, 20, row % 256
        frame[20:26, 30:36] = 250 if arrives and row % LENGTH > WAIT.stop - 6 else 90
        return frame

    dataset, n_cut = cut(tmp_path, cameras={CAMERA: (48, 64)}, cell=encoded, draw=draw)
    assert (max(n_cut) == 0) if arrives else (min(n_cut) >= 20)
    # Each remaining timestep still has its own image.
    recorded_rows = dataset.images_at(np.arange(len(dataset.state)))[0][: LENGTH - n_cut[0], 0, 0, 0]
    np.testing.assert_array_equal(dataset.as_recorded.state[recorded_rows], dataset.state[: len(recorded_rows)])


def test_a_gripper_that_the_state_lacks_gets_time_to_close(tmp_path):
    grip = (np.arange(LENGTH) >= 30)[:, None]
    dataset, n_cut = cut(tmp_path, lambda path: {"action": np.hstack([path, grip])})
    closed = dataset.actions[dataset.episodes[0]]
    closed = closed[closed[:, 2] == 1]
    assert min(n_cut) >= 15
    assert 4 <= (np.abs(closed[:, 0] - closed[0, 0]) < 0.7).sum() <= 7


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "lowest", "highest"), [([], 0.9, 1), (["--dataset.skip_waits=false"], 0, 0.5)])
def test_a_policy_gets_past_the_place_where_people_waited(cli, tmp_path, flags, lowest, highest):
    episodes = []
    for goal in arm.goals(30, seed=0):
        done = np.concatenate([np.linspace(0, 0.5, 12), np.full(40, 0.5), np.linspace(0.5, 1, 12), np.ones(8)])
        actions, states = arm.HOME + (goal - arm.HOME) * done[:, None], [arm.HOME]
        for action in actions[:-1]:
            states.append(states[-1] + arm.LAG * (action - states[-1]))
        episodes.append({arm.STATE: np.array(states), arm.GOAL: goal + 0 * actions, "action": actions})
    numbers = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    root = write_dataset(tmp_path / "data", [len(done)] * 30, cameras={}, numbers=numbers)
    printed = cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK, "--policy.memory_steps=0", *flags)
    assert ("of waiting during the task is skipped" in printed) == (not flags)
    assert lowest <= arm.arrivals(Policy.from_pretrained("run", "cpu", temperature=0)) <= highest


def leader_arm(random, reach, resolution):
    """At 50 Hz: two joints move for 2 s, wait for 2 s and move on, and four stay idle. All of them tremble."""
    moving = np.interp(np.arange(300), [0, 100, 200, 300], [0, 0.5, 0.5, 1])[:, None] * random.uniform(0.5, 1, 2)
    tremor = random.normal(0, reach, (300, 6))
    for row in range(1, 300):
        tremor[row] += 0.8 * tremor[row - 1]
    actions = np.hstack([moving, np.full((300, 4), 0.3)]) + tremor
    actions = np.round(actions / resolution) * resolution
    states = [actions[0]]
    for action in actions[:-1]:
        states.append(states[-1] + 0.2 * (action - states[-1]))
    return actions, np.array(states)


@pytest.mark.parametrize(("reach", "resolution"), [(0.0007, 1e-9), (0.0007, 2 * np.pi / 4096), (0.002, 1e-9)])
def test_a_hands_tremor_does_not_hide_a_wait(tmp_path, reach, resolution):
    random = np.random.default_rng(0)
    actions, states = map(np.concatenate, zip(*(leader_arm(random, reach, resolution) for _ in range(4)), strict=True))
    numbers = {"action": actions, arm.STATE: states}
    dataset = without_waits(
        load(write_dataset(tmp_path, [300] * 4, cameras={}, numbers=numbers, fps=50)), keeps_timed=False
    )
    assert list(map(len, dataset.episodes.values())) == pytest.approx([210] * 4, abs=20)


@pytest.mark.parametrize("share_of_the_usual_speed", [0.01, 0.05])
def test_a_slow_and_steady_move_is_no_wait(tmp_path, share_of_the_usual_speed):
    speeds = np.repeat([1, share_of_the_usual_speed, 1], 60)
    actions = np.tile(speeds.cumsum()[:, None] * [1, -2], (4, 1))
    numbers = {"action": actions, arm.STATE: actions - np.tile(speeds[:, None] * [1, -2], (4, 1))}
    dataset = load(write_dataset(tmp_path, [180] * 4, cameras={}, numbers=numbers, fps=30))
    assert len(without_waits(dataset).actions) == len(actions)


SECONDS = np.arange(1, 121)[:, None] / 30
SLOW_MOVES = {
    "an eased insertion": (1 - np.cos(np.pi * SECONDS / 4)) * [0, 0, -0.01],
    "a small circle": 0.005 * np.hstack([np.sin(2 * SECONDS), 1 - np.cos(2 * SECONDS), 0 * SECONDS]),
    "tracking to and fro": np.sin(1.5 * SECONDS) * [0.01, 0, 0],
}


@pytest.mark.parametrize("move", SLOW_MOVES)
def test_a_slow_curve_is_no_wait_even_with_a_tremor(tmp_path, move):
    slow = SLOW_MOVES[move]
    path = np.vstack([np.linspace([-0.3, -0.3, 0.3], 0, 60), slow, np.linspace(slow[-1], [-0.2, 0.2, 0.25], 50)])
    paths = path + np.random.default_rng(0).normal(0, 1e-4, (4, *path.shape))
    dataset = load(
        write_episodes(tmp_path, [{"action": own, arm.STATE: np.r_[own[:1], own[:-1]]} for own in paths], fps=30)
    )
    assert len(dataset.actions) - len(without_waits(dataset).actions) < 0.05 * 4 * len(slow)


def test_a_wait_that_ends_when_a_light_comes_on_stays(tmp_path):
    light = (np.arange(LENGTH) >= WAIT.stop - 2)[:, None].astype(float)
    assert cut(tmp_path, lambda path: {arm.GOAL: light})[1] == [0] * 4


@pytest.mark.parametrize(("part_moves", "is_kept"), [("until it arrives", True), ("at first", False)])
def test_a_first_pause_stays_if_it_ends_when_a_part_arrives(tmp_path, part_moves, is_kept):
    def episode(random):
        pause = random.uniform(2, 4)
        actions = buttons.path(random, buttons.HOME, pause, buttons.BUTTON, buttons.EXIT)
        moves_for = pause * buttons.FPS if part_moves == "until it arrives" else 10
        return {"action": actions, arm.GOAL: np.minimum(np.arange(len(actions)) - moves_for, 0)[:, None]}

    dataset = load(buttons.write(tmp_path, episode, 6))
    stretches = active_stretches(dataset, PolicyConfig())
    assert [stretches[number][0] == rows for number, rows in dataset.episodes.items()] == [is_kept] * 6
