"""The label formats.

A reader (coco, voc or yolo) turns files into the `Labels` of annotations.py, with the help of
finding.py and pairing.py. repairs.py then checks those against the images and makes the record.
"""
