"""A batch's detections and truth, in the form in which they are scored."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolomods.boxes import Detections, on_cpu, select
from yolomods.data.dataset import Truth
from yolomods.errors import NotFinite, listed
from yolomods.heads import Targets
from yolomods.inference.predictor import Predictor
from yolomods.inference.tiles import detect_in_tiles
from yolomods.tiling import Tiling

SCORING_CONF = 0.001
SCORING_IOU = 0.7
KEPT_PER_PICTURE = 300
TILES_PER_BATCH = 8


def collect(
    model: Predictor, images: Tensor, targets: Targets, max_det: int, class_order: Sequence[int] | None = None
) -> list[tuple[Truth, Detections]]:
    """Detect, and pair the results with their truth: in source pixels if a target has its `truth`.

    `class_order` turns the model's labels into the data's.
    """
    most = max(max_det, KEPT_PER_PICTURE)
    detect = partial(model.detect, conf=SCORING_CONF, iou=SCORING_IOU, max_det=most, multi_label=True)
    try:
        if "tiles" in targets[0]:
            imgsz, *tiling = targets[0]["tiles"]
            options = Tiling(*tiling), imgsz, TILES_PER_BATCH, model.least_side
            tiled = (detect_in_tiles(detect, each["file_name"], *options, multi_label=True) for each in targets)
            batch = [select(found, slice(most)) for found in tiled]
        else:
            batch = detect(images)
    except NotFinite as error:
        raise NotFinite(f"{error} The batch held: {listed(picture_names(targets), len(targets))}.") from None
    pairs = []
    for found, target in zip(map(on_cpu, batch), targets, strict=True):
        if class_order is not None:
            found["labels"] = torch.tensor(class_order)[found["labels"]]
        if "letterbox" in target:
            pairs.append((target["truth"], target["letterbox"].restore(found)))
        else:
            pairs.append((target["truth"] if "tiles" in target else _plain_truth(target), found))
    return pairs


def picture_names(targets: Targets) -> list[str]:
    """For messages. Someone else's loader may give only an `image_id`, or nothing."""

    def name(place: int, target: Mapping[str, Any]) -> str:
        if "file_name" in target:
            return str(target["file_name"])
        return f"image_id {target['image_id']}" if "image_id" in target else f"number {place} of the batch"

    return [name(*each) for each in enumerate(targets, 1)]


def _plain_truth(target: Mapping[str, Any]) -> Truth:
    """The truth in a target from someone else's loader, with torchvision's optional `iscrowd`."""
    boxes = torch.as_tensor(target["boxes"]).float().reshape(-1, 4).numpy(force=True)
    labels = torch.as_tensor(target["labels"]).long().reshape(-1).numpy(force=True)
    ignored = torch.as_tensor(target.get("iscrowd", np.zeros(len(labels)))).bool().numpy(force=True)
    return Truth(boxes, labels, ignored, (boxes[:, 2:] - boxes[:, :2]).prod(1))
