"""How a model is trained, as data."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from yolomods.errors import UserError, unknown_name

OPTIMIZERS = ("sgd", "adamw")
NOMINAL_BATCH = 64
SHORT_RUN_STEPS = 10_000


@dataclass(frozen=True)
class Recipe:
    """Training settings. `None` means "work it out from the run"; a value that is given is used as it is.

    `box_loss`, `class_loss` and `assigner` are registered names; `None` leaves the model's own.
    """

    optimizer: str | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    accumulate: int | None = None
    warmup_epochs: float | None = None
    warmup_bias_lr: float | None = None
    final_lr_ratio: float = 0.01
    clip_norm: float = 10.0
    average_decay: float = 0.9999
    average_ramp: float = 2000.0
    augment: tuple[str, ...] = ("mosaic", "affine", "hsv", "hflip")
    close_mosaic: int = 10
    patience: int = 100
    box_loss: str | None = None
    class_loss: str | None = None
    assigner: str | None = None

    def __post_init__(self) -> None:
        if self.optimizer is not None and self.optimizer.lower() not in OPTIMIZERS:
            raise unknown_name("optimizer", self.optimizer, OPTIMIZERS)
        for setting in fields(self):
            value = getattr(self, setting.name)
            limit = 1 if setting.name in ("momentum", "average_decay") else math.inf
            least = 1 if setting.name in ("accumulate", "average_ramp") else 0
            if isinstance(value, int | float) and not least <= value < limit:
                below = " and below 1" if limit == 1 else ""
                raise UserError(f"{setting.name} must be at least {least}{below}, not {value}.")


RECIPES = {"classic": Recipe()}


def make_recipe(recipe: str | Recipe = "classic", **settings: Any) -> Recipe:
    """A recipe with some settings changed. `None` leaves a setting as the recipe has it."""
    if isinstance(recipe, str):
        if recipe not in RECIPES:
            raise unknown_name("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    known = [setting.name for setting in fields(Recipe)]
    for name in settings:
        if name not in known:
            raise unknown_name("setting", name, known)
    return replace(recipe, **{name: value for name, value in settings.items() if value is not None})


@dataclass(frozen=True)
class Plan:
    """A recipe's optimiser settings worked out for one run, and their course over its batches."""

    optimizer: str
    lr: float
    momentum: float
    weight_decay: float
    accumulate: int
    warmup_batches: int
    warmup_bias_lr: float
    warmup_momentum: float
    warmup_accumulate: int
    final_lr_ratio: float
    epochs: int
    batches_per_epoch: int

    def rate(self, epoch: int, batch: int, *, bias: bool = False) -> float:
        scheduled = self.lr * ((1 - self.final_lr_ratio) * (1 - epoch / self.epochs) + self.final_lr_ratio)
        return self._warming(epoch, batch, self.warmup_bias_lr if bias else 0.0, scheduled)

    def momentum_at(self, epoch: int, batch: int) -> float:
        return self._warming(epoch, batch, self.warmup_momentum, self.momentum)

    def accumulate_at(self, epoch: int, batch: int) -> int:
        return round(self._warming(epoch, batch, self.warmup_accumulate, self.accumulate))

    def ends_step(self, epoch: int, batch: int, pending: int) -> bool:
        """Whether the optimiser steps after this batch, the last of `pending` whose gradients have been summed."""
        # Nothing is carried over an epoch's end, so a checkpoint there is complete.
        return pending >= self.accumulate_at(epoch, batch) or batch + 1 == self.batches_per_epoch

    def steps(self) -> int:
        """The optimiser steps in the whole run."""
        warming = min(math.ceil(self.warmup_batches / self.batches_per_epoch), self.epochs)
        steps = (self.epochs - warming) * math.ceil(self.batches_per_epoch / self.accumulate)
        for epoch in range(warming):
            pending = 0
            for batch in range(self.batches_per_epoch):
                pending += 1
                if self.ends_step(epoch, batch, pending):
                    steps, pending = steps + 1, 0
        return steps

    def _warming(self, epoch: int, batch: int, start: float, end: float) -> float:
        done = epoch * self.batches_per_epoch + batch
        return end if done >= self.warmup_batches else start + (end - start) * done / self.warmup_batches


def make_plan(recipe: Recipe, *, num_classes: int, total_batch: int, batches_per_epoch: int, epochs: int) -> Plan:
    """Fill in what the recipe leaves open. `total_batch` counts all devices."""

    def named_or(named: Any, default: Any) -> Any:
        return default if named is None else named

    automatic = recipe.optimizer is None and recipe.lr is None
    steps = math.ceil(batches_per_epoch * total_batch / max(total_batch, NOMINAL_BATCH)) * epochs
    optimizer = named_or(recipe.optimizer, "adamw" if automatic and steps <= SHORT_RUN_STEPS else "sgd").lower()
    sgd = optimizer == "sgd"
    momentum = named_or(recipe.momentum, 0.937 if sgd else 0.9)
    accumulate = named_or(recipe.accumulate, max(round(NOMINAL_BATCH / total_batch), 1))
    return Plan(
        optimizer=optimizer,
        lr=named_or(recipe.lr, 0.01 if sgd else 0.01 / (4 + num_classes)),
        momentum=momentum,
        weight_decay=named_or(recipe.weight_decay, 0.0005 * total_batch * accumulate / NOMINAL_BATCH),
        accumulate=accumulate,
        warmup_batches=round(named_or(recipe.warmup_epochs, min(3, epochs - 1)) * batches_per_epoch),
        warmup_bias_lr=named_or(recipe.warmup_bias_lr, 0.1 if sgd and not automatic else 0.0),
        warmup_momentum=min(0.8, momentum) if sgd else momentum,
        warmup_accumulate=named_or(recipe.accumulate, 1),
        final_lr_ratio=recipe.final_lr_ratio,
        epochs=epochs,
        batches_per_epoch=batches_per_epoch,
    )
