"""The two ways to get a model: by name, or from a file."""

import logging
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import torch

from yolomods.errors import UserError, listed
from yolomods.model import Detector
from yolomods.networks.presets import preset_graph
from yolomods.precision import first_not_finite
from yolomods.weights.file import StoredModel, read_safetensors
from yolomods.weights.transfer import transfer_weights
from yolomods.weights.ultralytics import read_ultralytics

log = logging.getLogger("yolomods")

ZIP_SIGNATURE = b"PK\x03\x04"


def build_model(
    name: str | None = None,
    num_classes: int | None = None,
    *,
    class_names: Sequence[str] | None = None,
    mods: Sequence[str] = (),
    weights: str | Path | None = None,
    seed: int | None = None,
) -> Detector:
    """Build a detector, in training mode.

    Args:
        name: `yolov8n`, `s`, `m`, `l` or `x`, `rss-yolov8n`, `rss-lean-yolov8n` or `potato-yolov8n`. By default,
            the network that `weights` holds, else `yolov8n`.
        num_classes: How many classes there are. By default, as many as `class_names` or `weights` has.
        class_names: The classes' names, in the order of their labels.
        mods: Changes to the network, such as `["tfe", "ema(groups=8)"]`.
        weights: A file to start from. What fits is kept, and what does not is reported.
        seed: Decides each node's initial weights, with its name. By default, drawn from torch's generator.
    """
    mods = [mods] if isinstance(mods, str) else list(mods)
    source = None if weights is None else read_weights(weights)
    if source and name is None and not mods:
        graph, origin = source.graph, dict(source.origin)
    else:
        if source and name is None:
            name, mods = source.origin["model"], [*source.origin.get("mods", []), *mods]
        name = name or "yolov8n"
        graph, origin = preset_graph(name, mods), {"model": name, "mods": mods}
    if source and num_classes is None and class_names is None:
        num_classes, class_names = source.num_classes, source.class_names
    seed = int(torch.randint(2**31, ())) if seed is None else seed
    model = Detector(graph, _class_count(num_classes, class_names), class_names, origin, seed)
    if source:
        transfer = transfer_weights(source, model, model.class_names)
        log.log(logging.WARNING if transfer.new else logging.INFO, "From %s, %s", weights, transfer)
        model.imgsz = source.imgsz
        if model.class_names is None and model.num_classes == source.num_classes and source.class_names:
            model.class_names = list(source.class_names)
        if "license" in source.origin:
            model.origin["license"] = source.origin["license"]
    return model


def load_model(path: str | Path) -> Detector:
    """Rebuild a trained detector, in evaluation mode, from our safetensors file or an Ultralytics YOLOv8 `.pt`.

    Nothing in the file is imported or run.
    """
    stored = read_weights(path)
    model = Detector(stored.graph, stored.num_classes, stored.class_names, stored.origin)
    model.imgsz = stored.imgsz
    expected = {key: tensor.shape for key, tensor in model.nodes.state_dict().items()}
    found = {key: tensor.shape for key, tensor in stored.tensors.items()}
    if found != expected:
        wrong = sorted(key for key in expected.keys() | found.keys() if expected.get(key) != found.get(key))
        raise UserError(f"The tensors in {path} do not fit its network: {listed(wrong, 3)}.")
    model.nodes.load_state_dict(stored.tensors)
    return model.eval()


def read_weights(path: str | Path) -> StoredModel:
    path = Path(path)
    if not path.is_file():
        hint = " It is a folder: name a file in it, such as best.safetensors." if path.is_dir() else ""
        raise UserError(f"There is no weights file at {path}.{hint}")
    with path.open("rb") as file:
        pickled = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
    stored = read_ultralytics(path) if pickled else read_safetensors(path)
    if (key := first_not_finite(stored.tensors)) is not None:
        raise UserError(f"{path} is damaged: {key} is not finite.")
    if pickled:
        log.warning("%s was trained with Ultralytics, which licenses such weights under AGPL-3.0.", path)
    return stored


def _class_count(num_classes: int | None, class_names: Sequence[str] | None) -> int:
    if class_names is not None:
        if not isinstance(class_names, list | tuple):
            raise UserError("class_names must be a list of names.")
        if num_classes not in (None, len(class_names)):
            raise UserError(f"num_classes is {num_classes}, but there are {len(class_names)} class names.")
        num_classes = len(class_names)
    if not isinstance(num_classes, Integral) or num_classes < 1:
        raise UserError(f"Give class_names, or num_classes as a whole number from 1, not {num_classes!r}.")
    return int(num_classes)
