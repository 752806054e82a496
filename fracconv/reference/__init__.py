"""The definition of each op, in plain PyTorch that is written to be read."""

from fracconv.reference.assign import dynamic_k_assign
from fracconv.reference.conv import frac_conv2d
from fracconv.reference.simam import simam
from fracconv.reference.task_aligned import task_aligned_assign

__all__ = ["dynamic_k_assign", "frac_conv2d", "simam", "task_aligned_assign"]
