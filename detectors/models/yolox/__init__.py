"""YOLOX and SAF-YOLOX."""

from detectors.models.released import add_old_names

add_old_names(__name__)
