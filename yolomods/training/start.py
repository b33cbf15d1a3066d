"""What a model knows as its training starts."""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from yolomods.layers import TimmBackbone
from yolomods.model import Detector


def trained_nodes(model: Detector) -> list[str]:
    """The nodes that have learnt already, wholly. Their batch norms show it, wherever the weights came from."""
    new = model.transfer.new if model.transfer else []

    def is_trained(layer: nn.Module) -> bool:
        if isinstance(layer, TimmBackbone) and (model.origin.get("pretrained") or model.transfer):
            return True
        variances = [each.running_var for each in layer.modules() if isinstance(each, _NormBase)]
        return bool(variances) and all(each is not None and (each != 1).any() for each in variances)

    return [name for name, layer in model.nodes.items() if name not in new and is_trained(layer)]
