"""The detection head, its assigner and its loss. Each can be used alone."""

from yolomods.heads.assigner import Assignment, Targets, TaskAlignedAssigner
from yolomods.heads.detect import DetectHead
from yolomods.heads.loss import DetectionLoss, Losses, distribution_focal_loss
from yolomods.heads.output import HeadOutput, decode, make_anchors

__all__ = [
    "Assignment", "DetectHead", "DetectionLoss", "HeadOutput", "Losses", "Targets", "TaskAlignedAssigner",
    "decode", "distribution_focal_loss", "make_anchors",
]  # fmt: skip
