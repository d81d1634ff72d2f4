"""A control tick that plans, on one core, in PyTorch and in ONNX Runtime: `tick.py [HEIGHT [MEMORY_STEPS]]`.

The policy is the default model, untrained, with six joints, a status, and a fixed and a moving camera of 480x640.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from serve import write_untrained

from vqtrain import Policy, export_policy


def milliseconds(policy, observation: dict) -> float:
    ticks = []
    for _ in range(200):
        began = time.perf_counter()
        policy.select_action(observation)
        ticks.append(time.perf_counter() - began)
    return 1000 * statistics.median(ticks)


def main(height: int = 480, memory_steps: int = 0) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        observation = write_untrained(saved := Path(name, "policy"), (height, height * 4 // 3), memory_steps)
        every_tick = {"n_action_steps": 1, "limit_range": False}
        sys.path.append(
            str(folder := export_policy(saved, format="onnx", output_dir=f"{name}/onnx", policy=every_tick))
        )
        from onnx_policy import OnnxPolicy

        policies = {
            "PyTorch": Policy.from_pretrained(saved, "cpu", limit_rate=False, **every_tick),
            "ONNX": OnnxPolicy(folder, threads=1, limit_rate=False),
        }
        print(", ".join(f"{kind} {milliseconds(policy, observation):.1f} ms" for kind, policy in policies.items()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
