"""YOLOX (Ge et al., 2021) and SAF-YOLOX (Luo, Li and He, 2024)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detectors.errors import integer_in, number_in, one_of
from detectors.models.boxes import pad_targets, to_corners
from detectors.models.detector import Boxes, State
from detectors.models.one_stage import MAX_LOG_SIZE, OneStageDetector, cell_grid, flatten_levels
from detectors.models.yolox import fields as fitting
from detectors.models.yolox import official
from detectors.models.yolox.backbone import PathAggregation
from detectors.models.yolox.enhancement import Enhancement, ResidualEnhancement
from detectors.models.yolox.head import DecoupledHead, FractionalHead, ResidualHead
from detectors.models.yolox.losses import Predictions, yolox_losses
from fracconv import DYNAMIC_K_RULES, MAX_TOP_M, ConvergenceSchedule, dynamic_k_assign

BASE_WIDTHS = {"nano": 16, "tiny": 24, "s": 32}


class Yolox(OneStageDetector):
    """YOLOX. `enhance`, `fields`, `prefilter` and `m` each add a part of SAF-YOLOX.

    Args:
        enhance: Lets the backbone's maps steer the pyramid's.
        spatial: Whether its map of positions is "shared" by the channels, or "per_channel".
        fields: Each level's list of (height, width), one a branch; None for YOLOX's head.
        prefilter: The share of predictions, by confidence, that may become positives. Our
            reading: it is off during warm-up, when confidence is noise.
        m: How many IoUs add up to a box's k, or "dynamic" to follow the validation score.
        rule: The assignment's rule.
        branches, size_limits, min_field: How `fit_options` chooses fields.
        residual: The enhancement and the branches add to YOLOX, and start by adding nothing.
        learn_fields: True, or some of "backbone" (from stride 8 on), "neck" and "head".
        summed: A level's branches add up to one prediction, in place of one each.
        frozen: The backbone's stem and its stage at stride 4 do not learn.
    """

    strides = fitting.STRIDES
    nms_iou = 0.65
    paper_parts = ("enhancements.", "head.branches.")

    def __init__(
        self,
        num_classes: int,
        size: str = "s",
        enhance: bool = False,
        spatial: str = "shared",
        fields: fitting.Fields | None = None,
        prefilter: float | None = None,
        m: int | str = 10,
        rule: str = "yolox",
        branches: Sequence[int] | str = fitting.BRANCHES,
        size_limits: Sequence[float] = fitting.SIZE_LIMITS,
        min_field: float = fitting.MIN_FIELD,
        residual: bool = False,
        learn_fields: bool | Sequence[str] = False,
        summed: bool = False,
        frozen: bool = False,
    ) -> None:
        super().__init__(num_classes)
        fitting.check_fitting(branches, size_limits, min_field)
        base, separable = BASE_WIDTHS[one_of("size", size, BASE_WIDTHS)], size == "nano"
        self.rule = one_of("rule", rule, DYNAMIC_K_RULES)
        self.prefilter = 1.0 if prefilter is None else number_in("prefilter", prefilter, 1e-3, 1)
        if m == "dynamic":
            self.schedule = ConvergenceSchedule()
        else:
            m = integer_in("m, unless 'dynamic',", m, 1, MAX_TOP_M)
            self.schedule = ConvergenceSchedule(m, m, m)
        self.warming_up = self.finishing = False

        per_channel = one_of("spatial", spatial, ("shared", "per_channel")) == "per_channel"
        one_of("residual", residual, (True, False))
        one_of("summed", summed, (True, False))
        self.backbone = PathAggregation(base, separable)
        if one_of("frozen", frozen, (True, False)):
            self.backbone.backbone.stem.requires_grad_(False)
            self.backbone.backbone.dark2.requires_grad_(False)
        self.enhancements = nn.ModuleList(
            (ResidualEnhancement if residual else Enhancement)(per_channel)
            for _ in self.strides
            if one_of("enhance", enhance, (True, False))
        )
        self.head: nn.Module
        if fields is None:
            self.head = DecoupledHead(4 * base, num_classes, separable)
        elif residual:
            self.head = ResidualHead(
                4 * base, num_classes, separable, fitting.parse_fields(fields), summed
            )
        else:
            self.head = FractionalHead(4 * base, num_classes, fitting.parse_fields(fields), summed)
        self.let_fields_learn(
            learn_fields, backbone="*.dark[345].*", neck="backbone.C3_*", head="head.*"
        )

    def levels(self, images: Tensor) -> list[Tensor]:
        backbone_maps, maps = self.backbone(self.pad_to_stride(images))
        for level, enhance in enumerate(self.enhancements):
            maps[level] = enhance(backbone_maps[level], maps[level])
        levels: list[Tensor] = self.head(maps)
        return levels

    def decode(self, terms: Tensor, level: int) -> Tensor:
        sizes = terms[..., 2:].clamp(max=MAX_LOG_SIZE).exp()
        return to_corners(terms[..., :2] + cell_grid(terms), sizes) * self.strides[level]

    def losses(self, images: Tensor, targets: Sequence[Boxes]) -> dict[str, Tensor]:
        levels = self.levels(images)
        predictions = raw, boxes, cells, strides = self._predictions(levels)
        true_boxes, true_labels = pad_targets(targets, raw)
        match = dynamic_k_assign(
            boxes,
            raw[..., 5:],
            raw[..., 4],
            (cells + 0.5) * strides[:, None],
            strides,
            true_boxes,
            true_labels,
            rule=self.rule,
            top_m=self.schedule.m,
            keep_fraction=1.0 if self.warming_up else self.prefilter,
        )
        # A box's k is a sum of m IoUs, so it claims at most m predictions.
        most = self.schedule.m * sum(len(target["labels"]) for target in targets)
        return yolox_losses(predictions, true_boxes, true_labels, match, most, self.finishing)

    def _predictions(self, levels: Sequence[Tensor]) -> Predictions:
        grids = [cell_grid(level).expand(1, level.shape[1], -1, -1, -1) for level in levels]
        strides = [
            grid.new_full((grid.numel() // 2,), stride)
            for grid, stride in zip(grids, self.strides, strict=True)
        ]
        raw, boxes = flatten_levels(levels), self.all_boxes(levels)
        return Predictions(raw, boxes, flatten_levels(grids)[0], torch.cat(strides))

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

    @classmethod
    def read_foreign_weights(cls, path: Path) -> State:
        return official.read_state(path)

    def set_phase(self, warming_up: bool, finishing: bool) -> None:
        self.warming_up, self.finishing = warming_up, finishing

    def after_validation(self, ap50: float) -> dict[str, float]:
        return {"m": self.schedule.step(ap50)}

    def training_state(self) -> dict[str, Any]:
        return self.schedule.state_dict()

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        self.schedule.load_state_dict(state)
