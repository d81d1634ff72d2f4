"""An update recorded once as a CUDA graph, and then replayed with one launch in place of hundreds."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vqtrain.learning.batch import Batch
from vqtrain.learning.phases import Pace, Phase
from vqtrain.training.launch import Launch
from vqtrain.training.plan import RunPlan
from vqtrain.training.update import Updater

# These make the optimizers' state and let cuDNN choose its kernels, neither of which may happen in a graph.
_UPDATES_BEFORE_RECORDING = 3


def updater_for(phase: Phase, launch: Launch, plan: RunPlan) -> Updater:
    kind = GraphUpdater if launch.records_graphs else Updater
    return kind(phase, launch, plan.config.seed, plan.config.optimizer.grad_clip_norm, plan.global_batch_size)


def _tensors(batches: list[Batch]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batches) if isinstance(leaf, Tensor)]


class GraphUpdater(Updater):
    """A graph reads fixed addresses and freezes Python numbers, so every input that changes is copied into a tensor."""

    def __init__(self, phase: Phase, launch: Launch, seed: int, max_grad_norm: float, global_size: int) -> None:
        super().__init__(phase, launch, seed, max_grad_norm, global_size)
        for optimizer in phase.optimizers:
            for group in optimizer.param_groups:
                group["capturable"] = True
        self._pace: list[Any] = [torch.tensor(number, device=launch.device) for number in phase.pace(phase.steps[0])]
        self._batches: list[Batch] = []
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._n_updates = 0

    def _compute(self, pace: Pace, batches: list[Batch]) -> None:
        self._batches = self._batches or tree_map_only(Tensor, torch.empty_like, batches)
        torch._foreach_copy_(_tensors(self._batches), _tensors(batches))
        for fixed, number in zip(self._pace, pace, strict=True):
            fixed.fill_(number)

        if self._n_updates < _UPDATES_BEFORE_RECORDING:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                super()._compute(Pace(*self._pace), self._batches)
            torch.cuda.current_stream().wait_stream(self._stream)
        else:
            if self._n_updates == _UPDATES_BEFORE_RECORDING:
                # thread_local, since another thread copies the next batch meanwhile.
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                    super()._compute(Pace(*self._pace), self._batches)
            self._graph.replay()
        self._n_updates += 1
