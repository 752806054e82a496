"""Fractional convolution, fused SimAM and dynamic-k label assignment for PyTorch."""

from fracconv import reference
from fracconv.backends import backend, use_reference
from fracconv.layers import FracConv2d, SimAM
from fracconv.ops.assign import dynamic_k_assign
from fracconv.ops.conv import frac_conv2d
from fracconv.ops.norm import batch_norm_silu
from fracconv.ops.simam import simam
from fracconv.reference.assign import Assignment
from fracconv.schedule import ConvergenceSchedule
from fracconv.surgery import Conversion, convert, fold, parameter_groups

__version__ = "0.1.0"

__all__ = [
    "Assignment",
    "ConvergenceSchedule",
    "Conversion",
    "FracConv2d",
    "SimAM",
    "backend",
    "batch_norm_silu",
    "convert",
    "dynamic_k_assign",
    "fold",
    "frac_conv2d",
    "parameter_groups",
    "reference",
    "simam",
    "use_reference",
]
