"""Fractional convolution as a careful user would write it without this library.

Whatever depends on a fixed field alone is prepared once. The weight is folded on every call, as it
must be in training. Each route takes the input, the weight, and the field if that is learned.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import deform_conv2d

from benchmarks.harness import Results, close_to
from fracconv.fallback.sampling import side_by_side

Convolution = Callable[..., Tensor]


@dataclass(frozen=True)
class Axis:
    field: float
    taps: int = 3
    stride: int = 1
    learned: bool = False

    @property
    def shares(self) -> list[float]:
        """Each tap's position, for each pixel by which the field exceeds 1."""
        return [(tap - (self.taps - 1) / 2) / max(self.taps - 1, 1) for tap in range(self.taps)]

    @property
    def radius(self) -> int:
        return math.ceil((self.field - 1) / 2) if self.taps > 1 else 0

    @property
    def dilation(self) -> int | None:
        """Of the ordinary convolution with the same taps, if there is one."""
        gap = (self.field - 1) / (self.taps - 1) if self.taps > 1 else 1
        exact = gap >= 1 and gap % 1 == 0 and gap * (self.taps - 1) == 2 * self.radius
        return int(gap) if exact and not (self.learned and self.taps > 1) else None

    @property
    def pixels(self) -> int:
        return self.taps if self.dilation else 2 * self.radius + 1

    def tent(self, field: Tensor) -> Tensor:
        # The shares, made on the device: a CUDA graph cannot hold a copy from the host.
        shares = torch.linspace(-0.5, 0.5, self.taps, dtype=field.dtype, device=field.device)
        positions = shares[:, None] * (field - 1)
        pixels = torch.arange(-self.radius, self.radius + 1, device=field.device)
        return (1 - (positions - pixels).abs()).clamp(min=0)

    def samples(self, x: Tensor, dim: int, field: Tensor | float) -> list[Tensor]:
        margin = self.radius + 1
        padded = F.pad(x, (margin, margin) if dim == 3 else (0, 0, margin, margin))

        def shifted(offset: int) -> Tensor:
            window = padded.narrow(dim, margin + offset, x.shape[dim]) if offset else x
            return window[(slice(None),) * dim + (slice(None, None, self.stride),)]

        def tap(share: float) -> Tensor:
            whole = math.floor(share * (self.field - 1))
            if whole == share * (self.field - 1):
                return shifted(whole)
            fraction = share * (field - 1) - whole
            fraction = fraction.to(x.dtype) if isinstance(fraction, Tensor) else fraction
            return torch.lerp(shifted(whole), shifted(whole + 1), fraction)

        return [tap(share) for share in self.shares]


def _conv2d(
    x: Tensor, kernel: Tensor, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """In bfloat16, oneDNN never returns from a wide depthwise kernel on a few channels."""
    hangs = x.is_cpu and 1 < groups < 64 and kernel.shape[1] == 1 and padding[1] >= 7
    if not (hangs and (x.dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu"))):
        return F.conv2d(x, kernel, None, stride, padding, dilation, groups)
    with torch.autocast("cpu", enabled=False):
        return F.conv2d(
            x.float(), kernel.float(), None, stride, padding, dilation, groups
        ).bfloat16()


def pytorch_route(
    axes: tuple[Axis, Axis], interpolate: str, like: Tensor, groups: int = 1
) -> Convolution:
    """Interpolates the axes named in `interpolate` ("", "x", "y" or "yx") and folds the others.

    Samples are stacked as channels, which is fastest; with groups they lie side by side instead.
    """
    sampled = [name in interpolate for name in "yx"]
    stacked = [is_sampled and groups == 1 for is_sampled in sampled]
    kept = [is_sampled or axis.dilation for is_sampled, axis in zip(sampled, axes, strict=True)]
    sides, strides, paddings, dilations = zip(
        *(
            ((1, 1, 0, 1) if groups == 1 else (axis.taps, axis.taps, 0, 1))
            if is_sampled
            else (axis.pixels, axis.stride, axis.radius, axis.dilation or 1)
            for is_sampled, axis in zip(sampled, axes, strict=True)
        ),
        strict=True,
    )
    channels_last = like.stride(1) == 1

    def mixing_for(field: Tensor) -> Tensor:
        """Rows are (pixel y, pixel x, slot x, slot y): a channels-last kernel, in one product."""
        along_y, along_x = (
            torch.eye(axis.taps, device=field.device) if keep else axis.tent(side)
            for keep, axis, side in zip(kept, axes, field, strict=True)
        )
        mixing = along_y.T[:, None, :, None] * along_x.T[None, :, None, :]
        return (mixing.transpose(0, 1) if stacked[0] else mixing).flatten(0, 1).flatten(1)

    fixed = [axis.field for axis in axes]
    prepared = mixing_for(torch.tensor(fixed, dtype=torch.float32, device=like.device)).to(
        like.dtype
    )

    def kernel_of(weight: Tensor, field: Tensor | None) -> Tensor:
        if all(kept) and not any(stacked):
            return weight
        outputs, inputs = weight.shape[:2]
        mixing = prepared if field is None or all(kept) else mixing_for(field).to(weight.dtype)
        if (channels_last and inputs > 1) or any(stacked):
            kernel = mixing @ weight.permute(0, 2, 3, 1).reshape(outputs, -1, inputs)
            kernel = kernel.view(outputs, *sides, -1).permute(0, 3, 1, 2)
            return kernel if channels_last else kernel.contiguous()
        return (weight.reshape(outputs * inputs, -1) @ mixing.T).view(outputs, inputs, *sides)

    def convolve(x: Tensor, weight: Tensor, field: Tensor | None = None) -> Tensor:
        if interpolate and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        for index in (index for index in (0, 1) if sampled[index]):
            samples = axes[index].samples(x, 2 + index, (fixed if field is None else field)[index])
            x = (
                torch.cat(samples, 1)
                if stacked[index]
                else side_by_side(samples, 2 + index, channels_last)
            )
        return _conv2d(x, kernel_of(weight, field), strides, paddings, dilations, groups)

    return convolve


def _positions(axes: tuple[Axis, Axis], field: Tensor) -> Tensor:
    """(taps, 2): each tap's y and x."""
    return torch.cartesian_prod(*(field.new_tensor(axis.shares) for axis in axes)) * (field - 1)


def deformable(axes: tuple[Axis, Axis], like: Tensor) -> Convolution:
    """In float32 whatever the input: half-precision positions would miss the taps."""
    y, x = axes
    size = [math.ceil(side / axis.stride) for side, axis in zip(like.shape[2:], axes, strict=True)]
    padding, extra = [(axis.taps - 1) // 2 for axis in axes], [1 - axis.taps % 2 for axis in axes]
    grid = torch.cartesian_prod(torch.arange(y.taps), torch.arange(x.taps)) - torch.tensor(padding)
    grid = grid.to(like.device)

    def offsets_for(field: Tensor) -> Tensor:
        offsets = (_positions(axes, field) - grid).view(1, -1, 1, 1)
        return offsets.expand(len(like), -1, *size).contiguous()

    prepared = offsets_for(
        torch.tensor([y.field, x.field], dtype=torch.float32, device=like.device)
    )

    def convolve(input: Tensor, weight: Tensor, field: Tensor | None = None) -> Tensor:
        source = F.pad(input, (0, extra[1], 0, extra[0])) if any(extra) else input
        offsets = prepared if field is None else offsets_for(field)
        output: Tensor = deform_conv2d(
            source.float(), offsets, weight.float(), None, (y.stride, x.stride), padding
        )
        return output.to(input.dtype)

    return convolve


def learnable_spacings(axes: tuple[Axis, Axis], like: Tensor) -> Convolution:
    """The dcls package, with every channel's positions on our taps. `like` is the weight."""
    from DCLS.construct.modules import ConstructKernel2d

    (outputs, inputs), (y, x) = like.shape[:2], axes
    sides = 2 * y.radius + 1, 2 * x.radius + 1
    construct = ConstructKernel2d(outputs, inputs, 1, y.taps * x.taps, sides, "v1")
    construct.__init_tmp_variables__(like.device)
    construct.lim = construct.lim.flip(0)  # Its positions are x, y, but their origin is y, x.

    def convolve(input: Tensor, weight: Tensor, field: Tensor) -> Tensor:
        positions = _positions(axes, field).T.flip(0)[:, None, None].expand(-1, outputs, inputs, -1)
        kernel = construct(weight.flatten(2), positions, None).to(weight.dtype)
        strides, groups = (y.stride, x.stride), input.shape[1] // inputs
        return _conv2d(input, kernel, strides, (y.radius, x.radius), 1, groups)

    return convolve


def gradients_agree(tolerance: float, ours: Results, theirs: Results) -> bool:
    """A field's gradient is a cancelling sum, whose terms are as large as the weight's gradient."""
    fields = zip(ours[3:], theirs[3:], strict=True)
    return close_to(tolerance)(ours[:3], theirs[:3]) and all(
        (a - b).norm() <= 5 * tolerance * (b.norm() + ours[2].float().norm()) for a, b in fields
    )
