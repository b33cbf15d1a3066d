"""Average precision by pycocotools, and the best operating point from its matches."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolomods.boxes import Detections
from yolomods.data.dataset import Truth
from yolomods.errors import UserError
from yolomods.evaluation.scores import ClassScores, Scores

Floats = NDArray[np.float64]

COCO_CAP = 100
CROWDED_CAP = 500


def detection_cap(most_labels: int) -> int:
    """Detections scored per picture and class. COCO's 100 would fail even a perfect result on a crowded picture."""
    return COCO_CAP if most_labels <= COCO_CAP else max(CROWDED_CAP, 2 * most_labels)


def score_detections(
    truths: Sequence[Truth], detections: Sequence[Detections], class_names: Sequence[str], max_det: int | None = None
) -> Scores:
    """Score each picture's detections against its truth, both in the same pixels."""
    if not all(found["boxes"].isfinite().all() and found["scores"].isfinite().all() for found in detections):
        raise UserError("Detections that are not finite cannot be scored.")
    labels = [truth.wanted()[1] for truth in truths]
    counts = np.bincount(np.concatenate([np.zeros(0, np.int64), *labels]), minlength=len(class_names))
    if not counts.any():
        raise UserError("There are no labelled boxes to score against.")
    if len(counts) > len(class_names):
        raise UserError(f"The labels reach class {len(counts) - 1}, but there are only {len(class_names)} classes.")
    max_det = max_det or detection_cap(max(len(truth.labels) for truth in truths))
    (present,) = counts.nonzero()
    run = _run_pycocotools(truths, detections, present.tolist(), max_det)

    # Axes: IoU threshold, recall, class, size. Read directly, because `summarize` assumes a cap of 100.
    precision = run.eval["precision"][..., 0]
    confidence, at_best = _best_operating_point(run, counts[present])
    classes = [ClassScores(name, 0) for name in class_names]
    for column, label in enumerate(present.tolist()):
        ap, ap50 = float(precision[:, :, column, 0].mean()), float(precision[0, :, column, 0].mean())
        classes[label] = ClassScores(class_names[label], int(counts[label]), ap, ap50, *at_best[:, column].tolist())
    curves = np.full((len(class_names), precision.shape[1]), np.nan)
    curves[present] = precision[0, :, :, 0].T
    mean_precision, mean_recall, mean_f1 = at_best.mean(1).tolist()
    return Scores(
        map=float(precision[..., 0].mean()),
        map50=float(precision[0, ..., 0].mean()),
        map75=float(precision[5, ..., 0].mean()),
        map_small=_mean_where_labelled(precision[..., 1]),
        map_medium=_mean_where_labelled(precision[..., 2]),
        map_large=_mean_where_labelled(precision[..., 3]),
        precision=mean_precision,
        recall=mean_recall,
        f1=mean_f1,
        confidence=confidence,
        images=len(truths),
        labels=int(counts.sum()),
        max_det=max_det,
        classes=classes,
        precision_curves=curves,
    )


def _run_pycocotools(
    truths: Sequence[Truth], detections: Sequence[Detections], labels: list[int], max_det: int
) -> COCOeval:
    true_rows, found_rows = [], []
    for image, (truth, found) in enumerate(zip(truths, detections, strict=True), 1):
        for box, label, ignored, area in zip(*(column.tolist() for column in truth), strict=True):
            true_rows.append({**_row(image, box, label), "area": area, "iscrowd": int(ignored)})
        for box, label, score in zip(
            found["boxes"].tolist(), found["labels"].tolist(), found["scores"].tolist(), strict=True
        ):
            found_rows.append({**_row(image, box, label), "score": score})
    with redirect_stdout(io.StringIO()):
        run = COCOeval(_index(true_rows, len(truths), labels), _index(found_rows, len(truths), labels), "bbox")
        run.params.maxDets = [max_det]
        run.evaluate()
        run.accumulate()
    return run


def _row(image: int, box: list[float], label: int) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    return {"image_id": image, "category_id": label, "bbox": [*box[:2], width, height], "area": width * height}


def _index(rows: list[dict[str, Any]], images: int, labels: list[int]) -> COCO:
    index = COCO()
    index.dataset = {
        "images": [{"id": image + 1} for image in range(images)],
        "categories": [{"id": label} for label in labels],
        # From 1, because pycocotools takes id 0 for "unmatched".
        "annotations": [{**row, "id": number} for number, row in enumerate(rows, 1)],
    }
    index.createIndex()
    return index


def _mean_where_labelled(precision: Floats) -> float | None:
    labelled = precision[precision >= 0]
    return float(labelled.mean()) if labelled.size else None


def _best_operating_point(run: COCOeval, label_counts: NDArray[np.int64]) -> tuple[float, Floats]:
    """The confidence with the highest mean F1 at IoU 0.5, and (3, classes) precision, recall and F1 there."""
    images, sizes = len(run.params.imgIds), len(run.params.areaRng)
    hits, misses = [], []
    for column in range(len(label_counts)):
        start = column * sizes * images
        matches = [each for each in run.evalImgs[start : start + images] if each is not None]
        scores = np.concatenate([each["dtScores"] for each in matches])
        matched = np.concatenate([each["dtMatches"][0] > 0 for each in matches])
        counted = ~np.concatenate([each["dtIgnore"][0] for each in matches]).astype(bool)
        hits.append(np.sort(scores[matched & counted]))
        misses.append(np.sort(scores[~matched & counted]))

    # F1 can only peak at the score of a correct detection.
    peaks = np.unique(np.concatenate(hits))
    if not len(peaks):
        return 0.0, np.zeros((3, len(label_counts)))

    def measure(column: int, thresholds: Floats) -> Floats:
        true, false = (len(each) - np.searchsorted(each, thresholds) for each in (hits[column], misses[column]))
        labels = label_counts[column]
        return np.stack((true / np.maximum(true + false, 1), true / labels, 2 * true / (true + false + labels)))

    columns = range(len(label_counts))
    best = peaks[np.argmax(sum(measure(column, peaks)[2] for column in columns))]
    return float(best), np.concatenate([measure(column, np.array([best])) for column in columns], 1)
