"""The processes that train together, one to a device: a single one, or those of torchrun."""

import atexit
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from detectors.errors import UserError
from detectors.support.hardware import training_precision

T = TypeVar("T")


class Team:
    """Keeps nothing process-wide but torchrun's group, so each run may take another device."""

    def __init__(self, device: torch.device) -> None:
        self.num_processes = int(os.environ.get("WORLD_SIZE", "1"))
        self.alone, on_gpu = self.num_processes == 1, device.type == "cuda"
        if on_gpu and not self.alone:
            # A launcher that gives each process a machine of its own may not set LOCAL_RANK.
            index = int(os.environ.get("LOCAL_RANK", device.index or 0))
            if index >= (count := torch.cuda.device_count()):
                raise UserError(f"each process needs a GPU, but this machine has only {count}")
            torch.cuda.set_device(device := torch.device("cuda", index))
        if not self.alone and not distributed.is_initialized():
            distributed.init_process_group("nccl" if on_gpu else "gloo")
            atexit.register(distributed.destroy_process_group)
        self.process_index = 0 if self.alone else distributed.get_rank()
        self.device, self.precision = device, training_precision(device)
        self.scaler = torch.GradScaler(device.type) if self.precision == "fp16" else None

    def prepare(self, model: nn.Module) -> Callable[..., dict[str, Tensor]]:
        """`model` in mixed precision, with its gradients averaged over the team."""
        gpus = [self.device] if self.device.type == "cuda" else None
        network = model if self.alone else nn.parallel.DistributedDataParallel(model, gpus)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)

        def losses(*batch: Any) -> dict[str, Tensor]:
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                return {name: loss.float() for name, loss in network(*batch).items()}

        return losses

    def backward(self, loss: Any) -> None:
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def from_first(self, work: Callable[[], T]) -> T:
        """Only the first process does `work`: the others have their own disks and clocks."""
        if self.alone:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome = [work() if self.process_index == 0 else None]
        except (UserError, OSError) as error:
            outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in () if self.alone else tensors:
            distributed.broadcast(tensor, 0)

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, in order."""
        parts = [items] * self.num_processes
        if not self.alone:
            distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]
