"""Box geometry and suppression. Boxes are (x1, y1, x2, y2) in pixels."""

import math
import warnings
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor
from torchvision.ops import nms

from yolomods.errors import UserError

EPS = 1e-7
MAX_CANDIDATES = 30_000
PAD_VALUE = 114


class Detections(TypedDict):
    """One picture's detections, best first: (N, 4) boxes, (N,) scores and (N,) int64 labels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def select(found: Detections, rows: Tensor | slice) -> Detections:
    return {"boxes": found["boxes"][rows], "scores": found["scores"][rows], "labels": found["labels"][rows]}


def on_cpu(found: Detections) -> Detections:
    return {"boxes": found["boxes"].cpu(), "scores": found["scores"].cpu(), "labels": found["labels"].cpu()}


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """CIoU = IoU - rho^2/d^2 - alpha*v between broadcast (..., 4) boxes (arXiv 1911.08287). Finite for flat boxes."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    a_width, a_height = ax2 - ax1, ay2 - ay1 + EPS
    b_width, b_height = bx2 - bx1, by2 - by1 + EPS
    overlap = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0) * (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    iou = overlap / (a_width * a_height + b_width * b_height - overlap + EPS)
    diagonal = (ax2.maximum(bx2) - ax1.minimum(bx1)) ** 2 + (ay2.maximum(by2) - ay1.minimum(by1)) ** 2 + EPS
    distance = ((ax1 + ax2 - bx1 - bx2) ** 2 + (ay1 + ay2 - by1 - by2) ** 2) / 4
    aspect = (4 / math.pi**2) * (torch.atan2(a_width, a_height) - torch.atan2(b_width, b_height)) ** 2
    alpha = (aspect / (1 - iou + aspect + EPS)).detach()
    return iou - distance / diagonal - alpha * aspect


class Letterbox(NamedTuple):
    """Where a picture lies on a square canvas, centred, with its long side scaled to the canvas's."""

    source_width: int
    source_height: int
    width: int
    height: int
    left: int
    top: int

    @classmethod
    def fit(cls, source_width: int, source_height: int, size: int) -> "Letterbox":
        scale = size / max(source_width, source_height)
        width, height = max(round(source_width * scale), 1), max(round(source_height * scale), 1)
        return cls(source_width, source_height, width, height, (size - width) // 2, (size - height) // 2)

    def to_canvas(self, boxes: Tensor) -> Tensor:
        return boxes * boxes.new_tensor(self.scale) + boxes.new_tensor([self.left, self.top] * 2)

    def to_source(self, boxes: Tensor) -> Tensor:
        """Undo the letterbox, and clip to the picture."""
        moved = (boxes - boxes.new_tensor([self.left, self.top] * 2)) / boxes.new_tensor(self.scale)
        return moved.clamp(min=0).minimum(boxes.new_tensor([self.source_width, self.source_height] * 2))

    def restore(self, found: Detections) -> Detections:
        """Detections in source pixels, on the CPU, without those that lie wholly in the padding."""
        restored = on_cpu(found)
        restored["boxes"] = boxes = self.to_source(restored["boxes"])
        return select(restored, (boxes[:, 2:] > boxes[:, :2]).all(1))

    @property
    def scale(self) -> list[float]:
        """The factor from source to canvas for each of a box's four coordinates."""
        return [self.width / self.source_width, self.height / self.source_height] * 2


def suppress(
    boxes: Tensor, scores: Tensor, *, conf: float, iou: float, max_det: int | None = None, multi_label: bool = False
) -> Detections:
    """Greedy per-class suppression of one picture's (anchors, 4) boxes and (anchors, classes) scores.

    Each anchor offers its best class or, with `multi_label`, every class above `conf`.
    """
    # NaN fails every comparison, so it would pass for "nothing found".
    if not (scores.isfinite().all() and boxes.isfinite().all()):
        raise UserError("The model gives values that are not finite: its training has diverged.")
    if multi_label:
        anchors, labels = (scores > conf).nonzero(as_tuple=True)
    else:
        best, best_labels = scores.max(1)
        (anchors,) = (best > conf).nonzero(as_tuple=True)
        labels = best_labels[anchors]
        if len(anchors) > MAX_CANDIDATES:
            warnings.warn(f"Only the best {MAX_CANDIDATES:,} candidates are considered. Raise conf.", stacklevel=2)
    order = scores[anchors, labels].argsort(descending=True, stable=True)[:MAX_CANDIDATES]
    anchors, labels = anchors[order], labels[order]
    boxes, scores = boxes[anchors].float(), scores[anchors, labels].float()
    survives = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        (members,) = (labels == label).nonzero(as_tuple=True)
        survives[members[nms(boxes[members], scores[members], iou)]] = True
    return select({"boxes": boxes, "scores": scores, "labels": labels}, survives.nonzero()[:max_det, 0])
