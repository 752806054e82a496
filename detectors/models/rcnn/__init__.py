"""The Faster R-CNNs."""
