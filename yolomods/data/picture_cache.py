"""A split's resized pictures, kept once in memory for all of a loader's workers."""

import mmap
from typing import Any

import numpy as np

from yolomods.boxes import Letterbox
from yolomods.data.dataset import Split
from yolomods.data.images import Pixels, read_resized


class PictureCache:
    """The first pictures that fit into `limit` bytes each have a fixed place, so the workers need no lock.

    The memory is anonymous: it is taken only as it fills, and a container's small /dev/shm does not limit it.
    Workers that are not forked cannot share it, and each keep one part in `workers` of the limit for themselves.
    """

    def __init__(self, split: Split, imgsz: int, limit: int, workers: int = 1) -> None:
        self.split, self.imgsz, self.limit, self.workers = split, imgsz, limit, workers
        sizes = split.pictures.sizes
        # A byte that says "filled", then room for the pixels however their sides round.
        lengths = 1 + 3 * np.ceil(sizes * imgsz / sizes.max(1, keepdims=True)).astype(np.int64).prod(1)
        ends = lengths.cumsum()
        self._starts = np.concatenate(([0], ends[ends <= limit]))
        self._memory = np.frombuffer(mmap.mmap(-1, max(int(self._starts[-1]), 1)), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureCache, (self.split, self.imgsz, self.limit // max(self.workers, 1))

    def __getitem__(self, index: int) -> tuple[Pixels, Letterbox]:
        """As `read_resized`. The pixels are read-only."""
        if index + 1 >= len(self._starts):
            return read_resized(self.split.path(index), self.imgsz)
        width, height = self.split.pictures.sizes[index].tolist()
        place, room = Letterbox.fit(width, height, self.imgsz), self._memory[self._starts[index] :]
        kept = room[1 : 1 + 3 * place.height * place.width].reshape(place.height, place.width, 3)
        if not room[0]:
            pixels, found = read_resized(self.split.path(index), self.imgsz)
            if found != place:
                return pixels, found
            kept[:] = pixels
            room[0] = 1
        kept.flags.writeable = False
        return kept, place
