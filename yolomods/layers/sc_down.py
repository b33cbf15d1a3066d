"""Downsampling that mixes channels and space apart."""

from torch import Tensor, nn

from yolomods.layers.conv import Conv


class SCDown(nn.Module):
    """A linear depthwise Conv, with the stride, of a 1x1 Conv of x.

    (B, in, H, W) -> (B, out, H / stride, W / stride). From YOLOv10 (arXiv 2405.14458).
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 2) -> None:
        super().__init__()
        self.point = Conv(in_channels, out_channels)
        self.depthwise = Conv(out_channels, out_channels, kernel_size, stride, groups=out_channels, activation=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.depthwise(self.point(x))
