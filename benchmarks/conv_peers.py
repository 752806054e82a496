"""Fractional convolution as a careful user would write it without this library, for 3 x 3 taps.

Whatever depends on the field alone is prepared once. The weight is folded on every call, as it
must be in training.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import deform_conv2d

Convolution = Callable[[Tensor, Tensor], Tensor]


def _tent(field: float) -> Tensor:
    reach = (field - 1) / 2
    pixels = torch.arange(-math.ceil(reach), math.ceil(reach) + 1)
    return (1 - (torch.tensor([[-reach], [0], [reach]]) - pixels).abs()).clamp(min=0)


def _interpolated(x: Tensor, dim: int, field: float) -> Tensor:
    """The three taps' samples along `dim`, stacked as channels."""
    reach, size = (field - 1) / 2, x.shape[dim]
    whole, margin = int(reach), int(reach) + 1
    padded = F.pad(x, (margin, margin) if dim == 3 else (0, 0, margin, margin))

    def tap(sign: int) -> Tensor:
        near, far = (padded.narrow(dim, margin + sign * offset, size) for offset in (whole, margin))
        return torch.lerp(near, far, reach - whole)

    return torch.cat([tap(-1), x, tap(1)], 1)


def pytorch_route(field: tuple[float, float], interpolate: str, like: Tensor) -> Convolution:
    """Interpolates the axes named in `interpolate` ("", "x", "y" or "yx") and folds the others."""
    along_y, along_x = (
        torch.eye(3) if axis in interpolate else _tent(side)
        for axis, side in zip("yx", field, strict=True)
    )
    # Rows are (pixel y, pixel x, slot x, slot y): a channels-last kernel, in one product.
    mixing = torch.einsum("ai,bj->ijab", along_y, along_x)
    height = 1 if "y" in interpolate else along_y.shape[1]
    width = 1 if "x" in interpolate else along_x.shape[1]
    mixing = (mixing.transpose(0, 1) if "y" in interpolate else mixing).reshape(-1, 9).to(like)
    channels_last = like.stride(1) == 1

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape[:2]
        groups = x.shape[1] // inputs
        if channels_last or interpolate:
            kernel = mixing @ weight.permute(0, 2, 3, 1).reshape(outputs, 9, inputs)
            kernel = kernel.view(outputs, height, width, -1).permute(0, 3, 1, 2)
        else:
            kernel = (weight.view(-1, 9) @ mixing.T).view(outputs, inputs, height, width)
        for dim, axis in ((2, "y"), (3, "x")):
            x = _interpolated(x, dim, field[dim - 2]) if axis in interpolate else x
        kernel = kernel if channels_last else kernel.contiguous()
        return F.conv2d(x, kernel, padding=(height // 2, width // 2), groups=groups)

    return convolve


def deformable(field: tuple[float, float], like: Tensor) -> Convolution:
    """In float32 whatever the input: half-precision positions would miss the taps."""
    shifts = [torch.tensor([-1.0, 0, 1]) * ((side - 1) / 2 - 1) for side in field]
    offsets = torch.cartesian_prod(*shifts).view(1, 18, 1, 1).to(like.device)
    offsets = offsets.expand(like.shape[0], -1, *like.shape[2:]).contiguous()

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        output: Tensor = deform_conv2d(x.float(), offsets, weight.float(), padding=(1, 1))
        return output.to(x.dtype)

    return convolve
