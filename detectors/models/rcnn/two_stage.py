"""What the Faster R-CNNs share: torchvision's proposal network and RoI heads, under our interface.

The parts keep torchvision's names, so its state dicts load. Its transform is left out: pictures
arrive letterboxed, and it would resize them again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import clip_boxes_to_image

from detectors.errors import UserError, first_line, integer_in, number_in
from detectors.models.autocast import without_autocast
from detectors.models.detector import Boxes, Detector, State
from detectors.models.rcnn.pooling import RegionPool

ASPECT_RATIOS = (0.5, 1.0, 2.0)
# A region's scores add up to 1, so no more classes than this can reach 0.05.
CLASSES_A_REGION = 20


class _Anchors(AnchorGenerator):  # type: ignore[misc]
    def __init__(self, sizes: Sequence[Sequence[float]], origin: float) -> None:
        super().__init__(sizes, [ASPECT_RATIOS] * len(sizes))
        self.origin = origin

    def grid_anchors(self, *arguments: Any) -> list[Tensor]:
        return [level + self.origin for level in super().grid_anchors(*arguments)]


class _FloatRpnHead(RPNHead):  # type: ignore[misc]
    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], ...]:
        return tuple([level.float() for level in part] for part in super().forward(maps))


class _FloatPredictor(FastRCNNPredictor):  # type: ignore[misc]
    def forward(self, features: Tensor) -> Any:
        with without_autocast(features):
            return super().forward(features.float())


class TwoStageDetector(Detector):
    """
    Args:
        backbone: Gives a dict of maps with `out_channels` channels, named "0", "1" and so on.
        anchor_sizes: For each map.
        rois: How many regions of an image a training step samples.
        proposals: How many regions of an image inference classifies.
        origin: Where in the picture a map's first cell has its centre, along both axes.
    """

    mean: Tensor
    deviation: Tensor
    # As in torchvision, whose softmax scores are not those of the one-stage models.
    min_score = 0.05

    def __init__(
        self,
        num_classes: int,
        backbone: nn.Module,
        anchor_sizes: Sequence[Sequence[float]],
        rois: int,
        proposals: int,
        origin: float = 0.0,
    ) -> None:
        super().__init__(num_classes)
        anchors = _Anchors(anchor_sizes, origin)
        network = FasterRCNN(
            backbone,
            rpn_anchor_generator=anchors,
            rpn_head=_FloatRpnHead(backbone.out_channels, anchors.num_anchors_per_location()[0]),
            rpn_pre_nms_top_n_test=max(integer_in("proposals", proposals, 1), 1000),
            rpn_post_nms_top_n_test=proposals,
            box_roi_pool=RegionPool(len(anchor_sizes), origin),
            box_predictor=_FloatPredictor(1024, num_classes + 1),
            box_batch_size_per_image=integer_in("rois", rois, 4),
            box_detections_per_img=proposals,
        )
        self.backbone, self.rpn, self.roi_heads = backbone, network.rpn, network.roi_heads
        transform = network.transform
        for name, values in (("mean", transform.image_mean), ("deviation", transform.image_std)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def _propose(
        self, images: Tensor, targets: list[Boxes] | None = None
    ) -> tuple[dict[str, Tensor], list[Tensor], list[Any], dict[str, Tensor]]:
        inputs = (self.pad_to_stride(images) - self.mean) / self.deviation
        maps = self.backbone(inputs.contiguous(memory_format=torch.channels_last))
        # Anchors take the maps' dtype, and half precision cannot hold a box.
        maps = {name: features.float() for name, features in maps.items()}
        sizes = [inputs.shape[2:]] * len(images)
        proposals, losses = self.rpn(ImageList(inputs, sizes), maps, targets)
        return maps, proposals, sizes, losses

    def losses(self, images: Tensor, targets: Sequence[Boxes]) -> dict[str, Tensor]:
        shifted = []
        for target in targets:
            boxes = target["boxes"].reshape(-1, 4).float()
            sound = (boxes[:, 2:] > boxes[:, :2]).all(1)
            # torchvision keeps label 0 for the background.
            shifted.append({"boxes": boxes[sound], "labels": target["labels"].long()[sound] + 1})
        maps, proposals, sizes, proposal_losses = self._propose(images, shifted)
        losses = self.roi_heads(maps, proposals, sizes, shifted)[1] | proposal_losses
        return {name.removeprefix("loss_"): loss for name, loss in losses.items()}

    def detect(self, images: Tensor) -> list[Boxes]:
        self.roi_heads.score_thresh = self.min_score
        found = []
        for one in self.roi_heads(*self._propose(images)[:3])[0]:
            boxes = clip_boxes_to_image(one["boxes"], images.shape[2:])
            inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
            scores, labels = one["scores"][inside], one["labels"][inside] - 1
            found.append({"boxes": boxes[inside], "scores": scores, "labels": labels})
        return found

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For one image. A region has a row for each of its best classes, 0 for the others."""
        heads, (maps, proposals, sizes, _) = self.roi_heads, self._propose(images)
        pooled = heads.box_roi_pool(maps, proposals, sizes)
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        scores, boxes = (
            logits.softmax(1)[:, 1:],
            heads.box_coder.decode_single(deltas, proposals[0]),
        )
        # In the order of the classes, so that a near tie does not swap two rows.
        best = scores.topk(min(self.num_classes, CLASSES_A_REGION)).indices.sort().values[..., None]
        boxes = boxes.reshape(-1, self.num_classes + 1, 4).gather(1, best.expand(-1, -1, 4) + 1)
        scores = scores[:, None] * (best == torch.arange(self.num_classes, device=best.device))
        return clip_boxes_to_image(boxes, sizes[0]).flatten(0, 1)[None], scores.flatten(0, 1)[None]

    def with_own_class_outputs(self, state: State) -> State:
        return state | {k: own for k, own in self.state_dict().items() if ".box_predictor." in k}


def parse_anchor_sizes(sizes: Any, count: int | None = None) -> list[float]:
    if not isinstance(sizes, list | tuple) or not sizes or len(sizes) != (count or len(sizes)):
        raise UserError(f"anchor_sizes must be a list of {count or 'some'} sides; got {sizes!r}")
    return [number_in("an anchor size", size, 1) for size in sizes]


def download_network(name: str, **arguments: Any) -> nn.Module:
    import timm  # Slow, and only the R-CNNs need it.

    try:
        with torch.random.fork_rng(devices=[]):
            model: nn.Module = timm.create_model(name, pretrained=True, **arguments)
    except Exception as error:  # The hub's client has errors of its own, and its HTTP library's.
        raise UserError(
            f"could not download the backbone timm/{name} ({first_line(error)}). Check the "
            "connection, or pass --weights FILE, or --weights none to train from scratch"
        ) from error
    return model
