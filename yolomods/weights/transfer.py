"""Starting one network from another's weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from yolomods.errors import listed
from yolomods.networks.network import Network
from yolomods.weights.file import StoredModel


class Transfer(NamedTuple):
    """How many parameters were kept, and the keys of the tensors that start afresh, wholly or in part."""

    kept: int
    total: int
    new: list[str]

    def __str__(self) -> str:
        nodes = dict.fromkeys(key.partition(".")[0] for key in self.new)
        rest = f" New, wholly or in part: {listed(nodes, 30)}." if nodes else ""
        return f"kept {self.kept:,} of {self.total:,} parameters ({self.kept / self.total:.1%}).{rest}"


@torch.no_grad()
def transfer_weights(source: StoredModel, network: Network, class_names: Sequence[str] | None) -> Transfer:
    """Copy each tensor whose key and shape fit. Where both sides name their classes, class rows go by name."""
    class_keys = {f"{network.graph[-1].name}.{key}" for key in network.head.class_tensors()}
    rows = _class_rows(source, network.num_classes, class_names)
    parameters = dict(network.nodes.named_parameters())
    kept, new = 0, []
    for key, tensor in network.nodes.state_dict().items():
        old, copied = source.tensors.get(key), 0
        if old is not None and key in class_keys:
            if old.shape[1:] == tensor.shape[1:]:
                tensor[list(rows)] = old[list(rows.values())].to(tensor)
                copied = tensor[list(rows)].numel()
        elif old is not None and old.shape == tensor.shape:
            copied = tensor.copy_(old).numel()
        if key in parameters:
            kept += copied
        if copied < tensor.numel():
            new.append(key)
    return Transfer(kept, sum(parameter.numel() for parameter in parameters.values()), new)


def _class_rows(source: StoredModel, num_classes: int, class_names: Sequence[str] | None) -> dict[int, int]:
    """For each class that the source knows, its row there."""
    if class_names is None or source.class_names is None or list(class_names) == list(source.class_names):
        return {row: row for row in range(num_classes)} if num_classes == source.num_classes else {}
    old_rows = {name: row for row, name in enumerate(source.class_names)}
    return {row: old_rows[name] for row, name in enumerate(class_names) if name in old_rows}
