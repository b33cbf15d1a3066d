"""A split's resized pictures, kept once for all of a loader's workers."""

import mmap
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolomods.boxes import Letterbox
from yolomods.data.dataset import Split
from yolomods.data.images import Pixels, read_resized


class PictureCache:
    """Pictures with their long side at `sides`, one for all or one each. The first to fit into `limit` bytes are kept.

    Each has a fixed place, so the workers need no lock. More go into a nameless temporary file, of up to
    `disk_share` of the free space.
    Workers that are not forked cannot share either, and each keep one part in `workers` for themselves.
    """

    def __init__(
        self, split: Split, sides: int | NDArray[np.int64], limit: int, workers: int = 1, disk_share: float = 0
    ) -> None:
        self.split, self.sides, self.limit = split, np.broadcast_to(sides, len(split)), limit
        self.workers, self.disk_share = max(workers, 1), disk_share
        sizes = split.pictures.sizes
        # A byte that says "filled", then room for the pixels however their sides round.
        scaled = sizes * self.sides[:, None] / sizes.max(1, keepdims=True)
        lengths = 1 + 3 * np.ceil(scaled).astype(np.int64).prod(1)
        memory = _Shelf(lengths, limit, on_disk=False)
        free = shutil.disk_usage(tempfile.gettempdir()).free if disk_share else 0
        disk = _Shelf(lengths[len(memory) :], disk_share * free, on_disk=True)
        self._memory, self._disk, self.disk_bytes = memory, disk, int(disk.starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureCache, (self.split, self.sides, self.limit // self.workers, 1, self.disk_share / self.workers)

    def __getitem__(self, index: int) -> tuple[Pixels, Letterbox]:
        """As `read_resized`. The pixels are read-only."""
        path, side = self.split.path(index), int(self.sides[index])
        shelf, slot = (self._memory, index) if index < len(self._memory) else (self._disk, index - len(self._memory))
        if slot >= len(shelf):
            return read_resized(path, side)
        width, height = self.split.pictures.sizes[index].tolist()
        place, room = Letterbox.fit(width, height, side), shelf.bytes[shelf.starts[slot] :]
        if not room[0]:
            pixels, found = read_resized(path, side)
            if found == place:
                shelf.fill(slot, pixels)
            return pixels, found
        kept = room[1 : 1 + 3 * place.height * place.width].reshape(place.height, place.width, 3)
        kept.flags.writeable = False
        return kept, place


class _Shelf:
    """Slots in a file with no name. It takes room only as it fills, and a container's small /dev/shm is no limit."""

    def __init__(self, lengths: NDArray[np.int64], limit: float, on_disk: bool) -> None:
        ends = lengths.cumsum()
        self.starts = np.concatenate(([0], ends[ends <= limit]))
        if not len(self):
            return
        if hasattr(os, "memfd_create") and not on_disk:
            self._file = os.memfd_create("pictures")
        else:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, int(self.starts[-1]))
        self.bytes = np.frombuffer(mmap.mmap(self._file, 0), np.uint8)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def fill(self, slot: int, pixels: Pixels) -> None:
        start = int(self.starts[slot])
        if not hasattr(os, "pwrite"):
            self.bytes[start + 1 : start + 1 + pixels.size] = pixels.ravel()
            self.bytes[start] = 1
            return
        # Through the mapping, every page would be a fault of its own, and a full disk would kill the process.
        with suppress(OSError):
            if os.pwrite(self._file, pixels.data, start + 1) == pixels.size:
                os.pwrite(self._file, b"\1", start)
