"""Darknet's .weights files."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from detectors.errors import UserError
from detectors.models.conv_block import ConvBlock
from detectors.models.detector import State
from detectors.models.one_stage import OutputConv

_BLOCK = ("bn.bias", "bn.weight", "bn.running_mean", "bn.running_var", "conv.weight")


def read_darknet(path: Path, layouts: Mapping[str, nn.Module]) -> State:
    """The file's tensors, named as in whichever of `layouts` has the file's size."""
    version = np.fromfile(path, "<i4", 2)
    header = 20 if len(version) == 2 and 10 * int(version[0]) + int(version[1]) >= 2 else 16
    size = path.stat().st_size
    for layout in layouts.values():
        shapes = dict(_tensors_in_file_order(layout))
        counts = [shape.numel() for shape in shapes.values()]
        if size == header + 4 * sum(counts):
            parts = torch.from_numpy(np.fromfile(path, "<f4", offset=header)).split(counts)
            return {key: part.view(shapes[key]) for key, part in zip(shapes, parts, strict=True)}
    raise UserError(f"{path} has {size:,} bytes, the size of none of: {', '.join(layouts)}")


def _tensors_in_file_order(model: nn.Module) -> Iterator[tuple[str, torch.Size]]:
    state = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, ConvBlock | OutputConv):
            for part in _BLOCK if isinstance(module, ConvBlock) else ("bias", "weight"):
                yield f"{name}.{part}", state[f"{name}.{part}"].shape
