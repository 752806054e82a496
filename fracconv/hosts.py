"""What other libraries' fusers and FLOP counters must be told of our convolutions."""

import functools
import importlib
import importlib.util
import inspect
import re
import sys
from types import CodeType
from typing import Any

from torch import nn

from fracconv.integrations.ultralytics_warning import watch_training
from fracconv.torch_internals import register_fuser

_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
_FUSING_NAME = re.compile(r"(^|_)(fuse|reparam|deploy|merge|equivalent)")


@functools.cache
def fusing_method(block: Any) -> str | None:
    """A method with which `block` seems to merge its layers' weights, as RepVGG's blocks do.

    Such code takes `.weight` for the whole of a convolution, so it would drop a field unnoticed.
    Blocks share no base class, but they do name these methods alike.
    """
    for name in filter(_FUSING_NAME.search, reversed(dir(block))):
        if _reads_weight(getattr(block, name), helpers_too=True):
            return f"{block.__name__}.{name}"
    return None


def _reads_weight(function: Any, helpers_too: bool = False) -> bool:
    """Helpers count if they are in its own file. A library's shared one only folds in a norm."""
    function = inspect.unwrap(function)
    if not hasattr(function, "__code__"):
        return False
    names = _names_in(function.__code__)
    helpers = (function.__globals__.get(name) for name in filter(_FUSING_NAME.search, names))
    own = (one for one in helpers if getattr(one, "__module__", None) == function.__module__)
    return "weight" in names or (helpers_too and any(map(_reads_weight, own)))


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def teach_fuse_modules(layer: type[nn.Module], dims: int) -> None:
    """torch.ao.quantization.fuse_modules goes by a layer's exact class."""
    for kinds in (_NORMS[dims],), (_NORMS[dims], nn.ReLU), (nn.ReLU,):
        register_fuser((layer, *kinds), _fuse_modules)


def _fuse_modules(for_training: bool, layer: Any, *rest: Any) -> nn.Module:
    if for_training:
        raise ValueError("for quantisation-aware training, call fracconv.fold(model, single=True)")
    if not isinstance(rest[0], nn.ReLU):
        layer, rest = nn.utils.fuse_conv_bn_eval(layer, rest[0]), rest[1:]
    return nn.Sequential(layer, *rest).train(layer.training) if rest else layer


def teach_imported_libraries(layer: Any, plain: type[nn.Module]) -> None:
    """Called as a layer is made or unpickled, by when the library that it is for is imported."""
    # Ultralytics imports thop only as it starts to count.
    if "thop" in sys.modules or ("ultralytics" in sys.modules and importlib.util.find_spec("thop")):
        rules = importlib.import_module("thop.profile").register_hooks
        rules.setdefault(layer, rules[plain])
    if (engine := sys.modules.get("ultralytics.engine.model")) and plain is nn.Conv2d:
        watch_training(engine, layer)
    if yolox := sys.modules.get("yolox.utils.model_utils"):
        _teach_yolox(yolox)


@functools.cache
def _teach_yolox(module: Any) -> None:
    """Its `fuse_model` builds a new Conv2d from each layer's sizes, with no place for a field."""
    original = module.fuse_conv_and_bn

    @functools.wraps(original)
    def fuse_conv_and_bn(conv: Any, bn: Any) -> Any:
        if isinstance(conv, nn.Conv2d) and conv.dilation == (1, 1):
            return original(conv, bn)
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, conv.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
        )
        return conv.requires_grad_(False)

    module.fuse_conv_and_bn = fuse_conv_and_bn
