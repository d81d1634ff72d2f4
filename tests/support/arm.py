"""A small arm that lags its targets, and demonstrations of it reaching for a goal. Its joints are in degrees."""

import numpy as np

from support.datasets import edit_json, name_tasks, write_dataset

STATE, GOAL = "observation.state", "observation.environment_state"
JOINTS = ["pan", "lift", "wrist"]
HOME, LAG = np.array([0.0, 40.0, -20.0]), 0.4
# A run of a few seconds that learns the task.
QUICK = ["--steps=500", "--batch_size=64", "--policy.gpt_n_layer=1", "--log_freq=0"]
QUICK += [f"--policy.gpt_{part}_dim=64" for part in ("input", "hidden", "output")]


def goals(n, seed):
    return HOME + np.random.default_rng(seed).uniform([20, -40, 15], [60, -15, 45], (n, 3))


def write_reaches(root, n_episodes=30, pause=(0, 1), spoil=lambda columns: None, scale=1):
    """Each episode waits for `pause` ticks, drawn from that range. `spoil` may change the columns in place."""
    source, episodes = np.random.default_rng(0), []
    for goal in goals(n_episodes, seed=0):
        done = np.concatenate([np.zeros(source.integers(*pause)), np.linspace(0, 1, 30), np.ones(8)])[:, None]
        actions = HOME + (goal - HOME) * done**2 * (3 - 2 * done) + source.normal(0, 0.03, (len(done), 3))
        states = [HOME]
        for action in actions[:-1]:
            states.append(states[-1] + LAG * (action - states[-1]))
        episodes.append({STATE: np.array(states), GOAL: goal + 0 * actions, "action": actions})
    columns = {key: scale * np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    spoil(columns)
    write_dataset(root, [len(episode[STATE]) for episode in episodes], cameras={}, numbers=columns)
    edit_json(
        root / "meta/info.json", lambda info: [info["features"][k].update(names=JOINTS) for k in (STATE, "action")]
    )
    return root


def drive(policy, goal, n_steps=60, start=HOME):
    """The states and the actions (ticks, goals, joints) of an arm for each goal."""
    policy.reset(seed=0)
    states, actions = [start + 0 * goal], []
    for _ in range(n_steps):
        actions.append(policy.select_action({STATE: states[-1], GOAL: goal}))
        states.append(states[-1] + LAG * (actions[-1] - states[-1]))
    return np.array(states), np.array(actions)


def arrivals(policy, n=30):
    """The share of new goals that the arm comes within three degrees of."""
    goal = goals(n, seed=1)
    return (np.abs(drive(policy, goal)[0] - goal).max(axis=-1) < 3).any(axis=0).mean()


TASKS = {"Swing left.": -1, "Swing right.": 1, "Lift the hand.": 0}


def write_swings(root, tasks=("Swing left.", "Swing right."), n_each=10):
    """Nothing but the sentence, or the episode's end, tells which way the arm goes."""

    def swing(columns):
        sides = np.repeat([TASKS[task] for task in tasks] * n_each, len(columns[STATE]) // (len(tasks) * n_each))
        for key in (STATE, "action"):
            columns[key][:, 0] *= sides
        del columns[GOAL]

    return name_tasks(write_reaches(root, len(tasks) * n_each, spoil=swing), list(tasks) * n_each)


def sides(policy, n=20, **told):
    """For each of `n` arms, whether it ends left (-1), right (1) or in the middle (0)."""
    policy.reset(seed=0)
    state = np.tile(HOME, (n, 1))
    for _ in range(40):
        state = state + LAG * (policy.select_action({STATE: state} | told) - state)
    return set((np.sign(state[:, 0]) * (np.abs(state[:, 0]) > 12)).astype(int).tolist())
