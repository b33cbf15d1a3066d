"""The re-parameterisable convolution inside RCS-OSA."""

from torch import Tensor, nn
from torch.nn import functional as F

from yolomods.layers.conv import Conv
from yolomods.layers.parts import batch_norm
from yolomods.registry import register_layer


@register_layer("rep")
class Rep(nn.Module):
    """SiLU(BN(conv3x3 x) + BN(conv1x1 x) + BN(x)); the last term exists only where the widths are equal.

    (B, in, H, W) -> (B, out, H, W). From RepVGG (arXiv 2101.03697).
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.wide = Conv(in_channels, out_channels, kernel_size=3, activation=False)
        self.point = Conv(in_channels, out_channels, activation=False)
        self.identity = batch_norm(out_channels) if in_channels == out_channels else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.wide(x) + self.point(x)
        return F.silu(y if self.identity is None else y + self.identity(x))
