"""Tasks for a hand (x, y, z) in which the same state calls for different actions. They run at 30 fps."""

import numpy as np

from support.arm import GOAL, STATE
from support.datasets import write_dataset

HOME, ABOVE, BUTTON, EXIT = np.array([[0.2, -0.3, 0.4], [0.5, 0, 0.3], [0.5, 0, 0.1], [0.3, 0.35, 0.2]])
FPS, LAG = 30, 0.5
QUICK = ["--steps=900", "--batch_size=48", "--policy.n_vqvae_training_steps=150", "--log_freq=0", "--eval_steps=0"]
QUICK += ["--policy.gpt_n_layer=1", *(f"--policy.gpt_{part}_dim=64" for part in ("input", "hidden", "output"))]


def path(random, *stops):
    """Smooth moves at a person's uneven pace, from one stop to the next. A number is a wait of so many seconds."""
    place, parts = stops[0] + random.normal(0, 0.01, 3), []
    for stop in stops[1:]:
        if np.isscalar(stop):
            parts.append(np.tile(place, (round(stop * FPS), 1)))
            continue
        done = np.linspace(0, 1, round(FPS * random.uniform(0.7, 1.1)))[:, None]
        parts.append(place + done**2 * (3 - 2 * done) * (np.array(stop) - place))
        place = np.array(stop)
    return np.concatenate(parts)


def pressing(random, n_times=3, end=EXIT):
    return {"action": path(random, HOME, ABOVE, *[BUTTON, ABOVE] * n_times, end, 0.3)}


def waiting(random, seconds):
    return {"action": path(random, HOME, ABOVE, seconds, EXIT, 0.3)}


def after_a_signal(random):
    """A light shows for the first half second on which side the hand must end."""
    side = random.choice([-1, 1])
    actions = path(random, HOME, [0.2, 0, 0.1], ABOVE, [0.5, 0.3 * side, 0.3], EXIT * [1, side, 1], 0.3)
    return {"action": actions, GOAL: side * (np.arange(len(actions)) < FPS / 2)[:, None]}


def write(root, demonstrate, n_episodes=20):
    random = np.random.default_rng(0)
    episodes = [demonstrate(random) for _ in range(n_episodes)]
    for episode in episodes:
        states = [episode["action"][0]]
        for action in episode["action"][:-1]:
            states.append(states[-1] + LAG * (action - states[-1]))
        episode[STATE] = np.array(states)
    numbers = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    return write_dataset(root, [len(episode[STATE]) for episode in episodes], cameras={}, numbers=numbers, fps=FPS)


def drive(policy, start, n_steps, more=lambda step: {}):
    """The states (steps, ..., 3) of a hand that the policy drives. It does not reset the policy."""
    states = [start]
    for step in range(n_steps):
        states.append(states[-1] + LAG * (policy.select_action({STATE: states[-1]} | more(step)) - states[-1]))
    return np.array(states)


def n_presses(states):
    is_down = (states[..., 2] < 0.16) & (states[..., 0] > 0.45)
    return (is_down[1:] & ~is_down[:-1]).sum(axis=0)
