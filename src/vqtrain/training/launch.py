"""This process's device and precision, and its communication with the other ranks."""

import contextlib
import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from torch import Tensor

from vqtrain import console
from vqtrain.config.commands import TrainConfig
from vqtrain.device import choose_device, world_size
from vqtrain.errors import UsageError, VQTrainError
from vqtrain.policy.precision import tf32

T = TypeVar("T")

# Ranks wait for each other's downloads, caches and evaluations on the host. A dead rank closes its connection.
_LONG_WAIT = timedelta(days=7)
# Anything else, such as saving a checkpoint, takes seconds. A rank that takes this long is stuck.
_SHORT_WAIT = timedelta(minutes=15)
_UNSUPPORTED = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG", "SAGEMAKER")
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


@dataclass
class Launch:
    accelerator: Accelerator
    device: torch.device
    device_reason: str
    is_compiled: bool
    host_group: Any  # a gloo group, or None for a single process
    short_timeout_group: Any = None  # the same, for waits that should be short
    records_graphs: bool = False

    @property
    def rank(self) -> int:
        return int(self.accelerator.process_index)

    @property
    def n_ranks(self) -> int:
        return int(self.accelerator.num_processes)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_bf16(self) -> bool:
        return bool(self.accelerator.mixed_precision == "bf16")

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add over the ranks, in place and on the device."""
        if self.host_group:
            dist.all_reduce(tensor)
        return tensor

    def max_over_ranks(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks. On the host, so that nothing waits for the device."""
        if not self.host_group:
            return list(numbers)
        agreed = torch.tensor(numbers)
        dist.all_reduce(agreed, dist.ReduceOp.MAX, group=self.host_group)
        return agreed.tolist()

    def is_stopping(self, wants_to: bool) -> bool:
        """Whether any rank has asked to stop. It does not block, so ranks at different steps can call it."""
        if not self.host_group:
            return wants_to
        store = self.host_group.get_group_store()
        if wants_to:
            store.set("stopping", "1")
        return bool(store.check(["stopping"]))

    def gather(self, value: T, is_quick: bool = False) -> list[T]:
        values = [value] * self.n_ranks
        if self.host_group:
            dist.all_gather_object(values, value, group=self.short_timeout_group if is_quick else self.host_group)
        return values

    @contextlib.contextmanager
    def together(self, is_quick: bool = False) -> Iterator[None]:
        """All ranks leave this block together, and if one failed, all fail. It must contain no collective operation.

        With `is_quick`, the other ranks time out if one stays in the block for many minutes.
        """
        local_error = None
        try:
            yield
        except VQTrainError as error:
            local_error = error
        local_failure = (local_error.exit_status, str(local_error)) if local_error else None
        for rank, failure in enumerate(self.gather(local_failure, is_quick)):
            if failure:
                if local_error and rank == self.rank:
                    shared = local_error
                else:
                    shared = VQTrainError(f"On rank {rank}: {failure[1]}")
                shared.exit_status = failure[0]
                shared.is_told_elsewhere = not self.is_main
                raise shared

    def told_once(self, error: VQTrainError) -> VQTrainError:
        """Mark an error that every rank raises, so that only the first prints it."""
        error.is_told_elsewhere = not self.is_main
        return error


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _processes_asked_for() -> int:
    """Reads --num_processes from the launcher's command line, which is the only place that has it."""
    with contextlib.suppress(psutil.Error):
        found = re.search(r"--num[_-]processes[= ](\d+)", " ".join(psutil.Process(os.getppid()).cmdline()))
        return int(found[1]) if found else 1
    return 1


def _refuse_unsupported() -> None:
    for name in _UNSUPPORTED:
        if _is_on(f"ACCELERATE_USE_{name}"):
            raise UsageError(
                f"The launcher asks for {name}, but vqtrain runs plain DDP. Turn it off in `accelerate config`."
            )
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") != "1":
        raise UsageError(
            "Unset ACCELERATE_GRADIENT_ACCUMULATION_STEPS, and pass vqtrain --gradient_accumulation_steps."
        )
    if os.environ.get("ACCELERATE_TORCH_DEVICE"):
        raise UsageError("Unset ACCELERATE_TORCH_DEVICE, and choose with --policy.device.")
    is_launched = "ACCELERATE_MIXED_PRECISION" in os.environ  # `accelerate launch` always sets it.
    if is_launched and world_size() == 1 and (n_asked := _processes_asked_for()) > 1:
        raise UsageError(
            f"`accelerate launch` starts one process instead of {n_asked}, unless it finds several GPUs or is given "
            f"--multi_gpu. To start several on the CPU, run: torchrun --nproc_per_node={n_asked} -m vqtrain "
            "--policy.device=cpu ..."
        )
    n_tasks = max(world_size(), *(int(os.environ.get(name) or 1) for name in _TASK_COUNTS))
    lacking = [
        name for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ
    ]
    if n_tasks > 1 and not dist.is_available():
        raise UsageError("This PyTorch is built without torch.distributed. Start one process, or get another build.")
    if n_tasks > 1 and lacking:
        raise UsageError(
            f"{n_tasks} processes were started without {', '.join(lacking)}, so they would not be synchronized. "
            "Start them with `torchrun` or `accelerate launch`."
        )


def _precision(asked: str | None) -> str:
    precision = asked or os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision not in ("no", "bf16"):
        raise UsageError(
            f"The launcher asks for {precision}, which is not supported. Pass --mixed_precision=bf16 or no."
        )
    return precision


def _can_record_graphs(launch: Launch) -> bool:
    """Only warns if not, so that a run that started with graphs can resume on any device."""
    if launch.device.type == "cuda" and launch.n_ranks == 1 and not launch.is_compiled:
        return True
    console.warn("--cuda_graph is ignored: it needs one process on a CUDA GPU, without --compile.")
    return False


@contextlib.contextmanager
def _tuned(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Sets torch's process-wide options, and restores them afterwards."""
    benchmark = torch.backends.cudnn.benchmark
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    with contextlib.ExitStack() as restored:
        if device.type in ("cuda", "xpu"):
            getattr(torch, device.type).set_device(device)
        if device.type == "cuda":
            restored.callback(setattr, torch.backends.cudnn, "benchmark", benchmark)
            torch.backends.cudnn.benchmark = not deterministic
            restored.enter_context(tf32(not deterministic))
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            restored.callback(torch.use_deterministic_algorithms, was_deterministic, warn_only=warns_only)
            torch.use_deterministic_algorithms(True)
        yield


@contextlib.contextmanager
def launched(config: TrainConfig) -> Iterator[Launch]:
    _refuse_unsupported()
    request = config.policy.device or "auto"
    if _is_on("ACCELERATE_USE_CPU") and not request.startswith(("auto", "cpu")):
        raise UsageError(f"The launcher asks for the CPU, but --policy.device asks for {request}. Remove one of them.")
    device, reason = choose_device("cpu" if _is_on("ACCELERATE_USE_CPU") else request, as_rank=True)
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    if config.compile is not None and config.compile == (backend == "no"):
        backend = "inductor" if config.compile else "no"
    # Accelerate keeps one state for the process, which would outlive an earlier run in it.
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        with (
            _tuned(device, config.cudnn_deterministic),
            _joined(device, reason, _precision(config.mixed_precision), backend) as launch,
            # Again, since Accelerate turns TF32 on for a compiled model.
            tf32(not config.cudnn_deterministic) if device.type == "cuda" else contextlib.nullcontext(),
        ):
            launch.records_graphs = config.cuda_graph and _can_record_graphs(launch)
            yield launch
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextlib.contextmanager
def _joined(device: torch.device, reason: str, precision: str, dynamo_backend: str) -> Iterator[Launch]:
    had_group = _has_group()
    if world_size() > 1:
        # Import it before the group exists: its default arguments would keep the group, and its threads, alive.
        importlib.import_module("torch.distributed.nn")
    # Accelerate has no argument for the device.
    with patch_environment(ACCELERATE_TORCH_DEVICE=str(device)):
        accelerator = _accelerator(device, precision, dynamo_backend)
    launch = Launch(accelerator, device, reason, dynamo_backend != "no", host_group=None)
    try:
        if launch.n_ranks != world_size():
            raise UsageError(
                f"The {world_size()} processes could not connect to each other on {device}. Pass --policy.device=cpu."
            )
        if launch.n_ranks > 1:
            launch.host_group = dist.new_group(backend="gloo", timeout=_LONG_WAIT)
            launch.short_timeout_group = dist.new_group(backend="gloo", timeout=_SHORT_WAIT)
        yield launch
    finally:
        if _has_group():
            _leave(launch, owns_world=not had_group)


def _leave(launch: Launch, owns_world: bool) -> None:
    """End the process groups' threads here, by dropping every other reference to the groups first.

    A gloo thread takes the GIL to free its last tensors. That aborts the process if Python is already exiting, and
    deadlocks if the group's last owner is DDP, which joins the thread while holding the GIL.
    """
    error = sys.exception()
    # After a failure the other ranks may be gone, and NCCL would wait for them.
    ends_world = owns_world and (error is None or launch.device.type == "cpu")
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    launch.accelerator.free_memory()
    if launch.host_group:
        dist.destroy_process_group(launch.host_group)
        dist.destroy_process_group(launch.short_timeout_group)
        launch.host_group = launch.short_timeout_group = None
    if ends_world:
        dist.destroy_process_group()


def _accelerator(device: torch.device, precision: str, dynamo_backend: str) -> Accelerator:
    try:
        return Accelerator(
            cpu=device.type == "cpu",
            mixed_precision=precision,
            dynamo_backend=dynamo_backend,
            # Without the first, DDP regroups its sums after one step, and a resumed run rounds differently.
            # Buffers need no broadcast, since every rank changes them alike.
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        )
    except (ValueError, NotImplementedError) as error:
        raise UsageError(f"Accelerate cannot start on {device} with --mixed_precision={precision}: {error}") from error
