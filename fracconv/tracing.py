"""torch.fx cannot see into our argument checks, so it records our calls whole."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, fx, nn

from fracconv.torch_internals import has_hooks


def record_call(
    function: Callable[..., Any], input: fx.Proxy, *rest: Any, **options: Any
) -> Tensor:
    return cast(
        Tensor, input.tracer.create_proxy("call_function", function, (input, *rest), options)
    )


def record_layer(layer: nn.Module, kind: type[nn.Module], input: fx.Proxy) -> Tensor | None:
    """Keeps `layer` a layer of the traced model, as torch's own stay. None if it cannot.

    Hooks and a subclass's `forward` are being traced already, and would run twice.
    """
    tracer = input.tracer
    if not isinstance(tracer, fx.Tracer) or tracer.root is layer:
        return None
    if has_hooks(layer) or type(layer).forward is not kind.forward:
        return None
    return cast(
        Tensor, tracer.create_proxy("call_module", tracer.path_of_module(layer), (input,), {})
    )
