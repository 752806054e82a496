"""The three operators in plain PyTorch: their definition, and the fallback."""

from fracconv.reference.assign import dynamic_k_assign
from fracconv.reference.conv import frac_conv2d
from fracconv.reference.simam import simam

__all__ = ["dynamic_k_assign", "frac_conv2d", "simam"]
