"""Putting our layers into someone else's network, training them there, and taking them out."""

from fracconv.surgery.conversion import Conversion, convert
from fracconv.surgery.deployment import countable, fold
from fracconv.surgery.fields import parameter_groups, snap
from fracconv.surgery.restoring import restore

__all__ = ["Conversion", "convert", "countable", "fold", "parameter_groups", "restore", "snap"]
