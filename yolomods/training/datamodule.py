"""A folder of labelled pictures as a Lightning data module."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, DistributedSampler

from yolomods.data.augmentation import build_augmentations
from yolomods.data.dataset import Split
from yolomods.data.discover import read_dataset
from yolomods.data.samples import Item, ScoringSamples, TrainingSamples, collate
from yolomods.errors import UserError, require_at_least
from yolomods.hardware import default_workers
from yolomods.training.length import planned_epochs
from yolomods.training.recipe import make_recipe

CACHE_BYTES = 2**30


class EpochSampler(DistributedSampler[tuple[int, int]]):
    """Shuffles, and yields (epoch, index), so that workers know the epoch without sharing any state.

    It is a DistributedSampler on one device too: Lightning would replace any other kind.
    """

    def __iter__(self) -> Iterator[tuple[int, int]]:
        indices: Iterator[Any] = super().__iter__()
        return ((self.epoch, index) for index in indices)


class DetectionDataModule(LightningDataModule):
    """Reads YOLO, Pascal VOC or COCO data, and serves uint8 batches of `(images, targets)`.

    Args:
        data: The data set's folder, `data.yaml` or COCO JSON file.
        imgsz: The side of the square pictures that the network sees.
        batch_size: Pictures per batch on each device.
        augment: Augmentations to add to the recipe's or to adjust, such as `"rotation"` or `"mosaic(p=0.5)"`.
        workers: Loader processes per device. By default chosen from the number of cores.
        seed: Decides the order and the augmentation. By default that of `lightning.seed_everything`, or 0.
        train_split: The split to learn from.
        val_split: The split to score during training.
        test_split: The split that `Trainer.test` scores.
        data_format: `yolo`, `voc` or `coco`, for a folder that holds more than one.
    """

    def __init__(
        self,
        data: str | Path,
        imgsz: int = 640,
        batch_size: int = 16,
        *,
        augment: Sequence[str] = (),
        workers: int | None = None,
        seed: int | None = None,
        train_split: str = "train",
        val_split: str = "val",
        test_split: str = "test",
        data_format: str | None = None,
    ) -> None:
        super().__init__()
        self.imgsz, self.batch_size, self.workers = imgsz, batch_size, workers
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        require_at_least(1, batch=batch_size)
        require_at_least(0, seed=self.seed, workers=workers)
        self.augment = (augment,) if isinstance(augment, str) else tuple(augment)
        build_augmentations(self.augment)
        self.split_names = {"train": train_split, "val": val_split, "test": test_split}
        self.dataset = read_dataset(data, data_format)

    @property
    def num_classes(self) -> int:
        return self.dataset.num_classes

    @property
    def class_names(self) -> Sequence[str] | None:
        return self.dataset.class_names

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.require_splits(validation=self.trainer is None or bool(self.trainer.limit_val_batches))
        for line in self.dataset.notes.lines():
            rank_zero_info(line)

    def require_splits(self, validation: bool = True) -> None:
        """Refuse, before the first step, splits that cannot be trained on or scored."""
        for use in ("train", "val") if validation else ("train",):
            self._split(use)

    def train_dataloader(self) -> DataLoader[Item]:
        trainer = self.trainer
        module = trainer.lightning_module if trainer else None
        recipe = getattr(module, "recipe", make_recipe())
        samples = TrainingSamples(
            self._split("train"),
            self.imgsz,
            build_augmentations([*recipe.augment, *self.augment]),
            self.seed,
            cache_bytes=CACHE_BYTES // max(self._workers(), 1),
        )
        processes, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        # The sampler adds the epoch to its seed, of which 32 bits count, so seeds are spread far apart.
        sampler = EpochSampler(samples, processes, rank, seed=(self.seed << 24) % (2**32 - 5))
        loader = self._loader(samples, sampler)
        if trainer:
            # On resuming, workers start before Lightning has restored its count of epochs.
            sampler.set_epoch(max(getattr(module, "resumed_epoch", 0), trainer.current_epoch))
            samples.mosaic_until = planned_epochs(trainer, recipe, len(loader), self.batch_size) - recipe.close_mosaic
        return loader

    def val_dataloader(self) -> DataLoader[Item]:
        return self._loader(ScoringSamples(self._split("val"), self.imgsz))

    def test_dataloader(self) -> DataLoader[Item]:
        return self._loader(ScoringSamples(self._split("test"), self.imgsz))

    def _split(self, use: str) -> Split:
        name = self.split_names[use]
        split = self.dataset.split(name, "test_split=" if use == "test" else f"--{use}-split ({use}_split=)")
        if split.objects.ignored.all():
            raise UserError(f"The split '{name}' of {self.dataset.root} has no labelled boxes.")
        return split

    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _workers(self) -> int:
        devices = self.trainer.num_devices if self.trainer else 1
        return default_workers(self._device(), devices) if self.workers is None else self.workers

    def _loader(
        self, samples: TrainingSamples | ScoringSamples, sampler: EpochSampler | None = None
    ) -> DataLoader[Item]:
        workers = self._workers()
        return DataLoader(
            samples,
            self.batch_size,
            sampler=sampler,
            num_workers=workers,
            collate_fn=collate,
            pin_memory=self._device().type == "cuda",
            persistent_workers=workers > 0,
            worker_init_fn=_single_threaded,
        )


def _single_threaded(worker: int) -> None:
    cv2.setNumThreads(0)
