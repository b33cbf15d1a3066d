"""Which anchors learn which labelled box."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolomods.boxes import complete_iou
from yolomods.errors import UserError, require_at_least
from yolomods.precision import at_least_float32
from yolomods.registry import register_assigner

Targets = Sequence[Mapping[str, Any]]
"""For each picture, `boxes` as (N, 4) xyxy pixels and `labels` as (N,) int64 from 0."""

BOXES_PER_CHUNK = 512


class Assignment(NamedTuple):
    """One row for each positive anchor. Every other anchor is background."""

    images: Tensor
    anchors: Tensor
    boxes: Tensor
    labels: Tensor
    weights: Tensor
    """The target probability of the anchor's class, and its weight in the box losses."""


@register_assigner("task-aligned")
@dataclass(frozen=True)
class TaskAlignedAssigner:
    """Each box takes the `top_k` anchors inside it with the highest p^alpha * CIoU^beta (TOOD, arXiv 2108.07755).

    An anchor taken twice goes to the box that it overlaps most. Ties go to the lower index. When looking for the
    anchors inside a box, a side under `min_side` pixels is widened to that; 0 turns widening off.
    """

    top_k: int = 10
    alpha: float = 0.5
    beta: float = 6.0
    min_side: float = 16.0

    def __post_init__(self) -> None:
        require_at_least(1, top_k=self.top_k)
        require_at_least(0, alpha=self.alpha, beta=self.beta, min_side=self.min_side)

    @torch.no_grad()
    def __call__(self, boxes: Tensor, scores: Tensor, anchors: Tensor, targets: Targets) -> Assignment:
        """Assign, given predicted (B, A, 4) boxes and (B, A, classes) probabilities at (A, 2) anchors, in pixels."""
        boxes, scores = at_least_float32(boxes), at_least_float32(scores)
        true_images, true_boxes, true_labels = _flatten(targets, scores)

        # Everything below has one entry per (box, anchor inside it) pair, ordered by box and then by anchor.
        box, anchor = self._pairs(true_boxes, anchors)
        image = true_images[box]
        overlap = complete_iou(true_boxes[box], boxes[image, anchor]).clamp(min=0)
        alignment = scores[image, anchor, true_labels[box]] ** self.alpha * overlap**self.beta
        selected = _rank_within(box, alignment) < self.top_k

        slot = image * len(anchors) + anchor
        claims = slot.new_zeros(len(scores) * len(anchors)).index_add_(0, slot, selected.long())[slot]
        (contested,) = (claims > 1).nonzero(as_tuple=True)
        selected[contested] = _rank_within(slot[contested], overlap[contested]) == 0

        box, image, anchor, overlap, alignment = (each[selected] for each in (box, image, anchor, overlap, alignment))
        best_overlap, best_alignment = (
            values.new_zeros(len(true_boxes)).scatter_reduce_(0, box, values, "amax")[box]
            for values in (overlap, alignment)
        )
        weights = alignment * best_overlap / (best_alignment + 1e-9)
        return Assignment(image, anchor, true_boxes[box], true_labels[box], weights)

    def _pairs(self, boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The box and anchor indices of every anchor that lies strictly inside a box."""
        growth = (self.min_side - (boxes[:, 2:] - boxes[:, :2])).clamp(min=0) / 2
        widened = boxes + torch.cat((-growth, growth), 1)
        xs, ys = anchors.T.contiguous()
        pairs = []
        for number, chunk in enumerate(widened.split(BOXES_PER_CHUNK)):
            left, top, right, bottom = chunk.T.unsqueeze(2)
            inside = ((xs > left) & (xs < right) & (ys > top) & (ys < bottom)).nonzero()
            inside[:, 0] += number * BOXES_PER_CHUNK
            pairs.append(inside)
        box, anchor = torch.cat(pairs).unbind(1)
        return box, anchor


def _flatten(targets: Targets, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The picture, box and label of every labelled object in the batch."""
    batch, _, classes = scores.shape
    if len(targets) != batch:
        raise UserError(f"There are {batch} pictures but {len(targets)} targets.")
    boxes = [torch.as_tensor(target["boxes"]).reshape(-1, 4) for target in targets]
    labels = [torch.as_tensor(target["labels"]).reshape(-1).long() for target in targets]
    counts = [len(each) for each in labels]
    if counts != [len(each) for each in boxes]:
        raise UserError("Each target needs one label for each of its boxes.")
    flat_boxes, flat_labels = torch.cat(boxes).to(scores), torch.cat(labels).to(scores.device)
    if ((flat_labels < 0) | (flat_labels >= classes)).any():
        low, high = int(flat_labels.min()), int(flat_labels.max())
        raise UserError(f"Labels must run from 0 to {classes - 1} for this model, but run from {low} to {high}.")
    if not (flat_boxes.isfinite().all() and (flat_boxes[:, 2:] >= flat_boxes[:, :2]).all()):
        raise UserError("Boxes must be finite (x1, y1, x2, y2) pixels, with x1 <= x2 and y1 <= y2.")
    return torch.repeat_interleave(torch.tensor(counts)).to(scores.device), flat_boxes, flat_labels


def _rank_within(groups: Tensor, values: Tensor) -> Tensor:
    """Each value's place in its group: 0 for the highest, and earlier entries first among equals."""
    by_value = values.argsort(descending=True, stable=True)
    ordered_groups, by_group = groups[by_value].sort(stable=True)
    ranks = torch.empty_like(groups)
    group_starts = torch.searchsorted(ordered_groups, ordered_groups)
    ranks[by_value[by_group]] = torch.arange(len(groups), device=groups.device) - group_starts
    return ranks
