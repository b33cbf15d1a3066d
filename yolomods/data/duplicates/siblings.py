"""Roboflow's augmented siblings: `NAME_jpg.rf.HASH.jpg`, several for one NAME.

The name alone proves nothing, because uploads from different folders share names such as `1_jpg`.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yolomods.data.dataset import Split
from yolomods.data.images import read_resized

Matrix = NDArray[np.float64]

SIDE = 320
LEAST_MATCHES = 10
# Of the boxes that land inside the other picture, the share that must land on one of its boxes.
AGREEING_BOXES = 0.5

_EXPORTED = re.compile(r"(.+?)[._-]rf[._-][0-9a-zA-Z]+[._]")


def source_name(file_name: str) -> str | None:
    """The name under which an exported picture was uploaded, also after several exports."""
    match = _EXPORTED.match(file_name)
    return match[1] if match else None


def are_siblings(split: Split, first: int, second: int) -> bool:
    """Whether one picture can be laid over the other, with its boxes on the other's boxes."""
    loaded = [read_resized(split.path(index), SIDE) for index in (first, second)]
    one, other = (cv2.normalize(_grey(pixels), np.empty(0), 0, 255, cv2.NORM_MINMAX) for pixels, _ in loaded)
    boxes = [split.truth(index).boxes * place.scale for index, (_, place) in zip((first, second), loaded, strict=True)]
    return any(_boxes_agree(boxes[0], boxes[1], matrix, other.shape) for matrix in _overlays(one, other))


def _grey(pixels: NDArray[np.uint8]) -> NDArray[Any]:
    # The median removes the specks that Roboflow calls noise.
    return cv2.medianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), 3)


def _overlays(one: NDArray[Any], other: NDArray[Any]) -> Iterator[Matrix]:
    """Affine maps under which `one` matches `other`."""
    # A low threshold, for smooth subjects.
    finder = cv2.SIFT.create(nfeatures=600, contrastThreshold=0.01)
    features = cache(lambda: finder.detectAndCompute(other, None))
    mirror = np.array([[-1, 0, one.shape[1]], [0, 1, 0], [0, 0, 1]], np.float64)
    for picture, before in ((one, np.eye(3)), (np.ascontiguousarray(one[:, ::-1]), mirror)):
        if (matrix := _by_features(finder.detectAndCompute(picture, None), features())) is not None:
            yield matrix @ before


def _by_features(one: Any, other: Any) -> Matrix | None:
    if min(len(one[0]), len(other[0])) < LEAST_MATCHES:
        return None
    matches = [
        best for best, rival in cv2.BFMatcher().knnMatch(one[1], other[1], 2) if best.distance < 0.8 * rival.distance
    ]
    points = {other[0][each.trainIdx].pt: one[0][each.queryIdx].pt for each in matches}
    if len(points) < LEAST_MATCHES:
        return None
    sources, targets = np.array(list(points.values()), np.float32), np.array(list(points), np.float32)
    matrix, inliers = cv2.estimateAffine2D(sources, targets, ransacReprojThreshold=2)
    if matrix is None or inliers.sum() < LEAST_MATCHES:
        return None
    stretches = np.linalg.svd(matrix[:, :2], compute_uv=False)
    return np.vstack((matrix, [0, 0, 1])) if stretches.min() > 0.25 and stretches.max() < 4 else None


def _boxes_agree(boxes: NDArray[Any], others: NDArray[Any], matrix: Matrix, shape: tuple[int, ...]) -> bool:
    """Tells siblings from two pictures of one fixed camera, which agree in their background alone."""
    if not (len(boxes) and len(others)):
        return len(boxes) == len(others)
    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2 @ matrix[:2, :2].T + matrix[:2, 2])[:500]
    centres = centres[((centres > 0) & (centres < shape[1::-1])).all(1), None]
    offsets = np.abs(centres - (others[:, :2] + others[:, 2:]) / 2)
    hits = (offsets <= (others[:, 2:] - others[:, :2]) / 4 + 1).all(2).any(1)
    return bool(hits.sum() >= AGREEING_BOXES * len(hits))
