"""What a step asks of the host. The `meta` device stands in for a GPU: it has no values, so any wait for one fails."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vqtrain.learning.batches import Batches
from vqtrain.learning.losses import TransformerLoss
from vqtrain.training import preparation

from support import finish, outcomes, ranks, tiny, torchrun

pytestmark = pytest.mark.slow


class Copies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self.shapes.append(result.shape)
        return result


def test_images_are_augmented_and_cached_on_the_device_and_later_steps_copy_only_small_draws(cli, toy, monkeypatch):
    built, build = [], preparation.build
    monkeypatch.setattr(preparation, "build", lambda plan, *more: built.extend([plan, build(plan, *more)]))
    cli("check", *tiny(toy, "run", steps=5000))
    plan, parts = built
    model = parts.model.to("meta")
    batches = Batches(plan.setup, model, model.device, rank=0, n_ranks=1)
    batches.prepare_features(model)
    step = plan.transformer_steps.start
    [first] = next(batches.stream(range(step, step + 1), 0, observes=True))
    assert first.cached_features[0].is_meta
    assert batches._features.augmenter.images([0], [3])[0].is_meta

    with Copies() as copies:
        [batch] = map(batches.to_device, batches.gather(step, 0, observes=True))
        TransformerLoss(model)(batch).loss.backward()
    assert 0 < max(shape.numel() for shape in copies.shapes) <= 4 * 24 < batch.cached_features[0].numel() / 100


COUNTING = """
import sys, torch.distributed as dist
from vqtrain.cli.main import main
from vqtrain.training import loop
from torch.nn.parallel import DistributedDataParallel as DDP

loop._SECONDS_BETWEEN_POLLS = 1000
calls, all_reduce, broadcast = [], dist.all_reduce, DDP._sync_module_buffers
dist.all_reduce = lambda *a, **k: calls.append("host" if "group" in k else "device") or all_reduce(*a, **k)
DDP._sync_module_buffers = lambda *a: calls.append("buffers") or broadcast(*a)
main(sys.argv[1:])
print(f"host={calls.count('host')} buffers={calls.count('buffers')}\\n", end="")
"""


def test_most_steps_need_no_agreement_on_the_host_and_none_broadcasts_buffers(toy):
    Path("counting.py").write_text(COUNTING)
    flags = [*tiny(toy, "run", steps=100, device="cpu"), "--log_freq=0", "--dataset.camera_keys=[]"]
    counts = re.findall(r"host=(\d+) buffers=(\d+)", finish([*torchrun(2), "counting.py", *flags]))
    assert len(counts) == 2
    assert all(0 < int(host) < 25 and buffers == "0" for host, buffers in counts)


STUCK = """
import datetime, os, sys, time
from vqtrain.cli.main import main
from vqtrain.training import launch, run_folder

launch._SHORT_WAIT = datetime.timedelta(seconds=8)
run_folder.RunFolder.save = lambda *arguments: time.sleep(1000)
sys.exit(main(sys.argv[1:]))
"""


def test_the_other_ranks_give_up_on_one_that_is_stuck_while_saving(toy):
    Path("stuck.py").write_text(STUCK)
    flags = [*tiny(toy, "run", device="cpu"), "--dataset.camera_keys=[]"]
    with ranks(2, flags, [sys.executable, "stuck.py"]) as (_, waiting):
        statuses, printed = outcomes([waiting])
    assert statuses == [1]
    assert "Lost contact with another rank" in printed
