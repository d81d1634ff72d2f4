"""The one place where the device is decided."""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from vqtrain import console
from vqtrain.errors import UsageError


class Choice(NamedTuple):
    device: torch.device
    reason: str


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _count(kind: str) -> int:
    module = torch.backends.mps if kind == "mps" else getattr(torch, kind)
    if not module.is_available():
        return 0
    return 1 if kind == "mps" else int(module.device_count())


def _lacks_kernels(index: int) -> str | None:
    """CUDA counts as available on a card that this build was not compiled for, and then every kernel fails."""
    targets = [found for name in torch.cuda.get_arch_list() if (found := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    if not targets:  # AMD builds use other names.
        return None
    major, minor = card = torch.cuda.get_device_capability(index)
    # A binary runs on later cards of its generation, and PTX on all later cards.
    if any((int(t[2]), int(t[3])) <= card and (t[1] == "compute" or int(t[2]) == major) for t in targets):
        return None
    return (
        f"this PyTorch ({torch.__version__}) has no kernels for cuda:{index}, which is sm_{major}{minor}, but only for "
        f"{', '.join(target[0] for target in targets)}; pytorch.org has builds for other cards"
    )


def _has_nvidia_gpu() -> bool:
    return Path("/dev/nvidia0").exists() or shutil.which("nvidia-smi") is not None


def _why_missing(kind: str) -> str:
    build = f"this PyTorch ({torch.__version__})"
    if kind == "mps":
        return "MPS needs a Mac with Apple silicon" + ("" if torch.backends.mps.is_built() else f"; {build} lacks it")
    if kind == "xpu":
        return f"{build} finds no Intel GPU, which needs an XPU build and its driver"
    if not (torch.version.cuda or torch.version.hip):
        found = "there is an NVIDIA GPU, but" if _has_nvidia_gpu() else "no NVIDIA GPU was found, and"
        return f"{found} {build} is built without CUDA; pytorch.org has the command that installs a CUDA build"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA finds no GPU with CUDA_VISIBLE_DEVICES='{visible}'"
    if _has_nvidia_gpu():
        return f"there is an NVIDIA GPU, but {build} cannot use it; its driver may be too old"
    return "no NVIDIA GPU or driver was found"


def _first_usable() -> tuple[str, int, str]:
    """The kind and index of the first usable device, and the reason for the choice."""
    faults = [_lacks_kernels(index) for index in range(_count("cuda"))]
    if None in faults:
        kind = "cuda"
        index = faults.index(None)
    else:
        kind = next((kind for kind in ("mps", "xpu") if _count(kind)), "cpu")
        index = 0
    if faults and faults[0]:
        return kind, index, f"auto: {faults[0]}"
    if kind == "cpu":
        return kind, index, f"auto: {_why_missing('cuda') if _has_nvidia_gpu() else 'no GPU was found'}"
    return kind, index, "auto: the first of CUDA, MPS and XPU that is present"


def choose_device(request: str | None, as_rank: bool = False) -> Choice:
    """Resolve `--policy.device`. With `as_rank`, each of a launcher's processes takes its own GPU."""
    request = str(request or "auto").lower()
    match = re.fullmatch(r"auto|(cpu|cuda|mps|xpu)(?::(\d{1,3}))?", request)
    if not match:
        raise UsageError(f"--policy.device takes auto, cpu, cuda, cuda:N, mps or xpu, not '{request}'.")
    is_rank = as_rank and (world_size() > 1 or "LOCAL_RANK" in os.environ)
    kind, index, reason = (match[1], int(match[2] or 0), "as asked") if match[1] else _first_usable()
    if kind == "cpu":
        return Choice(torch.device("cpu"), reason)
    if not (present := _count(kind)):
        raise UsageError(
            f"--policy.device={request} is not available: {_why_missing(kind)}. Or use --policy.device=auto."
        )

    if is_rank:
        if kind == "mps":
            raise UsageError("Several processes cannot train together on MPS. Start one, or pass --policy.device=cpu.")
        if match[2]:
            raise UsageError(
                f"--policy.device={request} would put every process of the launcher on one GPU. "
                f"Pass --policy.device={kind}, and choose the GPUs with the launcher or CUDA_VISIBLE_DEVICES."
            )
        index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= present:
        raise UsageError(
            f"There is no {kind}:{index}: this machine shows {present} {kind} device(s). Choose one of those, and "
            "start at most one process per device."
        )
    if kind == "cuda" and (fault := _lacks_kernels(index)):
        raise UsageError(f"That GPU cannot be used: {fault}. Or choose others with CUDA_VISIBLE_DEVICES.")
    return Choice(torch.device(kind) if kind == "mps" else torch.device(kind, index), reason)


def device_for_a_robot(request: str | None) -> torch.device:
    """A robot's program prints no summary at the start, so warn here if a GPU is skipped."""
    device, reason = choose_device(request)
    if reason.startswith("auto") and _count("cuda") and _lacks_kernels(0):
        console.warn(f"The policy runs on {device} ({reason}).")
    return device


def as_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A new thread starts on the first GPU, where pinning memory would make every rank open a context."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


_mps_lock = threading.RLock()


def one_at_a_time(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Hold this while working on the tensor's device. MPS aborts the process if two threads use it at once."""
    return _mps_lock if tensor.is_mps else contextlib.nullcontext()


@contextlib.contextmanager
def one_thread_each() -> Iterator[None]:
    """For a pool of workers that already uses every core."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)


def use_one_thread() -> None:
    """For a new worker thread. It also sets the number for threads that start later, so restore that afterwards."""
    torch.get_num_threads()  # Otherwise torch would replace the number at this thread's first operation.
    torch.set_num_threads(1)


def has_fast_cpu_bf16(device: torch.device) -> bool:
    """With these instructions a convolution in bf16 is twice as fast as in float32. Without them it is far slower."""
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())
