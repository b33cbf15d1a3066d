"""A split as PyTorch data sets: augmented for training, letterboxed for scoring."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from yolomods.boxes import Letterbox
from yolomods.data.augmentation import Augmentation, Movement, Recolouring, Rework, Sample
from yolomods.data.builtin_augmentations import Mosaic
from yolomods.data.dataset import Split
from yolomods.data.images import Pixels, as_batch, padded, read_resized
from yolomods.data.picture_cache import PictureCache
from yolomods.data.warp import Canvas, Tile, shrunk, warp

Item = tuple[Pixels, dict[str, Any]]
Batch = tuple[Tensor, list[dict[str, Any]]]


class _TargetList(list[dict[str, Any]]):
    """Leaves a worker as arrays. Each tensor would hold a file descriptor open, and a large batch has too many."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _convert, (_convert(self, Tensor.numpy), torch.from_numpy)


def _convert(targets: Sequence[dict[str, Any]], to: Callable[[Any], Any]) -> list[dict[str, Any]]:
    return [{**target, "boxes": to(target["boxes"]), "labels": to(target["labels"])} for target in targets]


def collate(items: Sequence[Item]) -> Batch:
    pixels, targets = zip(*items, strict=True)
    return as_batch(pixels), _TargetList(targets) if get_worker_info() else list(targets)


class TrainingSamples(Dataset[Item]):
    """Indexed by (epoch, index). A sample depends on those and the seed alone, whichever process makes it.

    The mosaic stops at epoch `mosaic_until`. The first epochs' samples shrink to `early_sizes`.
    Up to `cache_bytes` of resized pictures stay in memory.
    """

    def __init__(
        self,
        split: Split,
        imgsz: int,
        augmentations: Sequence[Augmentation],
        seed: int = 0,
        mosaic_until: float = float("inf"),
        cache_bytes: int = 0,
        workers: int = 1,
    ) -> None:
        self.split, self.imgsz, self.augmentations = split, imgsz, augmentations
        self.seed, self.mosaic_until = seed, mosaic_until
        self.early_sizes: Sequence[int] = ()
        self._cache = PictureCache(split, imgsz, cache_bytes, workers)

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, key: tuple[int, int] | int) -> Item:
        # Lightning's `overfit_batches` puts a plain sampler in the place of ours.
        epoch, index = key if isinstance(key, tuple) else (0, key)
        rng = np.random.default_rng((self.seed, epoch, index))
        chosen = self._choose(rng)

        def another() -> Sample:
            return self._placed(int(rng.integers(len(self))), epoch, self._choose(rng), rng)

        sample = self._placed(index, epoch, chosen, rng)
        for each in chosen:
            if isinstance(each, Rework):
                sample = each.apply(sample, rng, another)
        pixels, boxes, labels = shrunk(sample, self.early_sizes[epoch]) if epoch < len(self.early_sizes) else sample
        for each in chosen:
            if isinstance(each, Recolouring):
                pixels = each.apply(pixels, rng)
        names = {"image_id": index, "file_name": str(self.split.path(index))}
        return pixels, {"boxes": torch.from_numpy(boxes), "labels": torch.from_numpy(labels), **names}

    def _choose(self, rng: Generator) -> list[Augmentation]:
        return [each for each in self.augmentations if rng.random() < each.p]

    def _placed(self, index: int, epoch: int, chosen: Sequence[Augmentation], rng: Generator) -> Sample:
        """A picture or its mosaic, after the one warp."""
        sample, place = self._resized(index)
        mosaic = next((each for each in chosen if isinstance(each, Mosaic)), None)
        if mosaic and epoch < self.mosaic_until:
            canvas = mosaic.compose(sample, lambda: self._resized(int(rng.integers(len(self))))[0], self.imgsz, rng)
        else:
            canvas = Canvas(self.imgsz, [Tile(sample, place.left, place.top)])

        movement = np.eye(3)
        for each in chosen:
            if isinstance(each, Movement):
                movement = each.matrix(rng) @ movement
        return warp(canvas, movement, self.imgsz)

    def _resized(self, index: int) -> tuple[Sample, Letterbox]:
        pixels, place = self._cache[index]
        boxes, labels = self.split.truth(index).wanted()
        return Sample(pixels, boxes * np.array(place.scale, np.float32), labels), place


class ScoringSamples(Dataset[Item]):
    """Letterboxed pictures. Each target also says where the picture lies, and holds its truth in source pixels."""

    def __init__(self, split: Split, imgsz: int) -> None:
        self.split, self.imgsz = split, imgsz
        self.most_labels = split.most_labels

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> Item:
        pixels, place = read_resized(self.split.path(index), self.imgsz)
        truth = self.split.truth(index)
        boxes, labels = truth.wanted()
        target = {
            "boxes": place.to_canvas(torch.from_numpy(boxes)),
            "labels": torch.from_numpy(labels),
            "image_id": index,
            "file_name": str(self.split.path(index)),
            "letterbox": place,
            "truth": truth,
        }
        return padded(pixels, place, self.imgsz, self.imgsz), target
