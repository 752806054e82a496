"""Our layers as rows of a model YAML."""

import ast
import functools
from typing import Any, NamedTuple

from torch import nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import Conv

from fracconv.layers import FracConv2d, SimAM

BARE, BLOCK = "FracConv2d", "FracConvBlock"


class Row(NamedTuple):
    """The arguments of either kind of row, in order."""

    channels: int
    kernel_size: Any = 3
    stride: Any = 1
    field: Any = None
    learn_field: bool = False
    groups: int = 1


def register() -> None:
    """Ultralytics looks a row's name up in `tasks`, but scales channels for its own classes only.

    So our convolutions pass through its parser as `Conv` rows, and are put in afterwards.
    """
    vars(tasks).setdefault("SimAM", SimAM)
    original = tasks.parse_model

    @functools.wraps(original)
    def parse_model(d: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        rows, ours = [*d["backbone"], *d["head"]], {}
        for index, (source, repeats, name, values) in enumerate(rows):
            if name in (BARE, BLOCK):
                ours[index] = name, _read(index, name, values)
                rows[index] = [source, repeats, "Conv", [values[0]]]
        split = len(d["backbone"])
        layers, saved = original(
            {**d, "backbone": rows[:split], "head": rows[split:]}, *arguments, **options
        )
        for index, (name, row) in ours.items():
            try:
                layers[index] = _built(layers[index], name, row)
            except (TypeError, ValueError) as error:
                raise type(error)(f"row {index} of the model, {name}: {error}") from None
        return layers, saved

    tasks.parse_model = parse_model


def _read(index: int, name: str, values: list[Any]) -> Row:
    try:
        # YAML leaves Python's None as text.
        return Row(*(ast.literal_eval(one) if isinstance(one, str) else one for one in values))
    except (SyntaxError, TypeError, ValueError):
        raise ValueError(
            f"row {index} of the model, {name}, takes [{', '.join(Row._fields)}], of which all but "
            f"the first may be left out; got {values}"
        ) from None


def _built(stand_in: Any, name: str, row: Row) -> nn.Module:
    """`stand_in` is a `Conv` of the right channels, or for a repeated row a sequence of them."""
    blocks, inputs = [stand_in] if isinstance(stand_in, Conv) else list(stand_in), None
    for block in blocks:
        outputs = block.conv.out_channels
        block.conv = FracConv2d(
            inputs or block.conv.in_channels,
            outputs,
            row.kernel_size,
            row.stride,
            field=row.field,
            groups=row.groups,
            bias=name == BARE,
            learn_field=row.learn_field,
        )
        block.conv.in_model_yaml, inputs = True, outputs
    layers = [block if name == BLOCK else block.conv for block in blocks]
    built: Any = layers[0] if len(layers) == 1 else nn.Sequential(*layers)
    # What Ultralytics notes on each row: its index, its inputs, its name and its size.
    built.i, built.f, built.type = stand_in.i, stand_in.f, name
    built.np = sum(parameter.numel() for parameter in built.parameters())
    return built  # type: ignore[no-any-return]
