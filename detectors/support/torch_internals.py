"""The zoo's only names of torch's that begin with an underscore. None has a public twin.

torch documents them all, and tests/zoo/test_step.py checks what each is relied on to do.
"""

import torch

# Fails on the device, with a message, so that the host need not wait to be told.
assert_on_device = torch._assert_async

# Each changes a whole list of tensors in one call: on a GPU, in a few kernels if they are dense.
add_each = torch._foreach_add_
copy_each = torch._foreach_copy_
lerp_each = torch._foreach_lerp_
multiply_each = torch._foreach_mul_
