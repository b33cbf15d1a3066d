"""Enlargement between pyramid levels."""

from torch import Tensor, nn
from torch.nn import functional as F

from yolomods.registry import register_layer


@register_layer("upsample")
class Upsample(nn.Module):
    """Nearest-neighbour enlargement: (B, C, H, W) -> (B, C, scale * H, scale * W)."""

    def __init__(self, in_channels: int, scale: int = 2) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=self.scale)
