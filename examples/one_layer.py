"""One yolomods layer inside someone else's network: EMA attention in torchvision's ResNet-18."""

import torch
from torchvision.models import resnet18

from yolomods.layers import EMA

network = resnet18(num_classes=10)
network.layer3.append(EMA(256))

logits = network(torch.rand(2, 3, 96, 96))
logits.sum().backward()
print("Logits:", tuple(logits.shape))
print("The layer learns:", all(parameter.grad is not None for parameter in network.layer3[-1].parameters()))
