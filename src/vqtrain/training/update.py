"""One update of a phase. It never waits for the device."""

import contextlib
import warnings

import torch
from torch import Tensor

from vqtrain.learning.batch import Batch
from vqtrain.learning.losses import Losses
from vqtrain.learning.optimizers import take_step
from vqtrain.learning.order import generator
from vqtrain.learning.phases import Pace, Phase
from vqtrain.training.launch import Launch
from vqtrain.training.shared_norm import share_batch_norms

_NEVER = 2**62


class Updater:
    def __init__(self, phase: Phase, launch: Launch, seed: int, max_grad_norm: float, global_size: int) -> None:
        self.phase = phase
        self.launch = launch
        self.seed = seed
        self.max_grad_norm = max_grad_norm
        self.global_size = global_size
        if launch.n_ranks > 1:
            share_batch_norms(phase.loss)
        # `prepare` wraps a module's forward in autocast permanently, so it gets the loss module and never the model.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate lacks the new name.
            self.loss = launch.accelerator.prepare(phase.loss.train())
        self.parameters = [parameter for parameter in phase.loss.parameters() if parameter.requires_grad]
        self._first_bad_step = torch.full((), _NEVER, device=launch.device)
        self._latest: list[Losses] = []
        self._shares: list[float] = []
        self._grad_norm = torch.zeros((), device=launch.device)

    def update(self, step: int, batches: list[Batch]) -> None:
        self.phase.before_update(step)
        self._seed_dropout(step)
        self._compute(self.phase.pace(step), batches)

    def _compute(self, pace: Pace, batches: list[Batch]) -> None:
        """The part of an update that runs on the device."""
        # DDP averages over the ranks, whose micro-batches may differ by a sample.
        self._shares = [len(batch.actions) * self.launch.n_ranks / self.global_size for batch in batches]
        self._latest = [
            self._backward(batch, share, is_last=batch is batches[-1])
            for batch, share in zip(batches, self._shares, strict=True)
        ]

        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        # By default torch processes one tensor at a time on the CPU. MPS supports only that.
        foreach = self.launch.device.type != "mps"
        self._grad_norm = torch.nn.utils.get_total_norm(gradients, foreach=foreach)
        if self.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.max_grad_norm, self._grad_norm, foreach)
        take_step(self.phase.optimizers, pace.rate)
        totals = {
            name: torch.stack([part.totals[name] for part in self._latest]).sum(0) for name in self._latest[0].totals
        }
        self.phase.after_update(pace, {name: self.launch.sum_(total) for name, total in totals.items()})

        is_finite = torch.stack([self._grad_norm, *(part.loss for part in self._latest)]).isfinite().all()
        first_bad = self._first_bad_step
        torch.where(is_finite, first_bad, first_bad.clamp_max(pace.step), out=first_bad)

    def _seed_dropout(self, step: int) -> None:
        seed = int(generator(self.seed, "dropout", step, self.launch.rank).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.launch.device.type in ("cuda", "mps", "xpu"):
            getattr(torch, self.launch.device.type).manual_seed(seed)

    def _backward(self, batch: Batch, share: float, is_last: bool) -> Losses:
        accelerator = self.launch.accelerator
        with contextlib.nullcontext() if is_last else accelerator.no_sync(self.loss):
            losses: Losses = self.loss(batch)
            accelerator.backward(losses.loss * share)
        return losses._replace(loss=losses.loss.detach())

    def first_bad_step(self, step: int) -> int | None:
        """The first step so far with a non-finite loss, gradient or weight on any rank. Waits for the device."""
        # A finite gradient can still give non-finite weights. The range of actions may be infinite by design.
        tensors = [tensor for name, tensor in self.phase.loss.state_dict().items() if "targets." not in name]
        is_finite = torch.stack([tensor.sum() for tensor in tensors]).isfinite().all()
        local_first = min(int(self._first_bad_step), _NEVER if is_finite else step)
        first = -self.launch.max_over_ranks(-local_first)[0]  # the minimum over the ranks
        return None if first == _NEVER else first

    def metrics(self) -> dict[str, float]:
        """The latest update's terms, over its global batch. Waits for the device."""
        parts = [{"loss": part.loss} | part.means for part in self._latest]
        means = torch.stack(
            [share * torch.stack(list(part.values())) for share, part in zip(self._shares, parts, strict=True)]
        ).sum(dim=0)
        terms: dict[str, Tensor] = dict(zip(parts[0], self.launch.sum_(means) / self.launch.n_ranks, strict=True))
        metrics = terms | self.phase.gauges() | {"grad_norm": self._grad_norm}
        return {name: float(value) for name, value in metrics.items()}
