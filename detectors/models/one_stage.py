"""What the YOLO families share: from a grid of predictions to detections."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, clip_boxes_to_image

import fracconv
from detectors.errors import one_of
from detectors.models.autocast import without_autocast
from detectors.models.detector import Boxes, Detector
from detectors.models.released import add_old_names

add_old_names(__name__)

# Logits of objectness and classes start at a probability of 1%.
PRIOR_LOGIT = -4.59511985013459
MAX_LOG_SIZE = 8
# In scoring, a prediction under the usual threshold must be among this many of its image's best.
# In a barely trained YOLOv3 all of them pass the floor, and NMS would take seconds an image.
FAINT_RANKS = 3000


class OutputConv(nn.Conv2d):
    """A 1 x 1 convolution that ignores autocast: half precision would round the boxes."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)

    def forward(self, input: Tensor) -> Tensor:
        """Returns (N, H, W, out_channels)."""
        with without_autocast(input):
            pixels = input.permute(0, 2, 3, 1).to(self.weight.dtype)
            output = nn.functional.linear(pixels, self.weight.flatten(1), self.bias)
        return output.to(torch.promote_types(output.dtype, torch.float32))


class OneStageDetector(Detector):
    strides: tuple[int, ...]
    nms_iou: float
    limits_faint_detections = False

    def let_fields_learn(self, which: bool | Sequence[str], **parts: str) -> None:
        """In the 3 x 3 layers at stride 1 of all, none or some `parts`: patterns of names."""
        if not isinstance(which, list | tuple):
            one_of("learn_fields, unless a list of parts,", which, (True, False, *parts))
            which = [which] if isinstance(which, str) else list(parts) if which else []
        patterns = [parts[one_of("a part in learn_fields", part, parts)] for part in which]

        def chosen(name: str, conv: nn.Conv2d) -> bool:
            return conv.stride == (1, 1) and any(fnmatchcase(name, one) for one in patterns)

        if patterns:
            fracconv.convert(self, chosen, learn_field=True)

    def levels(self, images: Tensor) -> list[Tensor]:
        """For each stride, (N, branches, H, W, 5 + K): box terms, objectness and class logits."""
        raise NotImplementedError

    def decode(self, terms: Tensor, level: int) -> Tensor:
        """A level's (N, branches, H, W, 4) box terms as x1, y1, x2, y2."""
        raise NotImplementedError

    def all_boxes(self, levels: Sequence[Tensor]) -> Tensor:
        return flatten_levels(
            [self.decode(raw[..., :4], level) for level, raw in enumerate(levels)]
        )

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        levels = self.levels(images)
        return self.all_boxes(levels), flatten_levels([_scores(raw) for raw in levels])

    def prepare_for_scoring(self) -> None:
        super().prepare_for_scoring()
        self.limits_faint_detections = True

    def detect(self, images: Tensor) -> list[Boxes]:
        # predict traces this for ONNX Runtime, where a branch on a tensor would be lost.
        found, (all_boxes, class_scores) = [], self.candidates(images)
        for boxes, scores, labels in zip(all_boxes, *class_scores.max(2), strict=True):
            kept = (scores > self.min_score).nonzero()[:, 0]
            if self.limits_faint_detections and len(kept) > FAINT_RANKS:
                clear = int((scores > Detector.min_score).sum())
                kept = scores.topk(max(clear, FAINT_RANKS)).indices
            kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], self.nms_iou)]
            boxes = clip_boxes_to_image(boxes, images.shape[2:])
            kept = kept[(boxes[kept, 2:] > boxes[kept, :2]).all(1)]
            found.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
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


def flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """(N, A, values), ordered by level, branch, row and column."""
    return torch.cat([level.flatten(1, 3) for level in levels], 1)


def cell_grid(level: Tensor) -> Tensor:
    """(H, W, 2): the column and row of each of a level's cells."""
    rows, columns = (torch.arange(side, device=level.device) for side in level.shape[2:4])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], 2).to(level.dtype)
