"""One safetensors file that holds a whole model: tensors, and a description as JSON in its metadata."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from yolomods.data.images import PREPROCESSING
from yolomods.errors import UserError, first_line
from yolomods.files import write_atomically
from yolomods.precision import at_least_float32
from yolomods.spec import Graph, graph_from_data, graph_to_data
from yolomods.tiling import Tiling
from yolomods.version import WEIGHTS_VERSION, __version__

METADATA_KEY = "yolomods"


@dataclass(frozen=True)
class StoredModel:
    """All that it takes to rebuild a model. Tensors are keyed by node name, then by their path within the node."""

    graph: Graph
    num_classes: int
    class_names: Sequence[str] | None
    imgsz: int | None
    origin: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    tiling: Tiling | None = None


def write_safetensors(path: Path, model: StoredModel) -> None:
    description = {
        "format_version": WEIGHTS_VERSION,
        "written_by": __version__,
        "graph": graph_to_data(model.graph),
        "num_classes": model.num_classes,
        "class_names": model.class_names,
        "preprocessing": {"imgsz": model.imgsz, "tiles": model.tiling and asdict(model.tiling), **PREPROCESSING},
        "origin": model.origin,
    }
    tensors = {
        key: (at_least_float32(tensor) if tensor.is_floating_point() else tensor).to(
            "cpu", memory_format=torch.contiguous_format, copy=True
        )
        for key, tensor in model.tensors.items()
    }
    write_atomically(path, safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(description)}))


def read_safetensors(path: Path) -> StoredModel:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{path} is damaged, or is not a weights file: {first_line(error)}") from error
    if METADATA_KEY not in metadata:
        raise UserError(f"{path} was not saved by yolomods: it does not describe its network.")
    try:
        description = json.loads(metadata[METADATA_KEY])
        if description["format_version"] <= WEIGHTS_VERSION:
            return StoredModel(
                graph_from_data(description["graph"]),
                description["num_classes"],
                description["class_names"],
                description["preprocessing"]["imgsz"],
                _checked_origin(description["origin"]),
                tensors,
                Tiling(**tiles) if (tiles := description["preprocessing"].get("tiles")) else None,
            )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: its description cannot be read ({first_line(error)}).") from error
    raise UserError(f"{path} comes from a newer release of yolomods than {__version__}. Upgrade to read it.")


def _checked_origin(origin: Any) -> dict[str, Any]:
    origin = dict(origin)
    if not all(
        isinstance(each, str) for each in (origin.get("model", ""), origin.get("backbone", ""), *origin.get("mods", ()))
    ):
        raise TypeError("its origin names a model, a backbone or a mod by something other than text")
    return origin
