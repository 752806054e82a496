"""The optimisers, and which parameters each rule applies to."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from detectors.models.one_stage import OutputConv
from detectors.recipes import Recipe
from detectors.support.hardware import has_bfloat16


def orthogonalised(matrices: Tensor) -> Tensor:
    """Moves the singular values of (B, rows, columns) near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    rows, columns = matrices.shape[1:]
    # Bands of rows are treated apart: the cost falls with the band, and training is as good.
    band = next((size for size in range(64, 31, -1) if rows % size == 0), rows)
    bands = matrices.reshape(-1, band, columns)
    x: Tensor = bands / bands.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if has_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x.to(matrices.dtype).reshape(matrices.shape)


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the groups marked "orthogonal", and AdamW for the rest.

    torch's own Muon takes neither convolution weights nor other parameters, and one optimiser is
    what loss scaling needs. Updates are scaled to AdamW's size, so that both share a rate.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("orthogonal"):
                alike = defaultdict(list)
                for weight in group["params"]:
                    if weight.grad is not None:
                        alike[weight.shape].append(weight)
                for weights in alike.values():
                    self._step_alike(weights, group)
        super().step()

    def _step_alike(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        directions, beta = [], group["betas"][0]
        for weight in weights:
            # AdamW passes over a weight that has no gradient.
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            if not (state := self.state[weight]):
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            state["momentum"].lerp_(gradient, 1 - beta)
            directions.append(gradient.lerp_(state["momentum"], beta).movedim(1, -1))
        stacked = torch.stack(directions)
        updates = orthogonalised(stacked.flatten(2))
        rate = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5
        for weight, update in zip(weights, updates.reshape(stacked.shape), strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.movedim(-1, 1), alpha=rate)


def make_optimizer(model: nn.Module, recipe: Recipe, lr: float) -> torch.optim.Optimizer:
    outputs = {id(module.weight) for module in model.modules() if isinstance(module, OutputConv)}
    hidden, other_weights, undecayed = [], [], []
    for parameter in (p for p in model.parameters() if p.requires_grad):
        if parameter.dim() < 2:
            undecayed.append(parameter)
        elif id(parameter) in outputs or parameter.shape[1] == 1:
            other_weights.append(parameter)
        else:
            hidden.append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": hidden, "orthogonal": recipe.optimizer == "muon"},
        {"params": other_weights},
        {"params": undecayed, "weight_decay": 0.0},
    ]
    shared: dict[str, Any] = {"lr": lr, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=recipe.momentum, foreach=True, **shared)
    return Muon(groups, betas=(recipe.momentum, 0.999), foreach=True, **shared)
