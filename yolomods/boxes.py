"""Box geometry and suppression. Boxes are (x1, y1, x2, y2) in pixels."""

import math
import warnings
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor
from torchvision.ops import nms

from yolomods.errors import NotFinite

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


def plain_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU between broadcast (..., 4) boxes. Like the three below, it is finite for flat boxes."""
    overlap, union = _overlap_and_union(a, b)
    return overlap / union


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    """GIoU = IoU - the share of the enclosing box that neither box covers (arXiv 1902.09630)."""
    overlap, union = _overlap_and_union(a, b)
    width, height = _enclosing_sides(a, b)
    enclosing = (width * height).maximum(union)
    return overlap / union - (enclosing - union) / enclosing


def distance_iou(a: Tensor, b: Tensor) -> Tensor:
    """DIoU = IoU - rho^2/d^2: the centres' distance over the enclosing box's diagonal (arXiv 1911.08287)."""
    return plain_iou(a, b) - _centre_penalty(a, b)


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """CIoU = IoU - rho^2/d^2 - alpha*v, where v compares the boxes' shapes (arXiv 1911.08287)."""
    iou = plain_iou(a, b)
    aspect = (4 / math.pi**2) * (torch.atan2(*_sides(a)) - torch.atan2(*_sides(b))) ** 2
    alpha = (aspect / (1 - iou + aspect + EPS)).detach()
    return iou - _centre_penalty(a, b) - alpha * aspect


def _sides(box: Tensor) -> tuple[Tensor, Tensor]:
    return box[..., 2] - box[..., 0], box[..., 3] - box[..., 1] + EPS


def _overlap_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    overlap = torch.mul(*(a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).unbind(-1))
    return overlap, torch.mul(*_sides(a)) + torch.mul(*_sides(b)) - overlap + EPS


def _enclosing_sides(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return (a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])).unbind(-1)


def _centre_penalty(a: Tensor, b: Tensor) -> Tensor:
    width, height = _enclosing_sides(a, b)
    across, down = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]).unbind(-1)
    return (across**2 + down**2) / 4 / (width**2 + height**2 + EPS)


class Letterbox(NamedTuple):
    """Where a picture lies on a canvas, centred, with its long side scaled to the canvas's."""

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
        return cls(source_width, source_height, width, height, 0, 0).centred_in(size, size)

    def centred_in(self, width: int, height: int) -> "Letterbox":
        return self._replace(left=(width - self.width) // 2, top=(height - self.height) // 2)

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

    Each anchor offers its best class or, with `multi_label`, every class above `conf`. An `iou` of 1 drops none.
    """
    # NaN fails every comparison, so it would pass for "nothing found".
    if not (scores.isfinite().all() and boxes.isfinite().all()):
        raise NotFinite("The model gives values that are not finite: its training has diverged.")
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
    survives = torch.full_like(labels, iou >= 1, dtype=torch.bool)
    for label in labels.unique() if iou < 1 else ():
        (members,) = (labels == label).nonzero(as_tuple=True)
        survives[members[nms(boxes[members], scores[members], iou)]] = True
    return select({"boxes": boxes, "scores": scores, "labels": labels}, survives.nonzero()[:max_det, 0])
