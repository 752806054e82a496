"""Fractional convolution, fused SimAM and label assignment for PyTorch."""

from fracconv import reference
from fracconv.assign_options import DYNAMIC_K_RULES, MAX_TOP_M
from fracconv.backends import backend, use_reference
from fracconv.gpu import ConvRoutes, conv_route, force_gpu_route
from fracconv.layers import FracConv, FracConv1d, FracConv2d, FracConv3d, SimAM
from fracconv.ops.assign import dynamic_k_assign, task_aligned_assign
from fracconv.ops.conv import frac_conv2d
from fracconv.ops.conv_1d_3d import frac_conv1d, frac_conv3d
from fracconv.ops.norm import batch_norm_silu
from fracconv.ops.simam import simam
from fracconv.reference.assign import Assignment
from fracconv.reference.task_aligned import AlignedAssignment
from fracconv.schedule import ConvergenceSchedule
from fracconv.surgery import Conversion, convert, countable, fold, parameter_groups, restore, snap

__version__ = "0.1.0"

__all__ = [
    "DYNAMIC_K_RULES",
    "MAX_TOP_M",
    "AlignedAssignment",
    "Assignment",
    "ConvRoutes",
    "ConvergenceSchedule",
    "Conversion",
    "FracConv",
    "FracConv1d",
    "FracConv2d",
    "FracConv3d",
    "SimAM",
    "backend",
    "batch_norm_silu",
    "conv_route",
    "convert",
    "countable",
    "dynamic_k_assign",
    "fold",
    "force_gpu_route",
    "frac_conv1d",
    "frac_conv2d",
    "frac_conv3d",
    "parameter_groups",
    "reference",
    "restore",
    "simam",
    "snap",
    "task_aligned_assign",
    "use_reference",
]
