"""CUDA graphs. On the CPU, a recording of torch's operations stands in for the graph."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import DEVICE, assert_same_weights, metrics, tiny

pytestmark = pytest.mark.slow


class Recording(TorchDispatchMode):
    """As a graph does, it replays the same tensors and the same Python numbers, and lets nothing reach the host."""

    def __init__(self):
        super().__init__()
        self.calls, self.has_run = [], False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten":
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        # Unlike CUDA, this ran the operations while it recorded them.
        for operation, args, kwargs, result in self.calls if self.has_run else []:
            with torch.no_grad():
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)
        self.has_run = True


@pytest.fixture
def gpu(monkeypatch):
    if DEVICE != "cpu":
        return
    stream = SimpleNamespace(wait_stream=lambda other: None)
    fakes = {
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": Recording,
        "graph": lambda graph, **options: graph,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr("vqtrain.training.launch._can_record_graphs", lambda launch: True)


@pytest.mark.usefixtures("gpu")
@pytest.mark.skipif(not DEVICE.startswith(("cpu", "cuda")), reason="graphs are CUDA's")
@pytest.mark.parametrize("more", [[], ["--gradient_accumulation_steps=2", "--optimizer.type=adamw"]])
def test_a_replayed_update_is_the_same_update_and_resumes_exactly(cli, toy, more, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    flags = ["--policy.n_vqvae_training_steps=22", "--save_freq=28", *more]
    cli(*tiny(toy, "plain", steps=34), *flags)
    assert "as CUDA graphs" in cli(*tiny(toy, "graph", steps=34), *flags, "--cuda_graph=true")
    assert len(replays) == 34 - 2 * 3
    for name in ("loss", "grad_norm"):
        expected = [line[name] for line in metrics("plain")]
        assert [line[name] for line in metrics("graph")] == pytest.approx(
            expected, rel=2e-5 if DEVICE == "cpu" else 1e-3
        )
    drifts = [metrics(run, evaluations=True)[-1]["chunk_error"] for run in ("plain", "graph")]  # of the average
    assert drifts[0] == pytest.approx(drifts[1], rel=1e-4)

    cli("--resume=true", "--checkpoint_path=graph/checkpoints/000028", "--output_dir=resumed")
    assert_same_weights("graph", "resumed")


def test_on_a_cpu_the_flag_is_ignored_with_a_warning(cli, toy):
    printed = cli(*tiny(toy, "run", device="cpu"), "--cuda_graph=true")
    assert "--cuda_graph is ignored" in printed
