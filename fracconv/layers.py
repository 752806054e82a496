"""The modules: FracConv2d and SimAM."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor, nn

from fracconv.backends import is_learning
from fracconv.checks import (
    FieldLike,
    IntPair,
    check_lambda,
    fixed_field,
    integer_pair,
    positive_integer,
)
from fracconv.ops.conv import frac_conv2d
from fracconv.ops.simam import simam
from fracconv.taps import exact_dilation, fold, folded_radius
from fracconv.torch_internals import ModuleWithCallbacks, is_transformed, overrides_forward


class _AtLeastOne(torch.autograd.Function):
    """max(field, 1), from which a field can come back: clamp's gradient would strand it below 1."""

    @staticmethod
    def forward(ctx: Any, field: Tensor) -> Tensor:
        ctx.save_for_backward(field)
        return field.clamp(min=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0] > 1, grad, grad.clamp(max=0))


class _TransformableAtLeastOne(_AtLeastOne):
    """The same in the form that torch.func needs, which is slower and does not compile."""

    generate_vmap_rule = True

    @staticmethod
    def forward(field: Tensor) -> Tensor:  # type: ignore[override]
        return field.clamp(min=1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0] >= 1, tangent, 0)


class FracConv2d(ModuleWithCallbacks):
    """A convolution layer whose taps cover a field of any real size. See `frac_conv2d`.

    Args:
        field: The extent that the taps cover, in pixels; by default the kernel size.
        learn_field: Makes `field` a parameter of shape (2,). It needs no clamping, and stays in
            float32 when the module goes to half precision, where rounding would move the taps.

    The other arguments, the initialisation and the state dict's keys are those of `nn.Conv2d`.
    """

    field: tuple[float, float] | Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair = 3,
        stride: IntPair = 1,
        *,
        field: FieldLike | None = None,
        groups: int = 1,
        bias: bool = True,
        learn_field: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = positive_integer("in_channels", in_channels)
        self.out_channels = positive_integer("out_channels", out_channels)
        self.kernel_size = integer_pair("kernel_size", kernel_size)
        self.stride = integer_pair("stride", stride)
        self.groups = positive_integer("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide in_channels ({in_channels}) and out_channels "
                f"({out_channels}), got {groups}"
            )
        field = field.tolist() if isinstance(field, Tensor) else field
        self.initial_field = fixed_field(self.kernel_size if field is None else field)
        self.learn_field = learn_field

        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        )
        field_dtype = torch.promote_types(self.weight.dtype, torch.float32)
        self.field = (
            nn.Parameter(self.weight.new_empty(2, dtype=field_dtype))
            if learn_field
            else self.initial_field
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
            nn.init.uniform_(self.bias, -bound, bound)
        self._reset_field()

    def _reset_field(self) -> None:
        if isinstance(self.field, Tensor):
            with torch.no_grad():
                self.field.copy_(
                    torch.tensor(self.initial_field, dtype=self.field.dtype, device="cpu")
                )

    def forward(self, input: Tensor) -> Tensor:
        field = self.field
        # The op itself reads a field under 1 as 1. Only the gradient needs more.
        if is_learning(field):
            field = (_TransformableAtLeastOne if is_transformed() else _AtLeastOne).apply(field)
        return frac_conv2d(
            input, self.weight, self.bias, field=field, stride=self.stride, groups=self.groups
        )

    def converted(self, tensor: Tensor, result: Tensor) -> Tensor:
        kept = (self.field, self.field.grad) if isinstance(self.field, nn.Parameter) else ()
        if result.element_size() < 4 and any(tensor is other for other in kept):
            return tensor.detach().to(result.device, torch.float32)
        return result

    @classmethod
    def from_conv(
        cls, conv: nn.Conv2d, *, field: FieldLike | None = None, learn_field: bool = False
    ) -> "FracConv2d":
        """A layer with a copy of `conv`'s weights: the same function, until the field moves."""
        if not isinstance(conv, nn.Conv2d):
            raise TypeError(f"conv must be an nn.Conv2d, got {type(conv).__name__}")
        if overrides_forward(conv, nn.Conv2d):
            raise ValueError(
                f"conv must be a plain convolution, but {type(conv).__name__} has its own forward"
            )
        spans = [
            gap * (taps - 1) for gap, taps in zip(conv.dilation, conv.kernel_size, strict=True)
        ]
        centred = tuple(span / 2 for span in spans)
        named = {"same": tuple(span // 2 for span in spans), "valid": (0, 0)}
        if (
            named[conv.padding] if isinstance(conv.padding, str) else tuple(conv.padding)
        ) != centred:
            raise ValueError(
                f"conv must be centred, which takes padding {centred}, got {conv.padding!r}"
            )
        if conv.padding_mode != "zeros" and any(spans):
            raise ValueError(f"conv must pad with zeros, got padding_mode {conv.padding_mode!r}")
        # Making a layer must not use up the caller's random numbers.
        layer: FracConv2d = nn.utils.skip_init(
            cls,
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,
            conv.stride,
            field=[span + 1 for span in spans] if field is None else field,
            groups=conv.groups,
            bias=conv.bias is not None,
            learn_field=learn_field,
            device=conv.weight.device,
            dtype=conv.weight.dtype,
        )
        layer._reset_field()
        _adopt(layer, conv, conv.weight)
        return layer

    def to_conv(self, *, dilated: bool = False) -> nn.Conv2d:
        """The same function as an `nn.Conv2d`, with the taps folded into a dense kernel.

        With `dilated`, an axis whose taps all lie on pixels becomes a dilation instead.
        """
        field = self.field.clamp(min=1).tolist() if isinstance(self.field, Tensor) else self.field
        axes = list(zip(self.kernel_size, fixed_field(field), strict=True))
        radii = [folded_radius(*axis) for axis in axes]
        gaps = [exact_dilation(*axis) if dilated else None for axis in axes]
        y, x = (None if gap else side for gap, (_, side) in zip(gaps, axes, strict=True))
        pixels = math.prod(
            2 * radius + 1 for gap, radius in zip(gaps, radii, strict=True) if not gap
        )
        if pixels > 2**20:
            raise ValueError(f"field {field} is too wide to fold: a kernel may have 2^20 pixels")
        dense = fold(self.weight.detach(), (y, x))
        conv = nn.Conv2d(
            self.in_channels,
            self.out_channels,
            (dense.shape[2], dense.shape[3]),
            self.stride,
            (radii[0], radii[1]),
            (gaps[0] or 1, gaps[1] or 1),
            groups=self.groups,
            bias=self.bias is not None,
            device="meta",
        )
        _adopt(conv, self, dense)
        return conv

    def extra_repr(self) -> str:
        field = self.initial_field if self.weight.is_meta and self.learn_field else self.field
        sides = field.tolist() if isinstance(field, Tensor) else fixed_field(field)
        text = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        text += f", stride={self.stride}, field=({sides[0]:g}, {sides[1]:g})"
        text += f", groups={self.groups}" if self.groups != 1 else ""
        text += ", bias=False" if self.bias is None else ""
        return text + (", learn_field=True" if self.learn_field else "")


def _adopt(target: FracConv2d | nn.Conv2d, source: FracConv2d | nn.Conv2d, weight: Tensor) -> None:
    """Gives `target` copies of the parameters, frozen or not as they were, and the same mode."""
    target.weight = nn.Parameter(weight.detach().clone(), source.weight.requires_grad)
    if source.bias is not None:
        target.bias = nn.Parameter(source.bias.detach().clone(), source.bias.requires_grad)
    target.train(source.training)


class SimAM(nn.Module):
    """Parameter-free attention. See `simam`.

    `channels` is unused, as in the authors' module: model YAMLs pass it by position.
    """

    def __init__(self, channels: int | None = None, e_lambda: float = 1e-4) -> None:
        super().__init__()
        if channels is not None and not isinstance(channels, numbers.Integral):
            raise TypeError(
                f"channels must be an integer or None, got {channels!r}; "
                f"for lambda, write SimAM(e_lambda={channels!r})"
            )
        self.e_lambda = check_lambda(e_lambda)

    def forward(self, input: Tensor) -> Tensor:
        return simam(input, self.e_lambda)

    def extra_repr(self) -> str:
        return f"e_lambda={self.e_lambda}"
