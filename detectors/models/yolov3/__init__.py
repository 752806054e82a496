"""YOLOv3, YOLOv3-SPP and the two papers that build on them."""

from detectors.models.released import add_old_names

add_old_names(__name__)
