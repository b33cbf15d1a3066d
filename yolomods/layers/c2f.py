"""YOLOv8's main block."""

import torch
from torch import Tensor, nn

from yolomods.layers.conv import Conv
from yolomods.layers.parts import LayerFactory
from yolomods.registry import register_layer


class Bottleneck(nn.Module):
    """attention(conv(Conv x)), both 3x3, plus x when residual. Keeps the shape."""

    def __init__(self, channels: int, residual: bool, conv: LayerFactory, attention: LayerFactory | None) -> None:
        super().__init__()
        self.first = Conv(channels, channels, kernel_size=3)
        self.second = conv(channels, channels, kernel_size=3)
        self.attention = attention(channels) if attention else nn.Identity()
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.attention(self.second(self.first(x)))
        return x + y if self.residual else y


@register_layer("c2f")
class C2f(nn.Module):
    """Conv([y0, y1, f1(y1), f2(f1(y1)), ...]), where y0 and y1 are the halves of Conv(x) and each f is a bottleneck.

    (B, in, H, W) -> (B, out, H, W). From YOLOv8. `conv` builds each bottleneck's second convolution, as
    `conv(width, width, kernel_size=3)`; `attention(width)` follows it, before any residual sum.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        repeats: int = 1,
        residual: bool = False,
        conv: LayerFactory = Conv,
        attention: LayerFactory | None = None,
    ) -> None:
        super().__init__()
        hidden = out_channels // 2
        self.entry = Conv(in_channels, 2 * hidden)
        self.blocks = nn.ModuleList(Bottleneck(hidden, residual, conv, attention) for _ in range(repeats))
        self.exit = Conv((repeats + 2) * hidden, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.entry(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.exit(torch.cat(parts, 1))
