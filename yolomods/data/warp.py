"""One affine warp of a picture and its boxes."""

import cv2
import numpy as np

from yolomods.boxes import PAD_VALUE
from yolomods.data.augmentation import Matrix, Sample

MIN_SIDE = 2
MAX_ASPECT = 100
MIN_VISIBLE = 0.1


def warp(sample: Sample, movement: Matrix, size: int) -> Sample:
    """Move a square sample about its centre into a square of `size`, dropping boxes of which too little is left."""
    to_centre = _shift(-sample.pixels.shape[0] / 2)
    matrix = _shift(size / 2) @ np.diag([size, size, 1]) @ movement @ np.diag([1 / size, 1 / size, 1]) @ to_centre
    # Boxes measure from a pixel's corner, and OpenCV from its centre.
    pixel_matrix = _shift(-0.5) @ matrix @ _shift(0.5)
    pixels = cv2.warpAffine(sample.pixels, pixel_matrix[:2], (size, size), borderValue=(PAD_VALUE,) * 3)

    corners = sample.boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2) @ matrix[:2, :2].T + matrix[:2, 2]
    moved = np.concatenate((corners.min(1), corners.max(1)), 1)
    clipped = moved.clip(0, size)
    sides = clipped[:, 2:] - clipped[:, :2]
    keep = (
        (sides.min(1) > MIN_SIDE)
        & (sides.max(1) < MAX_ASPECT * sides.min(1))
        & (sides.prod(1) > MIN_VISIBLE * (moved[:, 2:] - moved[:, :2]).prod(1))
    )
    return Sample(np.asarray(pixels, np.uint8), clipped[keep].astype(np.float32), sample.labels[keep])


def shrunk(sample: Sample, size: int) -> Sample:
    pixels = cv2.resize(sample.pixels, (size, size), interpolation=cv2.INTER_AREA)
    return Sample(np.asarray(pixels, np.uint8), sample.boxes * np.float32(size / len(sample.pixels)), sample.labels)


def _shift(distance: float) -> Matrix:
    return np.array([[1, 0, distance], [0, 1, distance], [0, 0, 1]], np.float64)
