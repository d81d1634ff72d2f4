"""Late observations and late commands."""

import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.config.commands import EnvConfig, RolloutConfig
from vqtrain.config.features import Camera, Features, Vector
from vqtrain.errors import UsageError
from vqtrain.evaluation.environments import Environment
from vqtrain.evaluation.rollouts import _Episode
from vqtrain.runtime.status import Status

from support import arm


@pytest.mark.slow
def test_the_actions_whose_time_has_passed_are_skipped(reaching, monkeypatch):
    monkeypatch.setattr("vqtrain.runtime.inputs.time", lambda: 1000.0)
    policy = Policy.from_pretrained(reaching[1], "cpu", limit_rate=False)

    def plan(**captured):
        policy.reset(seed=0)
        policy.select_action({arm.STATE: arm.HOME, arm.GOAL: arm.goals(1, 1)[0]} | captured)
        return policy.plan.chunk

    fresh = plan()
    np.testing.assert_array_equal(plan(captured_at=1000.0), fresh)
    np.testing.assert_array_equal(plan(captured_at=1000 - 2 / policy.fps), [*fresh[2:], fresh[-1], fresh[-1]])
    np.testing.assert_array_equal(plan(captured_at=995.0)[0], fresh[-policy.spec["n_action_steps"]])
    with pytest.raises(UsageError, match="on a clock that agrees"):
        plan(captured_at=3.2)


def test_eval_delays_the_images_or_the_commands():
    camera = Camera("observation.image", (48, 48), (48, 48), (48, 48))
    features = Features([Vector.unnamed(arm.STATE, 2)], [camera], [Vector.unnamed("action", 2)], [None] * 2, 10)

    def seen(n_repeats=0, **delays):
        environment = Environment(EnvConfig(type="demo"), features, RolloutConfig(**delays))
        episode = _Episode(environment, environment.make(), seed=0, fps=None)
        start = episode.observation[arm.STATE].copy()
        observations = []
        for step in [0] * n_repeats + list(range(7 - n_repeats)):
            episode.step(start * (1 + 0.03 * step), Status(), is_watched=True)
            observations.append(episode.observation)
        return [np.array([observation[key] for observation in observations]) for key in (arm.STATE, camera.key)]

    states, images = seen()
    late_states, late_images = seen(camera_delay=0.2)
    np.testing.assert_array_equal(late_states, states)
    np.testing.assert_array_equal(late_images[2:], images[:-2])
    assert (late_images != images).any()
    np.testing.assert_array_equal(seen(command_delay=0.3)[0], seen(n_repeats=3)[0])
    assert (seen(command_delay=0.3)[0] != states).any()
