"""The model that a command's options describe, for commands that have no data to take classes from."""

from collections.abc import Sequence
from pathlib import Path

from yolomods.build import build_model, load_model
from yolomods.model import Detector

COCO_CLASSES = 80


def chosen_model(
    model: str | Path | None,
    mods: Sequence[str] | None,
    backbone: str | None,
    weights: str | Path | None,
    num_classes: int | None = None,
) -> Detector:
    if weights is not None and not (model or mods or backbone) and num_classes is None:
        return load_model(weights)
    if weights is None and num_classes is None:
        num_classes = COCO_CLASSES
    return build_model(model, num_classes, mods=mods or (), backbone=backbone, weights=weights, seed=0)
