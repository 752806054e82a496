"""YOLOv3, YOLOv3-SPP and the two papers that build on them."""
