"""YOLOX and SAF-YOLOX."""
