"""What recording adds to a control step, in a loop at 30 Hz with two cameras of 480x640."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from serve import write_untrained

from vqtrain import Policy

N_STEPS = 300


def milliseconds(policy: Policy, observation: dict) -> np.ndarray:
    """Of the steps that do not plan. A plan's own time varies by more than recording adds."""
    policy.reset()
    seconds = []
    for step in range(N_STEPS):
        seen = observation | {key: np.roll(observation[key], step, axis=1) for key in ("front", "wrist")}
        began = time.perf_counter()
        policy.select_action(seen)
        seconds.append(time.perf_counter() - began)
        time.sleep(max(0, 1 / policy.fps - seconds[-1]))
    policy.close()
    return 1000 * np.delete(seconds, np.s_[:: policy.spec["n_action_steps"]])


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        observation = write_untrained(saved := Path(name, "policy"), (480, 640))
        for key in ("front", "wrist"):  # Pure noise would be far harder to compress than any scene.
            observation[key] = np.asarray(Image.fromarray(observation[key][:60, :80]).resize((640, 480)))
        for title, record in (("without", None), ("with", Path(name, "recording"))):
            times = milliseconds(Policy.from_pretrained(saved, "cpu", limit_rate=False, record=record), observation)
            median, high = np.quantile(times, [0.5, 0.99])
            print(f"{title} recording: median {median:.2f} ms, 99th percentile {high:.2f} ms")


if __name__ == "__main__":
    main()
