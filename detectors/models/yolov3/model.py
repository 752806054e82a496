"""YOLOv3 (Redmon and Farhadi, 2018) and YOLOv3-SPP, with MS-YOLOv3's and SimAM's additions."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detectors.errors import UserError, integer_in, number_in, one_of
from detectors.models.autocast import upsample_in_own_dtype
from detectors.models.boxes import pad_targets, to_corners
from detectors.models.clustering import count_distinct, evolve, k_means, sort_by_area
from detectors.models.detector import Boxes, State
from detectors.models.one_stage import MAX_LOG_SIZE, OneStageDetector, cell_grid
from detectors.models.yolov3.darknet import ANCHORS_PER_LEVEL, Darknet53, NeckLevel
from detectors.models.yolov3.dca import DcaFusion, cell_labels
from detectors.models.yolov3.losses import darknet_losses, pair_with_anchors, ultralytics_losses
from detectors.models.yolov3.weights import read_darknet
from fracconv import SimAM

_COCO = [(10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119)]
_COCO += [(116, 90), (156, 198), (373, 326)]
# Our choice: MS-YOLOv3's twelve are not published.
DEFAULT_ANCHORS = {
    3: _COCO,
    4: sort_by_area(np.array([*_COCO, (5, 7), (8, 15), (17, 12)])).tolist(),
}


class Yolov3(OneStageDetector):
    """YOLOv3. Its options add the parts of YOLOv3-SPP, MS-YOLOv3 and the SimAM paper's model.

    Args:
        width: Multiplies every layer's channels.
        spp: Adds spatial pyramid pooling at stride 32.
        scales: 3, or 4 with a level at stride 4.
        fusion: How an upsampled map joins the backbone's: "concat" or "dca".
        loss: "darknet" or "ultralytics", which also sets the NMS threshold.
        box_loss: "mse" or "giou".
        simam: Where SimAM goes: "spp", "upsample", "heads" or None.
        dilate: Which convolutions get `dilation_rate`: "stem", "spp", "heads" or None.
        anchors: Three (width, height) for each level, finest first.
        generations: Of genetic mutation, after k-means, in `fit_options`.
        learn_fields: True, or some of "backbone" (from stride 8 on), "neck" and "head".
    """

    anchors: Tensor

    def __init__(
        self,
        num_classes: int,
        width: float = 1.0,
        spp: bool = False,
        scales: int = 3,
        upsample: str = "nearest",
        fusion: str = "concat",
        loss: str = "darknet",
        box_loss: str = "mse",
        simam: str | None = None,
        dilate: str | None = None,
        dilation_rate: float = 2.0,
        anchors: Sequence[Sequence[float]] | None = None,
        generations: int = 0,
        learn_fields: bool | Sequence[str] = False,
    ) -> None:
        super().__init__(num_classes)
        base = round(32 * number_in("width", width, 1 / 32, 4))
        self.strides = (4, 8, 16, 32)[-one_of("scales", scales, (3, 4)) :]
        self.loss = one_of("loss", loss, ("darknet", "ultralytics"))
        self.box_loss = one_of("box_loss", box_loss, ("mse", "giou"))
        self.nms_iou = 0.45 if loss == "darknet" else 0.6
        at_spp = ("spp",) if one_of("spp", spp, (True, False)) else ()
        one_of("simam", simam, (*at_spp, "upsample", "heads", None))
        one_of("dilate", dilate, ("stem", *at_spp, "heads", None))
        one_of("fusion", fusion, ("concat", "dca"))
        integer_in("generations", generations, 0)
        rates = {dilate: number_in("dilation_rate", dilation_rate, 0.5, 32)}
        self.register_buffer("anchors", _parse_anchors(anchors, scales), persistent=False)

        self.backbone = Darknet53(base, rates.get("stem", 1))
        widths = [16 * base >> level for level in range(scales)]
        self.neck = nn.ModuleList(
            NeckLevel(
                3 * channels if level else 2 * channels,
                channels,
                num_classes,
                spp and level == 0,
                level < scales - 1,
                simam,
                rates,
            )
            for level, channels in enumerate(widths)
        )
        self.upsample = nn.Sequential(
            nn.Upsample(scale_factor=2, mode=one_of("upsample", upsample, ("nearest", "bilinear"))),
            SimAM() if simam == "upsample" else nn.Identity(),
        )
        self.fusions = nn.ModuleList(
            DcaFusion(2 * channels, channels, num_classes)
            for channels in widths[1:]
            if fusion == "dca"
        )
        self.let_fields_learn(
            learn_fields, backbone="backbone.stages.[234].*", neck="neck.?.e*", head="neck.?.head.*"
        )

    def levels(self, images: Tensor, truth: tuple[Tensor, Tensor] | None = None) -> list[Tensor]:
        maps = self.backbone(self.pad_to_stride(images))
        raw, coarser = self.neck[0](maps[0])
        levels, nearest = [raw], self.upsample[0].mode == "nearest"
        for index, neck in enumerate(self.neck[1:]):
            finer, upsampled = (
                maps[index + 1],
                upsample_in_own_dtype(self.upsample, coarser, nearest),
            )
            if self.fusions:
                stride = self.strides[-2 - index]
                labels = truth and cell_labels(*truth, finer.shape[2:], stride, self.num_classes)
                joined = self.fusions[index](finer, upsampled, labels)
            else:
                joined = torch.cat([upsampled, finer], 1)
            raw, coarser = neck(joined)
            levels.insert(0, raw)
        return levels

    def decode(self, terms: Tensor, level: int) -> Tensor:
        centres = (terms[..., :2].sigmoid() + cell_grid(terms)) * self.strides[level]
        anchors = self.anchors.view(-1, ANCHORS_PER_LEVEL, 1, 1, 2)[level]
        return to_corners(centres, anchors * terms[..., 2:].clamp(max=MAX_LOG_SIZE).exp())

    def losses(self, images: Tensor, targets: Sequence[Boxes]) -> dict[str, Tensor]:
        boxes, labels = pad_targets(targets, self.anchors)
        levels = self.levels(images, (boxes, labels))
        decoded, darknet = self.all_boxes(levels), self.loss == "darknet"
        min_iou = 1 if darknet else 0.2
        pairs = pair_with_anchors(levels, self.strides, self.anchors, boxes, labels, min_iou)
        if darknet:
            image_area = images.shape[2] * images.shape[3]
            return darknet_losses(levels, decoded, pairs, image_area, self.box_loss)
        return ultralytics_losses(levels, decoded, pairs, self.box_loss)

    @classmethod
    def fit_options(
        cls, options: Mapping[str, Any], sizes: np.ndarray, image_size: int
    ) -> dict[str, Any]:
        count = ANCHORS_PER_LEVEL * one_of("scales", options["scales"], (3, 4))
        if count_distinct(sizes) < count:
            message = f"Keeping the default anchors: there are fewer than {count} box sizes."
            warnings.warn(message, stacklevel=2)
            return {}
        generations = integer_in("generations", options["generations"], 0)
        return {"anchors": evolve(sizes, k_means(sizes, count), generations).round(2).tolist()}

    def with_own_class_outputs(self, state: State) -> State:
        """Box terms, objectness and classes share a convolution, so only rows are replaced."""
        state = dict(state)
        for key, own in self.state_dict().items():
            if ".output." in key and key in state and state[key].shape[1:] == own.shape[1:]:
                ours, theirs = (t.unflatten(0, (ANCHORS_PER_LEVEL, -1)) for t in (own, state[key]))
                state[key] = torch.cat([theirs[:, :5], ours[:, 5:]], 1).flatten(0, 1)
        return state

    @classmethod
    def read_foreign_weights(cls, path: Path) -> State:
        with torch.device("meta"):
            plain, with_spp = Yolov3(80), Yolov3(80, spp=True)
        layouts = {
            "darknet53.conv.74": nn.ModuleDict({"backbone": plain.backbone}),
            "yolov3.weights": plain,
            "yolov3-spp.weights": with_spp,
        }
        return read_darknet(path, layouts)


def _parse_anchors(anchors: Any, scales: int) -> Tensor:
    count = ANCHORS_PER_LEVEL * scales
    try:
        values = np.array(DEFAULT_ANCHORS[scales] if anchors is None else anchors, np.float32)
        values = values.reshape(count, 2)
    except (TypeError, ValueError):
        values = np.zeros(1, np.float32)
    if not (np.isfinite(values) & (values > 0)).all():
        raise UserError(f"anchors must be {count} positive (width, height) pairs; got {anchors!r}")
    return torch.tensor(values)
