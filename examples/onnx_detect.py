"""Finds objects with an exported model, and gives the boxes of `fracconv-detect predict`.

    python onnx_detect.py model.onnx picture.jpg

It needs only numpy, OpenCV and ONNX Runtime, so copy it to wherever the model is to run. It takes
8-bit pictures whole: tiles, and the stretch of deeper pictures, are left to you.
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime


class OnnxDetector:
    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        facts = self.session.get_modelmeta().custom_metadata_map
        self.class_names = json.loads(facts["class_names"])
        self.image_size = int(facts["image_size"])
        self.pad_value, self.pad_multiple = int(facts["pad_value"]), int(facts["pad_multiple"])
        self.min_score, self.nms_iou = float(facts["min_score"]), float(facts["nms_iou"])
        self.max_detections = json.loads(facts["max_detections"])

    def __call__(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Boxes as x1, y1, x2, y2 in the picture's pixels, scores and classes. Best first."""
        height, width = rgb.shape[:2]
        size = [max(round(s * self.image_size / max(height, width)), 1) for s in (width, height)]
        method = cv2.INTER_AREA if 2 * size[0] < width else cv2.INTER_LINEAR
        resized = cv2.resize(rgb, size, interpolation=method)
        right, below = (-side % self.pad_multiple for side in size)
        padded = np.pad(resized, [(0, below), (0, right), (0, 0)], constant_values=self.pad_value)
        images = padded.transpose(2, 0, 1)[None].astype(np.float32) / 255

        boxes, class_scores = (part[0] for part in self.session.run(None, {"images": images}))

        scores, labels = class_scores.max(1), class_scores.argmax(1)  # One class a box.
        kept = self.suppress(boxes, scores, labels)[: self.max_detections]
        scale = np.tile([width / size[0], height / size[1]], 2)
        boxes = (boxes * scale).clip(0, [width, height, width, height])
        kept = kept[(boxes[kept, 2:] > boxes[kept, :2]).all(1)]
        return boxes[kept], scores[kept], labels[kept]

    def suppress(self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """NMS: each box, best first, removes the weaker ones of its class that it overlaps."""
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        waiting = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= self.min_score)]
        kept = []
        while len(waiting):
            best, rest = waiting[0], waiting[1:]
            kept.append(best)
            low = np.maximum(boxes[best, :2], boxes[rest, :2])
            shared = (np.minimum(boxes[best, 2:], boxes[rest, 2:]) - low).clip(0).prod(1)
            overlaps = shared > self.nms_iou * (areas[best] + areas[rest] - shared)
            waiting = rest[~overlaps | (labels[rest] != labels[best])]
        return np.array(kept, int)


def main(model: str, picture: str) -> None:
    detector = OnnxDetector(model)
    if (bgr := cv2.imread(picture)) is None:  # It turns the picture upright, as predict does.
        sys.exit(f"cannot read {picture}")
    for box, score, label in zip(*detector(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)), strict=True):
        name, corners = detector.class_names[label], box.round(2).tolist()
        print(json.dumps({"label": name, "score": round(float(score), 6), "box": corners}))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
