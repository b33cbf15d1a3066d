"""A running average of a model's weights."""

import math
from typing import Generic

import torch
from torch import distributed

from yolomods.copying import Model, copy_module
from yolomods.hardware import in_process_group


class WeightAverage(Generic[Model]):
    """After step k, `model` keeps decay * (1 - exp(-k / ramp)) of itself, buffers included."""

    def __init__(self, live: Model, decay: float, ramp: float) -> None:
        self.model = copy_module(live).eval().requires_grad_(False)
        self.decay, self.ramp, self.updates = decay, ramp, 0

    @torch.no_grad()
    def update(self, live: Model) -> None:
        self.updates += 1
        kept = self.decay * (1 - math.exp(-self.updates / self.ramp))
        for averaged, current in zip(self.model.state_dict().values(), live.state_dict().values(), strict=True):
            if averaged.is_floating_point():
                averaged.lerp_(current, 1 - kept)
            else:
                averaged.copy_(current)

    def synchronize(self) -> None:
        """Give every process the first one's batch-norm statistics; the parameters agree already."""
        if in_process_group():
            for buffer in self.model.buffers():
                distributed.broadcast(buffer, 0)
