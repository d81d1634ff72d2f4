"""A table seen from above, on which a hand goes to the red or the blue block. The blocks change sides."""

import numpy as np

from support.datasets import encoded, name_tasks, write_dataset

STATE, FRONT, WRIST = "observation.state", "observation.images.front", "observation.images.wrist"
RED, BLUE = (200, 30, 30), (30, 50, 200)
SIZE, HOME, N_ROWS = (48, 64), np.array([32.0, 40.0]), 12
SENTENCES = ["Go to the red block.", "Go to the blue block."]


def blocks(seed):
    """The red and the blue block's (x, y)."""
    random = np.random.default_rng(seed)
    return random.permutation(random.uniform([[12, 12], [40, 12]], [[24, 26], [52, 26]]))


def draw(places, hand=None, cloth=(150, 130, 100), shift=(0, 0)):
    """From the fixed camera, which `shift` has knocked; or from one that rides on `hand`."""
    y, x = np.indices(SIZE) - np.reshape(shift[::-1], (2, 1, 1))
    if hand is not None:
        x, y = x + hand[0] - 32, y + hand[1] - 24
    frame = np.where(((abs(x - 32) < 26) & (abs(y - 24) < 18))[..., None], cloth, (70, 70, 70))
    for (block_x, block_y), colour in zip(places, (RED, BLUE), strict=True):
        frame[(abs(x - block_x) < 3) & (abs(y - block_y) < 3)] = colour
    return frame.astype(np.uint8)


def write_table(root, n_episodes, cameras=(FRONT,)):
    """The episodes take turns at the two sentences."""
    places, done = [blocks(episode) for episode in range(n_episodes)], np.linspace(0, 1.2, N_ROWS + 1).clip(0, 1)
    paths = np.array([HOME + done[:, None] * (own[n % 2] - HOME) for n, own in enumerate(places)])
    numbers = {STATE: paths[:, :-1].reshape(-1, 2), "action": paths[:, 1:].reshape(-1, 2)}

    def frame(key, row):
        return draw(places[row // N_ROWS], numbers[STATE][row] if key == WRIST else None)

    sizes = dict.fromkeys(cameras, SIZE)
    write_dataset(root, [N_ROWS] * n_episodes, cameras=sizes, cell=encoded, draw=frame, numbers=numbers)
    return name_tasks(root, [SENTENCES[episode % 2] for episode in range(n_episodes)])


def arrivals(policy, change=lambda frame: frame, n=20, **room):
    """The share of new layouts in which the hand ends on the named block."""
    places, hands = np.array([blocks(1000 + seed) for seed in range(n)]), np.tile(HOME, (n, 1))
    seen = {FRONT: np.stack([change(draw(own, **room)) for own in places]), "task": SENTENCES * (n // 2)}
    policy.reset(seed=0)
    for _ in range(N_ROWS + 4):
        hands = policy.select_action(seen | {STATE: hands})
    return (np.abs(hands - places[np.arange(n), np.arange(n) % 2]).max(axis=1) < 5).mean()
