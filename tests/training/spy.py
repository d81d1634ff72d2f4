"""`vqtrain`, with each rank writing down what it saw and held. With FAIL_AT, rank 1 raises at that step."""

import contextlib
import os
import sys
from pathlib import Path

import torch

from vqtrain.cli.main import main
from vqtrain.learning.feature_cache.features import CachedFeatures
from vqtrain.training.update import Updater

RANK = os.environ.get("RANK", "0")
RUN = next(flag for flag in sys.argv if flag.startswith("--output_dir=")).partition("=")[2]
record = {"samples": [], "gradients": [], "weights": [], "wrote": [], "n_encoded": 0}
update, total_norm = Updater.update, torch.nn.utils.get_total_norm


def watch_update(self, step, batches):
    if (RANK, str(step)) == ("1", os.environ.get("FAIL_AT")):
        raise KeyError("a bug on one rank")
    update(self, step, batches)
    record["samples"].append(torch.cat([batch.observation.state[:, -1] for batch in batches]))
    record["weights"].append({name: value.clone() for name, value in self.phase.policy_model.state_dict().items()})


def watch_encoding(self, keys, encode=CachedFeatures._encode):
    record["n_encoded"] += len(keys)
    return encode(self, keys)


def watch_gradients(gradients, **options):
    record["gradients"].append(torch.cat([gradient.flatten() for gradient in gradients]))
    return total_norm(gradients, **options)


def watch_writes(event, arguments):
    if event == "open" and str(arguments[0]).startswith(f"{RUN}/") and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        record["wrote"].append(str(arguments[0]))


def thread_names():
    """Native threads too, where the system lists them."""
    names = []
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((task / "comm").read_text().strip())
    return names


Updater.update, torch.nn.utils.get_total_norm = watch_update, watch_gradients
CachedFeatures._encode = watch_encoding
sys.addaudithook(watch_writes)
try:
    status = main(sys.argv[1:])
finally:
    print(f"Threads left: {thread_names()}")
torch.save(record, Path(f"{RUN}-{RANK}.pt"))
sys.exit(status)
