"""Letterboxing, batching, and the way back to source pixels."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from torch import Tensor

from yolomods.boxes import Detections
from yolomods.data.images import Picture, as_batch, pad_to_square, read_resized


def detect_in_pictures(
    detect: Callable[[Tensor], list[Detections]], pictures: Iterable[Picture], imgsz: int, batch_size: int
) -> Iterator[Detections]:
    """Each picture's detections in its own pixels. `detect` is given uint8 batches of shape (B, 3, imgsz, imgsz)."""
    remaining = iter(pictures)
    while resized := [read_resized(picture, imgsz) for picture in islice(remaining, batch_size)]:
        batch = as_batch([pad_to_square(pixels, place, imgsz) for pixels, place in resized])
        for (_, place), found in zip(resized, detect(batch), strict=True):
            yield place.restore(found)
