"""Activations by name."""

from collections.abc import Callable
from functools import partial

from torch import nn

from yolomods.errors import unknown_name

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": partial(nn.SiLU, inplace=True),
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky-relu": partial(nn.LeakyReLU, 0.1),
    "gelu": nn.GELU,
    "mish": nn.Mish,
    "hardswish": nn.Hardswish,
}


def build_activation(activation: bool | str | None) -> nn.Module:
    """`True` is SiLU, and `False` none."""
    if not activation:
        return nn.Identity()
    name = "silu" if activation is True else str(activation).lower()
    if name not in ACTIVATIONS:
        raise unknown_name("activation", str(activation), [*ACTIVATIONS, "false"])
    return ACTIVATIONS[name]()
