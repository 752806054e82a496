"""YOLOX's decoupled head, and SAF-YOLOX's multi-branch fractional one."""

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
        levels = []
        for level, features in enumerate(maps):
            shared = self.stems[level](features)
            where, what = self.reg_convs[level](shared), self.cls_convs[level](shared)
            outputs = [
                self.reg_preds[level](where),
                self.obj_preds[level](where),
                self.cls_preds[level](what),
            ]
            levels.append(torch.cat(outputs, 3)[:, None])
        return levels


class Branch(nn.Module):
    """Our reading: each tower is one convolution, since a second would widen the field."""

    def __init__(self, width: int, num_classes: int, field: Field) -> None:
        super().__init__()
        self.cls_conv = with_norm_and_silu(FracConv2d(width, width, 3, field=field, bias=False))
        self.reg_conv = with_norm_and_silu(FracConv2d(width, width, 3, field=field, bias=False))
        self.cls_pred = _rare_event_output(width, num_classes)
        self.reg_pred = OutputConv(width, 4)
        self.obj_pred = _rare_event_output(width, 1)

    def forward(self, shared: Tensor) -> Tensor:
        where, what = self.reg_conv(shared), self.cls_conv(shared)
        return torch.cat([self.reg_pred(where), self.obj_pred(where), self.cls_pred(what)], 3)


class FractionalHead(nn.Module):
    """Our reading: a level's branches share its stem, and each predicts on its own."""

    def __init__(self, width: int, num_classes: int, fields: Fields) -> None:
        super().__init__()
        self.stems = _stems(width)
        self.branches = nn.ModuleList(
            nn.ModuleList(Branch(width, num_classes, field) for field in level) for level in fields
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = []
        for stem, branches, features in zip(self.stems, self.branches, maps, strict=True):
            shared = stem(features)
            levels.append(torch.stack([branch(shared) for branch in branches.children()], 1))
        return levels
