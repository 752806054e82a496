"""YOLOX (Ge et al., 2021) and SAF-YOLOX (Luo, Li and He, 2024)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from detectors.errors import UserError, integer_in, number_in, one_of
from detectors.models.detector import Boxes, State
from detectors.models.one_stage import (
    MAX_LOG_SIZE,
    OneStageDetector,
    cells,
    corners,
    flattened,
    padded_targets,
    paired_iou,
)
from detectors.models.yolox import fields as fitting
from detectors.models.yolox.backbone import PathAggregation
from detectors.models.yolox.enhancement import Enhancement
from detectors.models.yolox.head import DecoupledHead, FractionalHead
from detectors.support.pickles import read_tensors
from fracconv import ConvergenceSchedule, dynamic_k_assign
from fracconv.checks import MAX_TOP_M, RULES

BASE_WIDTHS = {"nano": 16, "tiny": 24, "s": 32}


class Yolox(OneStageDetector):
    """SAF-YOLOX. With enhance=False, fields=None, prefilter=None and m=10 it is YOLOX.

    Args:
        enhance: Lets the backbone's maps steer the pyramid's.
        spatial: Whether its map of positions is "shared" by the channels, or "per_channel".
        fields: Each level's list of (height, width), one a branch; None for YOLOX's head.
        prefilter: The share of predictions, by confidence, that may become positives. Our
            reading: it is off during warm-up, when confidence is noise.
        m: How many IoUs add up to a box's k, or "dynamic" to follow the validation score.
        rule: The assignment's rule.
        branches, size_limits, min_field: How `fit_options` chooses fields.
    """

    strides = fitting.STRIDES
    nms_iou = 0.65

    def __init__(
        self,
        num_classes: int,
        size: str = "s",
        enhance: bool = True,
        spatial: str = "shared",
        fields: fitting.Fields | None = fitting.DEFAULT_FIELDS,
        prefilter: float | None = 1 / 3,
        m: int | str = "dynamic",
        rule: str = "yolox",
        branches: Sequence[int] | str = fitting.BRANCHES,
        size_limits: Sequence[float] = fitting.SIZE_LIMITS,
        min_field: float = fitting.MIN_FIELD,
    ) -> None:
        super().__init__(num_classes)
        fitting.check_fitting(branches, size_limits, min_field)
        base, separable = BASE_WIDTHS[one_of("size", size, BASE_WIDTHS)], size == "nano"
        self.rule = one_of("rule", rule, RULES)
        self.prefilter = 1.0 if prefilter is None else number_in("prefilter", prefilter, 1e-3, 1)
        if m == "dynamic":
            self.schedule = ConvergenceSchedule()
        else:
            m = integer_in("m, unless 'dynamic',", m, 1, MAX_TOP_M)
            self.schedule = ConvergenceSchedule(m, m, m)
        self.warming_up = self.finishing = False

        per_channel = one_of("spatial", spatial, ("shared", "per_channel")) == "per_channel"
        self.backbone = PathAggregation(base, separable)
        self.enhancements = nn.ModuleList(
            Enhancement(per_channel)
            for _ in self.strides
            if one_of("enhance", enhance, (True, False))
        )
        self.head = (
            DecoupledHead(4 * base, num_classes, separable)
            if fields is None
            else FractionalHead(4 * base, num_classes, fitting.checked_fields(fields))
        )

    def levels(self, images: Tensor) -> list[Tensor]:
        backbone_maps, maps = self.backbone(self.padded(images))
        for level, enhance in enumerate(self.enhancements):
            maps[level] = enhance(backbone_maps[level], maps[level])
        levels: list[Tensor] = self.head(maps)
        return levels

    def decode(self, terms: Tensor, level: int) -> Tensor:
        sizes = terms[..., 2:].clamp(max=MAX_LOG_SIZE).exp()
        return corners(terms[..., :2] + cells(terms), sizes) * self.strides[level]

    def losses(self, images: Tensor, targets: Sequence[Boxes]) -> dict[str, Tensor]:
        levels = self.levels(images)
        raw, boxes = flattened(levels), self.all_boxes(levels)
        grids = [cells(level).expand(1, level.shape[1], -1, -1, -1) for level in levels]
        grid = flattened(grids)[0]
        strides = torch.cat(
            [
                raw.new_full((part.numel() // 2,), stride)
                for part, stride in zip(grids, self.strides, strict=True)
            ]
        )
        true_boxes, true_labels = padded_targets(targets, raw)
        match = dynamic_k_assign(
            boxes,
            raw[..., 5:],
            raw[..., 4],
            (grid + 0.5) * strides[:, None],
            strides,
            true_boxes,
            true_labels,
            rule=self.rule,
            top_m=self.schedule.m,
            keep_fraction=1.0 if self.warming_up else self.prefilter,
        )
        positive = match.gt_index >= 0
        image, cell = positive.nonzero(as_tuple=True)
        owner, chosen = match.gt_index[image, cell], raw[image, cell]
        wanted = true_boxes[image, owner]
        classes = torch.zeros_like(chosen[:, 5:]).scatter_(
            1, true_labels[image, owner, None], match.iou[image, cell, None].to(raw.dtype)
        )
        sums = {
            "box": 5 * (1 - paired_iou(boxes[image, cell], wanted) ** 2).sum(),
            "objectness": cross_entropy(raw[..., 4], positive.to(raw.dtype), reduction="sum"),
            "class": cross_entropy(chosen[:, 5:], classes, reduction="sum"),
        }
        if self.finishing:
            low, high = (wanted / strides[cell, None]).chunk(2, 1)
            terms = torch.cat([(low + high) / 2 - grid[cell], (high - low + 1e-8).log()], 1)
            sums["l1"] = (chosen[:, :4] - terms).abs().sum()
        return {name: total / max(len(cell), 1) for name, total in sums.items()}

    @classmethod
    def fit_options(
        cls, options: Mapping[str, Any], sizes: np.ndarray, image_size: int
    ) -> dict[str, Any]:
        if options["fields"] is None:
            return {}
        choices = (options[name] for name in ("branches", "size_limits", "min_field"))
        return {"fields": fitting.fit_fields(sizes, image_size, *choices)}

    def with_own_class_outputs(self, state: State) -> State:
        return state | {key: own for key, own in self.state_dict().items() if ".cls_pred" in key}

    def read_foreign_weights(self, path: Path) -> State:
        content = read_tensors(path)
        state = content.get("model", content)
        if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
            raise UserError(f"{path} holds no YOLOX weights")
        return dict(state)

    def set_phase(self, warming_up: bool, finishing: bool) -> None:
        self.warming_up, self.finishing = warming_up, finishing

    def after_validation(self, ap50: float) -> dict[str, float]:
        return {"m": self.schedule.step(ap50)}

    def training_state(self) -> dict[str, Any]:
        return self.schedule.state_dict()

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        self.schedule.load_state_dict(state)
