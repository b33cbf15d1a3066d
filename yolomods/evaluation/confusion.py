"""Which classes are taken for which."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import box_iou

from yolomods.boxes import Detections, select
from yolomods.data.dataset import Truth

MATCH_IOU = 0.5


def confusion_matrix(
    truths: Sequence[Truth], detections: Sequence[Detections], num_classes: int, conf: float
) -> NDArray[np.int64]:
    """Counts by (true class, predicted class). The last row holds false alarms, and the last column misses.

    Best first, each detection of at least `conf` takes the free label, of any class, that it overlaps most.
    """
    counts = np.zeros((num_classes + 1, num_classes + 1), np.int64)
    for truth, found in zip(truths, detections, strict=True):
        found = select(found, found["scores"] >= conf)
        boxes, labels = truth.wanted()
        overlaps, free = box_iou(found["boxes"], torch.from_numpy(boxes)).numpy(), np.ones(len(labels), np.bool_)
        for index in found["scores"].argsort(descending=True, stable=True).tolist():
            available, predicted = overlaps[index] * free, int(found["labels"][index])
            if available.max(initial=0) >= MATCH_IOU:
                free[available.argmax()] = False
                counts[labels[available.argmax()], predicted] += 1
            elif not _lies_in(found["boxes"][index].numpy(), truth.boxes[truth.ignored & (truth.labels == predicted)]):
                counts[-1, predicted] += 1
        counts[:-1, -1] += np.bincount(labels[free], minlength=num_classes)
    return counts


def _lies_in(box: NDArray[np.float32], regions: NDArray[np.float32]) -> bool:
    """Whether half of a box lies in one ignored region, which is how COCO excuses it."""
    shared = (np.minimum(box[2:], regions[:, 2:]) - np.maximum(box[:2], regions[:, :2])).clip(0).prod(1)
    return bool((shared >= MATCH_IOU * (box[2:] - box[:2]).prod()).any())
