"""Efficient multi-scale attention. It has nothing to do with weight averaging."""

import torch
from torch import Tensor, nn

from yolomods.errors import UserError
from yolomods.layers.parts import spatial_mean
from yolomods.registry import register_layer


@register_layer("ema")
class EMA(nn.Module):
    """g * sigmoid(softmax(mean u) . v + softmax(mean v) . u) for each group g of channels, with shared weights.

    u is g gated by its row and column means, then normalised; v is a 3x3 conv of g. Keeps the shape.
    From Efficient Multi-Scale Attention Module with Cross-Spatial Learning (arXiv 2305.13563).
    """

    def __init__(self, in_channels: int, groups: int = 16) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or in_channels < 2 * groups:
            raise UserError(f"EMA cannot cut {in_channels} channels into {groups} equal groups of 2 or more.")
        self.group_width = width = in_channels // groups
        self.gate = nn.Conv2d(width, width, 1)
        self.norm = nn.GroupNorm(width, width)
        self.local = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        g = x.reshape(-1, self.group_width, *x.shape[2:])
        rows, columns = self.gate(g.mean(3, keepdim=True)), self.gate(g.mean(2, keepdim=True))
        u = self.norm((g * rows.sigmoid() * columns.sigmoid()).contiguous())
        v = self.local(g)
        mixed = (spatial_mean(u).softmax(1) * v + spatial_mean(v).softmax(1) * u).sum(1, keepdim=True)
        return (g * mixed.sigmoid()).reshape(x.shape).contiguous(memory_format=torch.channels_last)
