"""The arguments of the convolution's registered ops."""

from typing import NamedTuple

from torch import Tensor

from fracconv.checks import check_conv

FIELD = "Tensor? field, float field_h, float field_w"
STRIDE_AND_GROUPS = "int stride_h, int stride_w, int groups"
FORWARD = f"(Tensor input, Tensor weight, Tensor? bias, {FIELD}, {STRIDE_AND_GROUPS}) -> Tensor"
# A gradient that is not needed comes back empty. The field's is always float64.
BACKWARD = (
    f"(Tensor grad_output, Tensor input, Tensor weight, {FIELD}, {STRIDE_AND_GROUPS}, "
    "bool needs_input, bool needs_weight, bool needs_field) -> (Tensor, Tensor, Tensor)"
)


class Settings(NamedTuple):
    """The tensor `field`, if there is one, takes the place of the two numbers."""

    field: Tensor | None
    field_h: float
    field_w: float
    stride_h: int
    stride_w: int
    groups: int

    @property
    def any_field(self) -> Tensor | tuple[float, float]:
        return (self.field_h, self.field_w) if self.field is None else self.field

    @property
    def fixed_field(self) -> tuple[float, float] | None:
        return (self.field_h, self.field_w) if self.field is None else None

    @property
    def stride(self) -> tuple[int, int]:
        return self.stride_h, self.stride_w

    def check(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if input.dim() != 4:
            raise ValueError(f"input must have 4 dimensions, got shape {tuple(input.shape)}")
        check_conv(input, weight, bias, self.any_field, self.stride, self.groups)

    def output_shape(self, input: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
        batch, _, height, width = input.shape
        return (
            batch,
            weight.shape[0],
            (height - 1) // self.stride_h + 1,
            (width - 1) // self.stride_w + 1,
        )
