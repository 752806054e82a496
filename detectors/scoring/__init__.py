"""How good a model's detections are."""
