"""A convolution whose kernel is mixed anew for each picture."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolomods.layers.parts import batch_norm
from yolomods.precision import at_least_float32
from yolomods.registry import register_layer


@register_layer("dynamic-conv")
class DynamicConv(nn.Module):
    """SiLU(BN(conv(x; sum p_k W_k) + sum p_k b_k)), where p = softmax(FC(ReLU(FC(mean x))) / temperature).

    (B, in, H, W) -> (B, out, H / stride, W / stride). From Dynamic Convolution (arXiv 1912.03458).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        kernels: int = 4,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        self.stride, self.temperature = stride, temperature
        hidden = max(in_channels // 4, kernels)
        self.router = nn.Sequential(nn.Linear(in_channels, hidden), nn.ReLU(), nn.Linear(hidden, kernels))
        # The kernels share the first axis, because `.to(memory_format=channels_last)` refuses rank 5.
        self.weight = nn.Parameter(torch.empty(kernels * out_channels, in_channels, kernel_size, kernel_size))
        bound = 1 / math.sqrt(in_channels * kernel_size**2)
        nn.init.uniform_(self.weight, -bound, bound)
        self.bias = nn.Parameter(torch.zeros(kernels, out_channels))
        self.norm: nn.Module = batch_norm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        batch = x.shape[0]
        shares = (at_least_float32(self.router(x.mean((2, 3)))) / self.temperature).softmax(1).to(self.weight.dtype)
        weight = (shares @ self.weight.reshape(len(self.bias), -1)).reshape(-1, *self.weight.shape[1:])
        # One convolution group per picture.
        merged = x.reshape(1, -1, *x.shape[2:])
        y = F.conv2d(merged, weight, (shares @ self.bias).flatten(), self.stride, weight.shape[3] // 2, groups=batch)
        y = y.reshape(batch, -1, *y.shape[2:]).contiguous(memory_format=torch.channels_last)
        return F.silu(self.norm(y))
