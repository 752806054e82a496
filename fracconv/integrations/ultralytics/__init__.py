"""Ultralytics with fracconv's assigners and layers. See docs/ultralytics.md.

Importing this lets model YAMLs name `SimAM`, `FracConv2d` and `FracConvBlock`.
"""

from fracconv.integrations.ultralytics import rows
from fracconv.integrations.ultralytics.assigners import (
    RotatedTaskAlignedAssigner,
    TaskAlignedAssigner,
    fast_assigners,
)
from fracconv.integrations.ultralytics.training import YOLO, adapt_trainer

rows.register()

__all__ = [
    "YOLO",
    "RotatedTaskAlignedAssigner",
    "TaskAlignedAssigner",
    "adapt_trainer",
    "fast_assigners",
]
