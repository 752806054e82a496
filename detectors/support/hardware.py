"""Choices that depend on the machine."""

import ctypes
import os
import platform

import torch
from torch import nn

import fracconv
from detectors.errors import UserError


def pick_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    name = name or ("cuda" if gpus else "cpu")
    choices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in choices:
        raise UserError(f"--device must be {' or '.join(choices)} on this machine; got {name}")
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # torch 2.10 has no public way to tell, so there a CPU stays in float32.
    return hasattr(torch.cpu, "get_capabilities") and bool(
        torch.cpu.get_capabilities().get("avx512_bf16")
    )


def training_precision(device: torch.device) -> str:
    return "bf16" if has_bfloat16(device) else "fp16" if device.type == "cuda" else "no"


def use_own_convolutions(model: nn.Module, device: torch.device) -> None:
    """On a CPU we beat torch at ordinary 3 x 3 layers too, and at training depthwise ones."""
    if device.type == "cpu" and fracconv.backend(device) == "native":
        fracconv.convert(
            model, lambda _, conv: model.training if conv.groups > 1 else conv.stride == (1, 1)
        )


def default_workers(device: torch.device) -> int:
    share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(8, share if device.type == "cuda" else share // 4))


def reuse_freed_memory() -> None:
    """glibc returns large tensors to the kernel, and every step then faults their pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        # Only tensors of the size of a whole scene get pages of their own.
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**28)
