"""The anchors inside each box, found on the host, in time that grows with their number alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def anchors_inside(boxes: NDArray[Any], anchors: NDArray[Any]) -> tuple[Indices, Indices]:
    """The box and the anchor of each pair in which the anchor lies strictly inside, by box and then by anchor."""
    (xs, column_of), (ys, row_of) = (np.unique(values, return_inverse=True) for values in anchors.T)
    # In reading order, the anchors that a box holds in one row lie side by side.
    places = row_of * len(xs) + column_of
    order = places.argsort(kind="stable")
    places = places[order]
    left, top, right, bottom = (boxes[:, side] for side in range(4))
    box, row = spans(ys.searchsorted(top, "right"), ys.searchsorted(bottom))
    first, end = (row * len(xs) + column[box] for column in (xs.searchsorted(left, "right"), xs.searchsorted(right)))
    run, place = spans(places.searchsorted(first), places.searchsorted(end))
    return np.divmod(np.sort(box[run] * len(anchors) + order[place]), len(anchors))


def spans(starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """All of `range(start, end)` for each start and end, with the index of the range that each number is from."""
    lengths = (ends - starts).clip(min=0)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) + (starts - lengths.cumsum() + lengths)[owners]
