"""The moving average of the weights, which is what gets scored and saved."""

import copy
from collections import defaultdict

import torch
from torch import Tensor

from detectors.models.detector import Detector
from detectors.support.torch_internals import copy_each, lerp_each


class WeightAverage:
    def __init__(self, model: Detector) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        own, live = self.model.state_dict(), model.state_dict()
        parameters = {name for name, _ in model.named_parameters()}
        # One dtype to a list, or a GPU would run a kernel for each tensor.
        self._lists: dict[tuple[bool, torch.dtype], tuple[list[Tensor], list[Tensor]]]
        self._lists = defaultdict(lambda: ([], []))
        for name, tensor in own.items():
            # Other buffers are counts, or bases whose signs may flip: their mean means nothing.
            blended = name in parameters or name.endswith(("running_mean", "running_var"))
            averages, latest = self._lists[blended, tensor.dtype]
            averages.append(tensor)
            latest.append(live[name])

    def update(self, memory: float) -> None:
        """`memory` is about how many steps the average spans."""
        for (blended, _), (averages, latest) in self._lists.items():
            if blended:
                lerp_each(averages, latest, 1 / max(memory, 1))
            else:
                copy_each(averages, latest)
