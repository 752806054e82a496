"""YOLOX's decoupled head, and SAF-YOLOX's multi-branch fractional one."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detectors.models.one_stage import PRIOR_LOGIT, OutputConv
from detectors.models.yolox.backbone import conv1x1, conv3x3, with_norm_and_silu
from detectors.models.yolox.fields import Field, Fields
from fracconv import FracConv2d


def _rare_event_output(width: int, outputs: int) -> OutputConv:
    output = OutputConv(width, outputs)
    assert output.bias is not None
    nn.init.constant_(output.bias, PRIOR_LOGIT)
    return output


def _stems(width: int) -> nn.ModuleList:
    return nn.ModuleList(conv1x1(width << level, width) for level in range(3))


class DecoupledHead(nn.Module):
    def __init__(self, width: int, num_classes: int, separable: bool) -> None:
        super().__init__()

        def towers() -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(conv3x3(width, width, separable), conv3x3(width, width, separable))
                for _ in range(3)
            )

        self.cls_convs, self.reg_convs = towers(), towers()
        self.cls_preds = nn.ModuleList(_rare_event_output(width, num_classes) for _ in range(3))
        self.reg_preds = nn.ModuleList(OutputConv(width, 4) for _ in range(3))
        self.obj_preds = nn.ModuleList(_rare_event_output(width, 1) for _ in range(3))
        self.stems = _stems(width)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [self.predict(level, self.stems[level](one)) for level, one in enumerate(maps)]

    def predict(self, level: int, shared: Tensor) -> Tensor:
        where, what = self.reg_convs[level](shared), self.cls_convs[level](shared)
        outputs = [
            self.reg_preds[level](where),
            self.obj_preds[level](where),
            self.cls_preds[level](what),
        ]
        return torch.cat(outputs, 3)[:, None]


def _tower(width: int, field: Field, groups: int) -> nn.Module:
    """Our reading: it is one convolution, since a second would widen the field."""
    return with_norm_and_silu(FracConv2d(width, width, 3, field=field, groups=groups, bias=False))


class Branch(nn.Module):
    """Has a tower for boxes and one for classes, as YOLOX has, and predicts on its own."""

    def __init__(self, width: int, num_classes: int, field: Field, groups: int) -> None:
        super().__init__()
        self.cls_conv, self.reg_conv = _tower(width, field, groups), _tower(width, field, groups)
        self.cls_pred = _rare_event_output(width, num_classes)
        self.reg_pred = OutputConv(width, 4)
        self.obj_pred = _rare_event_output(width, 1)

    def forward(self, shared: Tensor) -> Tensor:
        where, what = self.reg_conv(shared), self.cls_conv(shared)
        return torch.cat([self.reg_pred(where), self.obj_pred(where), self.cls_pred(what)], 3)


class SummedBranches(nn.Module):
    """Our other reading: a branch is one convolution, and a level's predictions add up to one.

    So no branch is taught that an object which another has found is background.
    """

    def __init__(self, width: int, num_classes: int, fields: Sequence[Field], groups: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_tower(width, field, groups) for field in fields)
        # One predictor over all the branches' channels is the sum of one for each.
        self.box_pred = _rare_event_output(width * len(fields), 5)
        self.cls_pred = _rare_event_output(width * len(fields), num_classes)
        # The fields are fitted to this level's objects, so its boxes start at their mean size.
        log_height, log_width = (
            statistics.fmean(map(math.log, side)) for side in zip(*fields, strict=True)
        )
        assert self.box_pred.bias is not None
        self.box_pred.bias.data[:4] = torch.tensor([0, 0, log_width, log_height])

    def forward(self, shared: Tensor) -> Tensor:
        joined = torch.cat([conv(shared) for conv in self.convs], 1).to(self.box_pred.weight.dtype)
        return torch.cat([self.box_pred(joined), self.cls_pred(joined)], 3)


def _branches(
    width: int, num_classes: int, fields: Fields, summed: bool, groups: int = 1
) -> nn.ModuleList:
    """For each level, the modules that each give a prediction in every cell."""
    return nn.ModuleList(
        nn.ModuleList(
            [SummedBranches(width, num_classes, level, groups)]
            if summed
            else [Branch(width, num_classes, field, groups) for field in level]
        )
        for level in fields
    )


class FractionalHead(nn.Module):
    """Our reading: a level's branches share its stem."""

    def __init__(self, width: int, num_classes: int, fields: Fields, summed: bool) -> None:
        super().__init__()
        self.stems = _stems(width)
        self.branches = _branches(width, num_classes, fields, summed)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = []
        for stem, branches, features in zip(self.stems, self.branches, maps, strict=True):
            shared = stem(features)
            levels.append(torch.stack([branch(shared) for branch in branches.children()], 1))
        return levels


class ResidualHead(DecoupledHead):
    """YOLOX's head, to whose prediction each branch adds a correction of its own, at first 0.

    Trained towers could not simply take the branches' fields: their taps would read other pixels.
    The towers mix the channels already, so these branches are depthwise, and cost little.
    """

    def __init__(
        self, width: int, num_classes: int, separable: bool, fields: Fields, summed: bool
    ) -> None:
        super().__init__(width, num_classes, separable)
        self.branches = _branches(width, num_classes, fields, summed, groups=width)
        for name, parameter in self.branches.named_parameters():
            if "_pred." in name:
                nn.init.zeros_(parameter)

    def predict(self, level: int, shared: Tensor) -> Tensor:
        corrections = [branch(shared) for branch in self.branches[level].children()]
        return super().predict(level, shared) + torch.stack(corrections, 1)
