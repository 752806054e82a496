"""The optimiser: SGD, AdamW or Muon, on all gradients at once in one flat buffer.

So an update takes a few dozen calls whatever the model, and a step whose gradients are not finite
is skipped by arithmetic on the device, which torch's optimisers would have to wait for.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detectors.models.one_stage import OutputConv
from detectors.recipes import Recipe
from detectors.support.torch_internals import add_each, copy_each, multiply_each
from detectors.training.orthogonal import Orthogonaliser
from fracconv import parameter_groups


def _views(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """`flat`, cut into pieces that are shaped and laid out like the weights."""
    pieces = flat.split([weight.numel() for weight in weights])
    return [
        piece.as_strided(weight.shape, weight.stride())
        for piece, weight in zip(pieces, weights, strict=True)
    ]


class _Rule:
    """Turns its weights' gradients, in place, into the direction to move against."""

    # What it remembers of each weight, under the names that resume.pt has for them.
    memories: tuple[str, ...]

    def __init__(self, weights: Sequence[Tensor], gradient: Tensor, momentum: float) -> None:
        self.weights, self.gradient, self.momentum = weights, gradient, momentum
        self.memory = {name: torch.zeros_like(gradient) for name in self.memories}

    def find_direction(self, good: Tensor, steps: Tensor) -> None:
        """`good` is 1, or 0 for a step to skip, which has a gradient of 0 and must change nothing.

        `steps` counts the good ones, this one included.
        """
        raise NotImplementedError


class _Sgd(_Rule):
    memories = ("momentum_buffer",)

    def find_direction(self, good: Tensor, steps: Tensor) -> None:
        velocity = self.memory["momentum_buffer"]
        velocity.mul_(self.momentum**good).addcmul_(self.gradient, good)
        torch.mul(velocity, good, out=self.gradient)


class _Adam(_Rule):
    memories = ("exp_avg", "exp_avg_sq")

    def __init__(self, weights: Sequence[Tensor], gradient: Tensor, momentum: float) -> None:
        super().__init__(weights, gradient, momentum)
        self.betas = gradient.new_tensor([momentum, 0.999])
        self.rates = gradient.new_tensor([1 - momentum, 0.001])

    def find_direction(self, good: Tensor, steps: Tensor) -> None:
        gradient, (mean, square) = self.gradient, self.memory.values()
        mean_rate, square_rate = good * self.rates
        # The averages start from 0, and have only come this share of the way.
        mean_share, square_share = 1 - self.betas ** steps.clamp(min=1)
        mean.lerp_(gradient, mean_rate)
        square.lerp_(gradient.square_(), square_rate)
        spread = torch.div(square, square_share, out=gradient).sqrt_().add_(1e-8)
        torch.div(mean, spread, out=gradient).mul_(good / mean_share)


class _Fields(_Adam):
    """Adam whatever the weights' rule, so that a field's step is a known share of a cell."""

    def __init__(self, fields: Sequence[Tensor], gradient: Tensor, recipe: Recipe) -> None:
        super().__init__(fields, gradient, recipe.momentum)
        self.factor = recipe.field_rate

    def find_direction(self, good: Tensor, steps: Tensor) -> None:
        super().find_direction(good, steps)
        self.gradient.mul_(self.factor)


class _Muon(_Rule):
    """Jordan et al., 2024. Directions are scaled to the size of Adam's, so both share a rate."""

    memories = ("momentum",)

    def __init__(self, weights: Sequence[Tensor], gradient: Tensor, momentum: float) -> None:
        super().__init__(weights, gradient, momentum)
        runs = [(shape, len(list(run))) for shape, run in itertools.groupby(weights, _matrix_shape)]
        pieces = gradient.split([count * math.prod(shape) for shape, count in runs])
        stacks = [piece.view(-1, *shape) for piece, (shape, _) in zip(pieces, runs, strict=True)]
        self.orthogonalise = Orthogonaliser(stacks, [0.2 * max(shape) ** 0.5 for shape, _ in runs])

    def find_direction(self, good: Tensor, steps: Tensor) -> None:
        mean = self.memory["momentum"]
        mean.lerp_(self.gradient, good * (1 - self.momentum))
        self.gradient.lerp_(mean, good * self.momentum)
        self.orthogonalise()


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return len(weight), weight.numel() // len(weight)


def _sort_parameters(model: nn.Module) -> tuple[list[Tensor], ...]:
    """The hidden layers' matrices, the other weights, the biases and scales, and the fields."""
    rest, fields = (
        [parameter for parameter in group["params"] if parameter.requires_grad]
        for group in parameter_groups(model, field_lr=0)
    )
    outputs = {id(module.weight) for module in model.modules() if isinstance(module, OutputConv)}
    hidden: list[Tensor] = []
    others: list[Tensor] = []
    vectors: list[Tensor] = []
    for parameter in rest:
        if parameter.dim() < 2:
            vectors.append(parameter)
        elif id(parameter) in outputs or parameter.shape[1] == 1:
            others.append(parameter)
        else:
            hidden.append(parameter)
    return hidden, others, vectors, fields


class Optimizer:
    """For a model that is already on its device, and in its layout."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        hidden, others, vectors, fields = _sort_parameters(model)
        # As in torch's optimisers: GradScaler reads this, and resume.pt numbers weights by it.
        self.param_groups = [{"params": [*hidden, *others, *vectors, *fields]}]
        self.recipe, self.decayed = recipe, sorted(hidden, key=_matrix_shape) + others
        self.weights = self.decayed + vectors + fields
        self.gradient = hidden[0].new_zeros(sum(weight.numel() for weight in self.weights))
        self.gradients = _views(self.gradient, self.weights)
        self.steps, self.bad_steps_in_a_row = self.gradient.new_zeros(2)

        self.rules: list[_Rule] = []
        weights, gradient = self.weights, self.gradient
        if fields:
            size = sum(field.numel() for field in fields)
            self.rules.append(_Fields(fields, gradient[-size:], recipe))
            weights, gradient = weights[: -len(fields)], gradient[:-size]
        if recipe.optimizer == "muon":
            count, size = len(hidden), sum(weight.numel() for weight in hidden)
            self.rules.append(_Muon(weights[:count], gradient[:size], recipe.momentum))
            weights, gradient = weights[count:], gradient[size:]
        rule = _Sgd if recipe.optimizer == "sgd" else _Adam
        self.rules.append(rule(weights, gradient, recipe.momentum))

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Clips the gradients, moves the weights, and clears the gradients."""
        found = [torch.zeros_like(one) if one.grad is None else one.grad for one in self.weights]
        copy_each(self.gradients, found)
        for weight in self.weights:
            weight.grad = None
        norm = self.gradient.dot(self.gradient).sqrt_()
        finite = norm < math.inf
        good = finite.to(norm.dtype)
        # Where the norm is not finite, this leaves only zeros.
        self.gradient.div_((norm / self.recipe.max_gradient_norm).clamp_(min=1)).nan_to_num_(0)
        self.steps += good
        self.bad_steps_in_a_row.add_(1).masked_fill_(finite, 0)

        decay = self.recipe.weight_decay
        if self.recipe.optimizer == "sgd":
            add_each(self.gradients[: len(self.decayed)], self.decayed, alpha=decay)
        else:
            multiply_each(self.decayed, (1 - lr * decay) ** good)
        for rule in self.rules:
            rule.find_direction(good, self.steps)
        add_each(self.weights, self.gradients, alpha=-lr)

    def _memories(self) -> list[dict[str, Tensor]]:
        by_weight: dict[Tensor, dict[str, Tensor]] = {
            weight: {} for weight in self.param_groups[0]["params"]
        }
        for rule in self.rules:
            for name, flat in rule.memory.items():
                for weight, view in zip(rule.weights, _views(flat, rule.weights), strict=True):
                    by_weight[weight][name] = view
        return list(by_weight.values())

    def state_dict(self) -> dict[str, Any]:
        """In the form that torch's optimisers give it."""
        # Copies, since `pickle` would write a whole flat buffer for each view of it.
        state = [
            {name: tensor.clone() for name, tensor in (one | {"step": self.steps}).items()}
            for one in self._memories()
        ]
        return {"state": dict(enumerate(state))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """For a new optimiser. Before its first step, torch's state is empty."""
        memories, saved = self._memories(), state["state"]
        for index, tensors in saved.items():
            for name, view in memories[index].items():
                view.copy_(tensors[name])
        self.steps.fill_(max((float(one.get("step", 0)) for one in saved.values()), default=0))
