"""Fractional convolution, fused SimAM and label assignment for PyTorch."""

from fracconv import reference
from fracconv.assign_options import DYNAMIC_K_RULES, MAX_TOP_M
from fracconv.backends import backend, use_reference
from fracconv.layers import FracConv2d, SimAM
from fracconv.ops.assign import dynamic_k_assign, task_aligned_assign
from fracconv.ops.conv import frac_conv2d
from fracconv.ops.norm import batch_norm_silu
from fracconv.ops.simam import simam
from fracconv.reference.assign import Assignment
from fracconv.reference.task_aligned import AlignedAssignment
from fracconv.schedule import ConvergenceSchedule
from fracconv.surgery import Conversion, convert, fold, parameter_groups

__version__ = "0.1.0"

__all__ = [
    "DYNAMIC_K_RULES",
    "MAX_TOP_M",
    "AlignedAssignment",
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
    "task_aligned_assign",
    "use_reference",
]
