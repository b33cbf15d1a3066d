"""YOLOv8's loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import functional as F

from yolomods.boxes import complete_iou
from yolomods.heads.assigner import Assignment, Targets, TaskAlignedAssigner
from yolomods.heads.output import HeadOutput, decode, decode_boxes
from yolomods.precision import at_least_float32, no_autocast


class Losses(NamedTuple):
    """The three losses with their gains, and `total`: their sum times the number of pictures."""

    box: Tensor
    cls: Tensor
    dfl: Tensor
    total: Tensor


def distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy of (..., bins) logits against the two bins around each distance (arXiv 2006.04388)."""
    distances = distances.clamp(0, logits.shape[-1] - 1.01)
    lower = distances.long()
    upper_share = distances - lower
    log_lower, log_upper = logits.log_softmax(-1).gather(-1, torch.stack((lower, lower + 1), -1)).unbind(-1)
    return -(1 - upper_share) * log_lower - upper_share * log_upper


@dataclass(frozen=True)
class DetectionLoss:
    """CIoU and DFL over the positive anchors and BCE over all, each divided by the sum of the target scores."""

    assigner: Callable[[Tensor, Tensor, Tensor, Targets], Assignment] = field(default_factory=TaskAlignedAssigner)
    box_gain: float = 7.5
    cls_gain: float = 0.5
    dfl_gain: float = 1.5

    def __call__(self, raw: HeadOutput, targets: Targets, *, across_processes: bool = False) -> Losses:
        """With `across_processes`, every process must call this: they share the divisor."""
        with no_autocast(raw.class_logits.device):
            with torch.no_grad():
                positives = self.assigner(*decode(raw), raw.anchors, targets)
            weights = positives.weights

            class_logits = at_least_float32(raw.class_logits)
            class_targets = torch.zeros_like(class_logits)
            class_targets[positives.images, positives.anchors, positives.labels] = weights
            cls = F.binary_cross_entropy_with_logits(class_logits, class_targets, reduction="sum")

            # With no positives these sums are empty, which gives the box towers a zero gradient rather than none.
            box_logits = at_least_float32(raw.box_logits[positives.images, positives.anchors])
            strides = raw.strides[positives.anchors]
            anchors, true_boxes = raw.anchors[positives.anchors] / strides, positives.boxes / strides
            box = (weights * (1 - complete_iou(decode_boxes(box_logits, anchors, 1.0), true_boxes))).sum()
            distances = torch.cat((anchors - true_boxes[:, :2], true_boxes[:, 2:] - anchors), 1)
            dfl = (weights * distribution_focal_loss(box_logits, distances).mean(1)).sum()

            divisor = _divisor(weights.sum(), across_processes)
            box, cls, dfl = self.box_gain * box / divisor, self.cls_gain * cls / divisor, self.dfl_gain * dfl / divisor
            return Losses(box, cls, dfl, (box + cls + dfl) * len(targets))


def _divisor(weight: Tensor, across_processes: bool) -> Tensor:
    if not across_processes:
        return weight.clamp(min=1)
    # Floored after summing, so that the gradient does not depend on how the batch is divided.
    distributed.all_reduce(weight)
    return weight.clamp(min=1) / distributed.get_world_size()
