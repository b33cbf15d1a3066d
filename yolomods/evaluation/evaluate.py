"""Scores a model on one split of a data set."""

from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader

from yolomods.boxes import Detections
from yolomods.data.dataset import Dataset, Split
from yolomods.data.samples import ScoringSamples, collate
from yolomods.errors import require_at_least
from yolomods.evaluation.coco import detection_cap, score_detections
from yolomods.evaluation.collect import collect
from yolomods.evaluation.scores import Scores
from yolomods.inference.predictor import Predictor
from yolomods.progress import progress
from yolomods.tiling import Tiling


@dataclass(frozen=True)
class Evaluation:
    """Scores, and the detections behind them: one entry a picture, in source pixels and the data's labels."""

    scores: Scores
    detections: list[Detections]
    dataset: Dataset
    split: Split
    imgsz: int
    tiling: Tiling | None = None


def evaluate(
    model: Predictor,
    dataset: Dataset,
    split: str = "val",
    *,
    imgsz: int | None = None,
    max_det: int | None = None,
    batch_size: int = 16,
    workers: int = 0,
    tile: bool | int | None = None,
    tile_overlap: float | None = None,
    whole_picture: bool | None = None,
) -> Evaluation:
    """Score on the model's own device. `max_det` is the number of detections scored per picture and class."""
    pictures = dataset.split(split)
    tiling, imgsz = model.tiling_and_size(imgsz, tile, tile_overlap, whole_picture)
    require_at_least(1, batch=batch_size, max_det=max_det)
    detections = detect_in_split(model, dataset, split, (tiling, imgsz), max_det, batch_size, workers)
    truths = list(map(pictures.truth, range(len(pictures))))
    scores = score_detections(truths, detections, dataset.class_names or model.label_names, max_det)
    return Evaluation(scores, detections, dataset, pictures, imgsz, tiling)


def detect_in_split(
    model: Predictor,
    dataset: Dataset,
    split: str,
    view: tuple[Tiling | None, int] | None = None,
    max_det: int | None = None,
    batch_size: int = 16,
    workers: int = 0,
) -> list[Detections]:
    """What is scored. `view` is the tiling and the size, by default the model's own."""
    class_order, pictures = model.class_order(dataset.num_classes, dataset.class_names), dataset.split(split)
    (tiling, imgsz), max_det = view or model.tiling_and_size(), max_det or detection_cap(pictures.most_labels)
    # Its own generator, so that scoring leaves the caller's random numbers alone.
    loader = DataLoader(
        ScoringSamples(pictures, imgsz, tiling),
        1 if tiling else batch_size,
        num_workers=0 if tiling else workers,
        collate_fn=collate,
        generator=torch.Generator(),
    )
    batches = progress(loader, "Scoring", "batch")
    return [found for images, targets in batches for _, found in collect(model, images, targets, max_det, class_order)]
