"""The detector: a network with its classes, and what can be done with it."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextlib import suppress as suppress_errors
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolomods.boxes import Detections, select, suppress
from yolomods.copying import copy_module
from yolomods.data.images import Picture
from yolomods.data.text import clean_name
from yolomods.errors import NotFinite, UserError, listed, require_at_least
from yolomods.hardware import autocast, parse_precision
from yolomods.heads import DetectHead, DetectionLoss, HeadOutput, Losses, Targets
from yolomods.inference.folded import Folded
from yolomods.inference.likeness import is_predictable
from yolomods.inference.pictures import detect_in_pictures
from yolomods.layers.folding import fold_layers
from yolomods.networks.graph_file import write_graph
from yolomods.networks.network import Network
from yolomods.precision import as_network_input, first_not_finite
from yolomods.spec import Graph
from yolomods.weights.file import StoredModel, write_safetensors
from yolomods.weights.transfer import Transfer

DEFAULT_IMGSZ = 640


class Detector(Network):
    """What `build_model` and `load_model` return.

    `class_names` and `imgsz` are `None` until they are given or training sets them. `origin` says where the
    network and its weights came from, and `transfer` what was kept of a file that it started from.
    `is_trained` is set by `load_model` and by training.
    Training and scoring run it only through `compute_losses` and `detect`.
    """

    def __init__(
        self,
        graph: Graph,
        num_classes: int,
        class_names: Sequence[str] | None = None,
        origin: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(graph, num_classes, seed)
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self.origin = dict(origin or {})
        self.imgsz: int | None = None
        self.transfer: Transfer | None = None
        self.is_fused = self.is_trained = False

    @property
    def title(self) -> str:
        """The model's name, its backbone and its mods."""
        origin = self.origin
        return " + ".join(filter(None, [origin.get("model"), origin.get("backbone"), *origin.get("mods", [])]))

    @property
    def label_names(self) -> list[str]:
        """A text for each label: the class's name, or its number where it has none."""
        return self.class_names or [str(label) for label in range(self.num_classes)]

    def loss(self, raw: HeadOutput, targets: Targets) -> Losses:
        """The losses against `[{"boxes": xyxy pixels, "labels": int64 from 0}, ...]`, one entry a picture."""
        return self.head.loss(raw, targets)

    def set_loss(
        self, *, box_loss: str | None = None, class_loss: str | None = None, assigner: str | None = None
    ) -> None:
        """Use registered parts in `loss`, each written as `name` or `name(key=value)`. `None` keeps a part."""
        if (chosen := box_loss or class_loss or assigner) is None:
            return
        if not (isinstance(self.head, DetectHead) and isinstance(self.head.criterion, DetectionLoss)):
            raise UserError(f"The head '{self.graph[-1].layer}' has a loss of its own, with no place for '{chosen}'.")
        self.head.set_loss(box_loss=box_loss, class_loss=class_loss, assigner=assigner)

    def freeze(self, names: str | Sequence[str]) -> Self:
        before = set(self.frozen)
        super().freeze(names)
        if self.transfer and (new := [name for name in self.frozen if name in set(self.transfer.new) - before]):
            warnings.warn(f"Frozen with some weights that are new, and will never learn: {listed(new)}.", stacklevel=2)
        return self

    def decode(self, raw: HeadOutput) -> tuple[Tensor, Tensor]:
        """(B, anchors, 4) xyxy pixels and (B, anchors, classes) probabilities."""
        return self.head.decode(raw)

    def compute_losses(self, images: Tensor, targets: Targets) -> Losses:
        return self.loss(self(images), targets)

    @torch.no_grad()
    def detect(
        self, images: Tensor, *, conf: float, iou: float, max_det: int | None = None, multi_label: bool = False
    ) -> list[Detections]:
        """Suppressed detections in a uint8 or float batch's own pixels, always in evaluation mode."""
        weight = next(self.parameters())
        with self.evaluating():
            boxes, scores = self.decode(self(as_network_input(images.to(weight.device), weight.dtype)))
        return [
            suppress(*each, conf=conf, iou=iou, max_det=max_det, multi_label=multi_label)
            for each in zip(boxes, scores, strict=True)
        ]

    def predict(
        self,
        pictures: Picture | Iterable[Picture],
        imgsz: int | None = None,
        conf: float = 0.25,
        iou: float = 0.7,
        *,
        classes: Collection[int | str] | None = None,
        max_det: int | None = None,
        batch_size: int = 8,
        precision: str | None = None,
    ) -> list[Detections]:
        """For each path, PIL image or RGB array: `boxes` in its own pixels, `scores` and `labels`, on the CPU.

        `imgsz` defaults to the size trained at, else 640. `classes` keeps only those names or numbers.
        `precision` defaults to the fastest that the device has natively.
        """
        if isinstance(pictures, str | Path | Image.Image | Tensor) or (
            isinstance(pictures, np.ndarray) and pictures.ndim != 4
        ):
            pictures = [cast(Picture, pictures)]
        imgsz = self.size_or_default(imgsz)
        if not (0 <= conf <= 1 and 0 <= iou <= 1):
            raise UserError(f"conf and iou must be from 0 to 1, not {conf} and {iou}.")
        require_at_least(1, batch=batch_size, max_det=max_det)
        wanted = None if classes is None else torch.tensor(self.labels_of(classes))
        results = []
        detect = partial(self._quickest_detect(precision), conf=conf, iou=iou)
        for found in detect_in_pictures(detect, pictures, imgsz, batch_size, self.least_side):
            if wanted is not None:
                found = select(found, torch.isin(found["labels"], wanted))
            if max_det is not None and len(found["labels"]) > max_det:
                warnings.warn(f"max_det={max_det} cuts a picture's {len(found['labels'])} detections.", stacklevel=2)
            results.append(select(found, slice(max_det)))
        return results

    def _quickest_detect(self, precision: str | None) -> Callable[..., list[Detections]]:
        weight = next(self.parameters())
        precision = parse_precision(precision, weight.device)
        if weight.dtype != torch.float32:
            # The caller has chosen, by converting the weights.
            precision = "float32"
        if is_predictable(self):
            # A layer that has been edited may no longer have what its folding needs.
            with suppress_errors(AttributeError, KeyError, TypeError, RuntimeError):
                return Folded.of(self, precision).detect
        return autocast(precision, weight.device)(self.detect)

    def fused(self) -> "Detector":
        """A copy for inference, with every exact folding applied. It cannot be trained or saved."""
        model = copy_module(self)
        if not model.is_fused:
            fold_layers(model)
        model.is_fused = True
        return model.eval()

    def save(self, path: str | Path) -> None:
        """Write a safetensors file from which `load_model` rebuilds this model. Atomic, and safe on every rank."""
        if self.is_fused:
            raise UserError("A fused model is not saved. Save the original, and call fused() after loading it.")
        if Path(path).is_dir():
            raise UserError(f"{path} is a folder. Name a file, such as {Path(path, 'model.safetensors')}.")
        self.require_finite("The model was not saved")
        tensors = self.nodes.state_dict()
        stored = StoredModel(self.graph, self.num_classes, self.class_names, self.imgsz, self.origin, tensors)
        write_safetensors(Path(path), stored)

    def save_network(self, path: str | Path) -> None:
        """Write the network, without weights or classes, as a YAML file that `build_model` reads."""
        write_graph(Path(path), self.graph)

    def size_or_default(self, imgsz: int | None) -> int:
        size = (self.imgsz or DEFAULT_IMGSZ) if imgsz is None else imgsz
        self.check_size(size)
        return size

    def labels_of(self, classes: Collection[int | str]) -> list[int]:
        """The labels of classes given by name or by number."""
        known = {str(label): label for label in range(self.num_classes)}
        names = {name: label for label, name in enumerate(self.label_names)}
        labels = []
        for each in [classes] if isinstance(classes, str) else classes:
            label = names.get(each, known.get(each)) if isinstance(each, str) else known.get(str(each))
            if label is None:
                raise UserError(f"The model has no class '{each}'. Its classes are: {listed(self.label_names, 20)}.")
            labels.append(label)
        return labels

    def class_order(self, num_classes: int, class_names: Sequence[str] | None) -> list[int]:
        """For each of this model's labels, a data set's label for the same class. Refuses other classes."""
        ours, theirs = (each and list(map(clean_name, each)) for each in (self.class_names, class_names))
        if num_classes == self.num_classes:
            if not ours or not theirs or ours == theirs:
                return list(range(num_classes))
            if set(ours) == set(theirs) and len(set(ours)) == num_classes:
                return [theirs.index(name) for name in ours]
        raise UserError(
            f"The model and the data have different classes: the model has {self.num_classes} "
            f"({listed(ours or ['unnamed'])}), the data {num_classes} ({listed(theirs or ['unnamed'])})."
        )

    def adopt_classes(self, num_classes: int, class_names: Sequence[str] | None) -> None:
        """Take the names of the classes that are about to be learnt."""
        if num_classes != self.num_classes:
            raise UserError(
                f"The model has {self.num_classes} classes, but the data has {num_classes}. "
                "Build it with class_names=data.class_names or num_classes=data.num_classes."
            )
        if class_names is not None:
            if self.class_names not in (None, list(class_names)):
                warnings.warn(f"The model's classes now take the data's names: {listed(class_names)}.", stacklevel=2)
            self.class_names = list(class_names)

    def require_finite(self, consequence: str) -> None:
        if (key := first_not_finite(self.nodes.state_dict())) is not None:
            raise NotFinite(f"{consequence}: {key} is not finite. Try a lower rate, or float32.")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode for a while, after which every module has the mode that it had."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            yield
        finally:
            for module, mode in modes:
                module.training = mode
