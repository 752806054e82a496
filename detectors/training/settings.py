"""What the user asked of a run, and what that comes to once the defaults are filled in."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from typing import Any

from detectors.checkpoint import MAX_IMAGE_SIZE, tile_size
from detectors.data.images import Rendering
from detectors.data.record import Dataset, natural_image_size
from detectors.data.windows import choose_tile, training_windows
from detectors.errors import UserError, integer_in, number_in
from detectors.recipes import Recipe
from detectors.registry import entry


@dataclass(frozen=True)
class Settings:
    """All that decides a run's weights. None means "not given"."""

    model: str | None = None
    image_size: int | None = None
    epochs: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int | None = None
    weights: str | None = None
    recipe: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    stretch: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    field_rate: float | None = None
    tile: int | None = None  # 0 keeps pictures whole.

    @classmethod
    def named(cls, given: dict[str, Any]) -> "Settings":
        names = [one.name for one in dataclasses.fields(cls)]
        if unknown := given.keys() - set(names):
            raise UserError(f"train has no setting {min(unknown)!r}; it has {', '.join(names)}")
        return cls(**given)

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise UserError("give --epochs or --minutes, not both")
        if not isinstance(self.options, dict):
            raise UserError(f"options must be a dict, such as {{'m': 10}}; got {self.options!r}")
        # Plain values only, since resume.pt holds them, and is compared with later arguments.
        options = json.dumps(self.options, default=lambda array: array.tolist())
        plain = dataclasses.asdict(self.rendering()) | {"options": json.loads(options)}
        plain |= {"weights": self.weights and os.fspath(self.weights), "tile": tile_size(self.tile)}
        for name, check, low, high in (
            ("image_size", integer_in, 64, MAX_IMAGE_SIZE),
            ("epochs", integer_in, 1, math.inf),
            ("minutes", number_in, 1e-3, math.inf),
            ("batch_size", integer_in, 1, math.inf),
            ("lr", number_in, 1e-12, math.inf),
            ("field_rate", number_in, 1e-12, math.inf),
            ("seed", integer_in, 0, 2**32 - 1),
        ):
            if (value := getattr(self, name)) is not None:
                plain[name] = check(_flag(name), value, low, high)
        vars(self).update(plain)
        if self.recipe not in (None, "default", "paper"):
            raise UserError(f"--recipe must be default or paper; got {self.recipe}")
        if self.model is not None:
            entry(self.model)

    def rendering(self) -> Rendering:
        return Rendering(self.stretch, self.bands)

    def has_weights(self) -> bool:
        return self.weights not in (None, "none")

    def chosen_recipe(self) -> Recipe:
        if self.model is None:
            raise UserError("--model is required; the `models` command lists the names")
        model = entry(self.model)
        recipe = model.paper_recipe if self.recipe == "paper" else model.default_recipe
        return dataclasses.replace(recipe, field_rate=self.field_rate or recipe.field_rate)

    def completed(self, dataset: Dataset, processes: int, on_gpu: bool) -> "Settings":
        recipe, scenes, tile = self.chosen_recipe(), dataset.split("train"), self.tile
        size = self.image_size or max(tile or recipe.image_size or natural_image_size(scenes), 64)
        tile = tile if self.recipe == "paper" else choose_tile(scenes, size, tile)
        images = training_windows(scenes, tile)
        # A GPU needs more images than that to be busy, but a small data set needs the steps.
        roomy = on_gpu and self.recipe != "paper" and len(images) >= 1000
        share = recipe.batch_size * (2 if roomy else 1)
        default_batch = share if self.recipe == "paper" else share * processes
        batch_size = self.batch_size or min(default_batch, max(len(images), processes))
        if batch_size < processes:
            raise UserError(f"--batch-size {batch_size} cannot be shared by {processes} processes")
        per_step = max(batch_size, recipe.accumulate_to)
        growth = min(math.sqrt(per_step / max(recipe.batch_size, recipe.accumulate_to)), 2)
        # Muon's rate is for starting from scratch, and would soon wipe out trained weights.
        growth /= 2 if self.has_weights() and recipe.optimizer == "muon" else 1
        epochs = math.ceil(recipe.steps * per_step / len(images)) if recipe.steps else recipe.epochs
        return dataclasses.replace(
            self,
            image_size=size,
            tile=tile,
            epochs=None if self.minutes else self.epochs or epochs,
            batch_size=batch_size,
            lr=self.lr or recipe.lr * growth,
            seed=self.seed or 0,
            recipe=self.recipe or "default",
        )

    def differences_from(self, earlier: "Settings") -> list[str]:
        """What was given here, and was otherwise in `earlier`."""
        return [
            f"{_flag(name)} is {value}, but was {'not given' if before in (None, {}) else before}"
            for name, value in dataclasses.asdict(self).items()
            if value not in (None, {}, before := getattr(earlier, name))
        ]


def _flag(name: str) -> str:
    return "--set" if name == "options" else "--" + name.replace("_", "-")
