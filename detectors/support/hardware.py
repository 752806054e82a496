"""Choices that depend on the machine."""

import contextlib
import ctypes
import os
import platform
import sys
from pathlib import Path

import psutil
import torch
from torch import nn

import fracconv
from detectors.errors import UserError
from detectors.support.torch_internals import cpu_has_bfloat16

# Each worker holds a batch or two, and this many prepare more than any GPU trains on.
_MAX_WORKERS = 16
_MAX_SPARE_BYTES = 4 * 2**30


def pick_device(asked: str | torch.device | None) -> torch.device:
    gpus = torch.cuda.device_count()
    name = ("cuda" if gpus else "cpu") if asked in (None, "") else str(asked)
    choices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in choices:
        raise UserError(f"--device must be {' or '.join(choices)} on this machine; got {name}")
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return cpu_has_bfloat16()


def training_precision(device: torch.device) -> str:
    return "bf16" if has_bfloat16(device) else "fp16" if device.type == "cuda" else "no"


def use_own_convolutions(model: nn.Module, device: torch.device) -> None:
    """On a CPU we beat torch at ordinary 3 x 3 layers too, and at training depthwise ones."""
    if device.type == "cpu" and fracconv.backend(device) == "native":
        fracconv.convert(
            model, lambda _, conv: model.training if conv.groups > 1 else conv.stride == (1, 1)
        )


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def default_workers(device: torch.device) -> int:
    """With a GPU, every core but the one that feeds it. A CPU needs most for the network."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = cores // _local_processes()
    return max(1, min(share - 1 if device.type == "cuda" else share // 4, _MAX_WORKERS))


def spare_memory() -> int:
    """Bytes that this process may fill with what it could do without."""
    limit: int = psutil.virtual_memory().available
    # A container's limit, which the machine's figure knows nothing of.
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = min(limit, int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limit // 4 // _local_processes(), _MAX_SPARE_BYTES)


def reuse_freed_memory() -> None:
    """glibc returns large tensors to the kernel, and every step then faults their pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        # Only tensors of the size of a whole scene get pages of their own.
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**28)
