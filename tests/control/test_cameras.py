"""A camera that shows something else stops the arm. One that shows what it showed in training never does."""

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.cli.main import main

from support import CAMERA, arm, encoded, tiny, write_dataset

pytestmark = pytest.mark.slow

LENGTH, N_EPISODES = 30, 10
STATES = arm.HOME + np.arange(LENGTH)[:, None]


def table(row):
    """A box lies left or right, and is red or blue. The hand comes into view late, and the first image is dim."""
    episode, step = divmod(row, LENGTH)
    image = np.full((48, 64, 3), 150.0)
    image[:8], image[36:, 27:37], image[10:30, 2:4], image[10:30, 60:62] = 215, 60, 90, 90
    left = 10 if episode % 5 < 3 else 42
    image[18:30, left : left + 12] = (200, 40, 40) if episode % 3 else (40, 40, 200)
    image[10:14, 8 : 8 + 2 * max(0, step - 15)] = 20
    return (image * (1 if step else 0.3)).astype(np.uint8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, states = tmp_path_factory.mktemp("table"), np.tile(STATES, (N_EPISODES, 1))
    numbers = {arm.STATE: states, "action": states + 1}
    lengths = [LENGTH] * N_EPISODES
    write_dataset(
        folder / "data", lengths, cameras={CAMERA: (48, 64)}, cell=encoded, draw=lambda _, n: table(n), numbers=numbers
    )
    assert main([*tiny(folder / "data", folder / "run", steps=2), "--policy.vision_backbone=small"]) == 0
    return folder / "run"


@pytest.fixture
def policy(run):
    return Policy.from_pretrained(run, "cpu", hold_still=False, limit_rate=False)


def test_its_own_demonstrations_pass(policy):
    for episode in range(N_EPISODES):
        policy.reset()
        for step, state in enumerate(STATES):
            policy.select_action({arm.STATE: state, CAMERA: table(episode * LENGTH + step)})
            assert CAMERA not in policy.status.reason


NOISE = np.random.default_rng(0).normal(0, 2, (48, 64, 3))
FACE = np.where(np.hypot(*(np.indices((48, 64)) - np.array([22, 32])[:, None, None]))[..., None] < 12, 120, 230)
FAULTS = {
    "is black": np.zeros((48, 64, 3), np.uint8),
    "is blank": (30 + NOISE).astype(np.uint8),
    "does not show the scene": (FACE + NOISE).astype(np.uint8),
    "far from where it was": np.roll(table(1), (9, 12), axis=(0, 1)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_refused_at_the_start_and_holds_the_arm_later(policy, cause):
    with pytest.raises(ValueError, match=cause):
        policy.select_action({arm.STATE: arm.HOME, CAMERA: FAULTS[cause]})
    state, actions = arm.HOME, []
    for image in [table(1)] * 2 + [FAULTS[cause]] * 6:
        actions.append(state := policy.select_action({arm.STATE: state, CAMERA: image}))
    assert cause in policy.status.reason
    assert not np.ptp(actions[1:], axis=0).any()
    assert (policy.select_action({arm.STATE: state, CAMERA: table(1)}) != state).any()


def test_an_image_that_stays_for_longer_than_any_did_in_training_holds_the_arm(policy):
    for state in STATES:
        policy.select_action({arm.STATE: state, CAMERA: table(1)})
    assert "is frozen" in policy.status.reason
    assert policy._runner._is_held.all()


@pytest.mark.parametrize("change", [lambda image: image // 2, lambda image: np.roll(image, 3, axis=1)])
def test_different_lighting_and_a_small_bump_pass(policy, change):
    assert np.isfinite(policy.select_action({arm.STATE: arm.HOME, CAMERA: change(table(LENGTH + 1))})).all()
