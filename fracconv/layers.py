"""The modules: FracConv1d, FracConv2d, FracConv3d and SimAM."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, fx, nn

from fracconv.backends import is_exporting
from fracconv.checks import (
    FieldLike,
    IntPair,
    check_lambda,
    fixed_field,
    integer_sides,
    positive_integer,
)
from fracconv.hosts import teach_fuse_modules, teach_imported_libraries
from fracconv.layout import laid_out_like
from fracconv.learned_field import convolve, field_to_export
from fracconv.ops.simam import simam
from fracconv.standard_form import DILATED, Axis, Channels, packed, single_axes
from fracconv.standard_layers import CONVS, standard_layer
from fracconv.torch_internals import (
    ModuleWithCallbacks,
    overrides_forward,
)
from fracconv.tracing import record_layer

Layer = TypeVar("Layer", bound="FracConv")
# The state dict's key for a fixed field that the model's own code would not build.
FIXED_FIELD = "fixed_field"


class FracConv(ModuleWithCallbacks):
    """A convolution layer whose taps cover a field of any real size. See `frac_conv2d`.

    This is the base of `FracConv1d`, `FracConv2d` and `FracConv3d`.

    Args:
        field: The extent that the taps cover, in pixels; by default the kernel size.
        learn_field: Makes `field` a parameter, with one number for each axis. It needs no clamping,
            and stays in float32 when the module goes to half precision, which would move the taps.

    The other arguments, the initialisation and the state dict's keys are those of `nn.Conv2d`.
    """

    dims: ClassVar[int]
    field: tuple[float, ...] | Tensor
    bias: Tensor | None
    # The extent of the convolution that `convert` swapped for this layer. It is what a new copy of
    # the model has here, so a state dict must say when the field is any other. () if unknown.
    replaced_field: tuple[float, ...] | None = None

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
        if not hasattr(self, "dims"):
            raise TypeError(
                "FracConv is only a base class; use FracConv1d, FracConv2d or FracConv3d"
            )
        self.in_channels = positive_integer("in_channels", in_channels)
        self.out_channels = positive_integer("out_channels", out_channels)
        self.kernel_size = integer_sides("kernel_size", kernel_size, self.dims)
        self.stride = integer_sides("stride", stride, self.dims)
        self.groups = positive_integer("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide in_channels ({in_channels}) and out_channels "
                f"({out_channels}), got {groups}"
            )
        self.initial_field = fixed_field(self.kernel_size if field is None else field, self.dims)

        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        )
        self.field, self.learn_field = self.initial_field, False
        if learn_field:
            self.start_learning_field()
        self.reset_parameters()
        teach_imported_libraries(LAYERS[self.dims], CONVS[self.dims])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        teach_imported_libraries(LAYERS[self.dims], CONVS[self.dims])

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
            nn.init.uniform_(self.bias, -bound, bound)
        if isinstance(self.field, Tensor):
            self.set_field(self.initial_field)

    def forward(self, input: Tensor) -> Tensor:
        if (
            isinstance(input, fx.Proxy)
            and (call := record_layer(self, FracConv, input)) is not None
        ):
            return call
        field = self.field
        if isinstance(field, nn.Parameter) and field.element_size() >= 4 and is_exporting():
            field = field_to_export(field, self.training) or field
        return convolve(input, self.weight, self.bias, field, self.stride, self.groups)

    def current_field(self) -> tuple[float, ...]:
        """The field that acts now, as numbers."""
        field = self.field
        return fixed_field(field.clamp(min=1) if isinstance(field, Tensor) else field, self.dims)

    def set_field(self, field: FieldLike) -> None:
        """Moves the field, whether it is fixed or learned."""
        sides = fixed_field(field, self.dims)
        if isinstance(self.field, Tensor):
            with torch.no_grad():
                self.field.copy_(torch.tensor(sides, dtype=self.field.dtype, device="cpu"))
        else:
            self.field = sides

    def start_learning_field(self) -> None:
        """Makes a fixed field a parameter, or lets a frozen one move again."""
        if not isinstance(self.field, Tensor):
            sides, dtype = self.field, torch.promote_types(self.weight.dtype, torch.float32)
            self.field = nn.Parameter(
                torch.empty(self.dims, dtype=dtype, device=self.weight.device)
            )
            self.set_field(sides)
        self.learn_field = True
        for parameter in self.field_parameters():
            parameter.requires_grad_()

    def stop_learning_field(self) -> None:
        """Fixes a learned field where it is: as numbers, since trainers thaw frozen parameters."""
        if isinstance(self.field, Tensor):
            sides, self.field.grad = self.current_field(), None
            del self.field
            self.field, self.learn_field = sides, False
            self.replaced_field = self.replaced_field or ()

    def field_parameters(self) -> list[nn.Parameter]:
        """`field`, or what a parametrisation computes it from. Empty for a fixed field."""
        return [
            parameter
            for name, parameter in self.named_parameters()
            if name == "field" or name.startswith("parametrizations.field.")
        ]

    def converted(self, tensor: Tensor, result: Tensor) -> Tensor:
        if result.element_size() < 4 and any(
            tensor is field or tensor is field.grad for field in self.field_parameters()
        ):
            return tensor.detach().to(result.device, torch.float32)
        return result

    def more_state(self) -> dict[str, Tensor]:
        built = self.initial_field if self.replaced_field is None else self.replaced_field
        if self.learn_field or isinstance(self.field, Tensor) or self.current_field() == built:
            return {}
        return {FIXED_FIELD: torch.tensor(self.current_field(), dtype=torch.float64, device="cpu")}

    def before_loading(self, state: dict[str, Any], prefix: str) -> None:
        if prefix + FIXED_FIELD in state and self.learn_field:
            state[prefix + "field"] = state.pop(prefix + FIXED_FIELD).to(self.field)
        elif prefix + FIXED_FIELD in state:
            self.set_field(state.pop(prefix + FIXED_FIELD))
        field = state.get(prefix + "field")
        if isinstance(field, Tensor) and field.element_size() < 4:
            state[prefix + "field"] = field.float()  # With assign=True it becomes the parameter.

    def __getattr__(self, name: str) -> Any:
        """Code that reads `padding` or `dilation` gets them only while they describe the layer."""
        if name not in ("padding", "dilation"):
            return super().__getattr__(name)
        sides = self.initial_field if self.weight.is_meta else self.current_field()
        axes = single_axes(self.kernel_size, sides, self.stride)
        if any(axis.form != DILATED for axis in axes):
            raise AttributeError(
                f"a {type(self).__name__} with field {sides} has no {name}, since its taps lie "
                "between pixels. For code that needs an ordinary convolution, such as a fuser, "
                "call fracconv.fold(model, single=True) first"
            )
        return tuple(getattr(axis, name) for axis in axes)

    @classmethod
    def from_conv(
        cls: type[Layer], conv: Any, *, field: FieldLike | None = None, learn_field: bool = False
    ) -> Layer:
        """A layer with a copy of `conv`'s weights: the same function, until the field moves."""
        plain = CONVS[cls.dims]
        if not isinstance(conv, plain):
            raise TypeError(f"conv must be an nn.{plain.__name__}, got {type(conv).__name__}")
        if overrides_forward(conv, plain):
            raise ValueError(
                f"conv must be a plain convolution, but {type(conv).__name__} has its own forward"
            )
        spans = [side - 1 for side in extent_of(conv)]
        centred = tuple(span / 2 for span in spans)
        named = {"same": tuple(span // 2 for span in spans), "valid": (0,) * cls.dims}
        if (
            named[conv.padding] if isinstance(conv.padding, str) else tuple(conv.padding)
        ) != centred:
            raise ValueError(
                f"conv must be centred, which takes padding {centred}, got {conv.padding!r}"
            )
        if conv.padding_mode != "zeros" and any(spans):
            raise ValueError(f"conv must pad with zeros, got padding_mode {conv.padding_mode!r}")
        # On the meta device, since making a layer must not use up the caller's random numbers.
        layer = cls(
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,
            conv.stride,
            field=extent_of(conv) if field is None else field,
            groups=conv.groups,
            bias=conv.bias is not None,
            device="meta",
        )
        layer.weight, layer.bias = _copies(conv, conv.weight)
        if learn_field:
            layer.start_learning_field()
        return layer.train(conv.training)

    def to_conv(self, *, dilated: bool = False) -> Any:
        """The same function as one of torch's convolutions, with the taps folded into its kernel.

        With `dilated`, an axis whose taps all lie on pixels becomes a dilation instead.
        """
        return self.in_form(
            single_axes(self.kernel_size, self.current_field(), self.stride, dilated)
        )

    def in_form(self, axes: Sequence[Axis], record: bool = False) -> nn.Module:
        if math.prod(axis.width for axis in axes) > 2**20:
            raise ValueError(
                f"field {self.current_field()} is too wide to fold into one convolution: "
                "a kernel may have 2^20 pixels"
            )
        weight = self.weight.detach()
        dense = packed(weight, axes)
        dense = laid_out_like(dense, weight) if self.dims == 2 else dense.contiguous()
        channels = Channels(self.in_channels, self.out_channels, self.groups)
        return standard_layer(*_copies(self, dense), axes, channels, record).train(self.training)

    def extra_repr(self) -> str:
        field = getattr(self, "field", None)
        if isinstance(field, Tensor):  # Its values are elsewhere if it is sharded or on "meta".
            here = type(field) in (Tensor, nn.Parameter) and field.shape == (self.dims,)
            field = field.tolist() if here and not field.is_meta else None
        else:
            field = field and self.current_field()
        sides = ", ".join(f"{side:g}" for side in field or self.initial_field)
        text = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        text += f", stride={self.stride}, field=({sides})"
        text += f", groups={self.groups}" if self.groups != 1 else ""
        text += ", bias=False" if self.bias is None else ""
        return text + (", learn_field=True" if self.learn_field else "")


class FracConv1d(FracConv):
    """On (N, C, L). See `FracConv` for the arguments."""

    dims = 1


class FracConv2d(FracConv):
    """On (N, C, H, W). See `FracConv` for the arguments."""

    dims = 2


class FracConv3d(FracConv):
    """On (N, C, D, H, W). See `FracConv` for the arguments."""

    dims = 3


LAYERS: dict[int, type[FracConv]] = {1: FracConv1d, 2: FracConv2d, 3: FracConv3d}
for _dims, _layer in LAYERS.items():
    teach_fuse_modules(_layer, _dims)


def extent_of(conv: Any) -> tuple[int, ...]:
    """The field of one of torch's convolutions."""
    sizes = zip(conv.dilation, conv.kernel_size, strict=True)
    return tuple(gap * (taps - 1) + 1 for gap, taps in sizes)


def _copies(source: Any, weight: Tensor) -> tuple[nn.Parameter, nn.Parameter | None]:
    """Of `weight` and of the bias, frozen or not as the source's were."""
    copy, bias = nn.Parameter(weight.detach().clone(), source.weight.requires_grad), source.bias
    return copy, None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)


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
        if isinstance(input, fx.Proxy) and (call := record_layer(self, SimAM, input)) is not None:
            return call
        return simam(input, self.e_lambda)

    def extra_repr(self) -> str:
        return f"e_lambda={self.e_lambda}"
