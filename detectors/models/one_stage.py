"""What the YOLO families share: from a grid of predictions to detections."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, clip_boxes_to_image

from detectors.models.detector import Boxes, Detector

# Logits of objectness and classes start at a probability of 1%.
PRIOR_LOGIT = -4.59511985013459
MAX_LOG_SIZE = 8


class OutputConv(nn.Conv2d):
    """A 1 x 1 convolution that ignores autocast: half precision would round the boxes."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)

    def forward(self, input: Tensor) -> Tensor:
        """Returns (N, H, W, out_channels)."""
        with torch.autocast(input.device.type, enabled=False):
            pixels = input.permute(0, 2, 3, 1).to(self.weight.dtype)
            output = nn.functional.linear(pixels, self.weight.flatten(1), self.bias)
        return output.to(torch.promote_types(output.dtype, torch.float32))


class OneStageDetector(Detector):
    strides: tuple[int, ...]
    nms_iou: float

    def levels(self, images: Tensor) -> list[Tensor]:
        """For each stride, (N, branches, H, W, 5 + K): box terms, objectness and class logits."""
        raise NotImplementedError

    def decode(self, terms: Tensor, level: int) -> Tensor:
        """A level's (N, branches, H, W, 4) box terms as x1, y1, x2, y2."""
        raise NotImplementedError

    def all_boxes(self, levels: Sequence[Tensor]) -> Tensor:
        return flattened([self.decode(raw[..., :4], level) for level, raw in enumerate(levels)])

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        levels = self.levels(images)
        return self.all_boxes(levels), flattened([_scores(raw) for raw in levels])

    def detect(self, images: Tensor) -> list[Boxes]:
        found = []
        for boxes, class_scores in zip(*self.candidates(images), strict=True):
            scores, labels = class_scores.max(1)
            kept = (scores > self.min_score).nonzero()[:, 0]
            kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], self.nms_iou)]
            boxes = clip_boxes_to_image(boxes[kept], images.shape[2:])
            inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
            kept = kept[inside]
            found.append({"boxes": boxes[inside], "scores": scores[kept], "labels": labels[kept]})
        return found

    def score_map(self, images: Tensor) -> Tensor:
        """(N, H, W): the best score of any level, branch and class at each pixel."""
        maps = [
            nn.functional.interpolate(
                _scores(raw).amax((1, 4))[:, None], scale_factor=stride, mode="bilinear"
            )
            for raw, stride in zip(self.levels(images), self.strides, strict=True)
        ]
        return torch.cat(maps, 1).amax(1)[:, : images.shape[2], : images.shape[3]]


def _scores(raw: Tensor) -> Tensor:
    return raw[..., 4:5].sigmoid() * raw[..., 5:].sigmoid()


def flattened(levels: Sequence[Tensor]) -> Tensor:
    """(N, A, values), ordered by level, branch, row and column."""
    return torch.cat([level.flatten(1, 3) for level in levels], 1)


def cells(level: Tensor) -> Tensor:
    """(H, W, 2): the column and row of each of a level's cells."""
    rows, columns = (torch.arange(side, device=level.device) for side in level.shape[2:4])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], 2).to(level.dtype)


def corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of boxes (..., 4) that broadcast against each other."""
    low = torch.maximum(first[..., :2], second[..., :2])
    sides = (torch.minimum(first[..., 2:], second[..., 2:]) - low).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / (area(first) + area(second) - shared + 1e-16)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def padded_targets(targets: Sequence[Boxes], like: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes (N, G, 4) and labels (N, G), where label -1 marks padding."""
    boxes = [target["boxes"].reshape(-1, 4).to(like) for target in targets]
    labels = [target["labels"].to(like.device, torch.int64) for target in targets]
    return (
        nn.utils.rnn.pad_sequence(boxes, batch_first=True),
        nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-1),
    )


def in_parts(boxes: int, values_per_box: int) -> list[slice]:
    """Slices of the boxes that bound a table of boxes by cells, however crowded the image."""
    step = max(2**23 // max(values_per_box, 1), 1)
    return [slice(start, start + step) for start in range(0, boxes, step)]
