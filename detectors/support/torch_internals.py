"""The zoo's only private names of torch. None has a public twin in every release that we support.

tests/zoo/test_step.py and test_pipeline.py check what each is relied on to do.
"""

import torch

# Fails on the device, with a message, so that the host need not wait to be told.
assert_on_device = torch._assert_async

# Each changes a whole list of tensors in one call: on a GPU, in a few kernels if they are dense.
add_each = torch._foreach_add_
copy_each = torch._foreach_copy_
lerp_each = torch._foreach_lerp_
multiply_each = torch._foreach_mul_


def cpu_has_bfloat16() -> bool:
    """torch.cpu.get_capabilities is the public way, but torch 2.10 lacks it."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def forward_hooks(module: torch.nn.Module) -> list[object]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
