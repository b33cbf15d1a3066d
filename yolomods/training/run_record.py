"""What the `train` command keeps in its folder as it goes."""

import logging
from pathlib import Path
from typing import Any, cast

from lightning import LightningModule, Trainer
from PIL import Image
from torch import Tensor

from yolomods.evaluation.plots import plot_history
from yolomods.files import OutputFolder, write_csv
from yolomods.hardware import set_threads
from yolomods.inference.drawing import contact_sheet, draw_boxes
from yolomods.training.config import RunConfig
from yolomods.training.module import DetectionModule
from yolomods.training.save_weights import SaveWeights

CHECKPOINT_FILE = "last.ckpt"
COLUMNS = (
    "epoch", "lr", "train/box", "train/cls", "train/dfl",
    "val/map", "val/map50", "val/precision", "val/recall", "val/f1",
)  # fmt: skip
BATCH_PICTURES = 16
SMALLEST_PANEL = 320

log = logging.getLogger("yolomods")


class RunRecord(SaveWeights):
    """The weights, the config, one augmented batch, the history with its curves, and the resume checkpoint.

    `place` is a folder to claim, or the folder of the run that is being resumed.
    """

    def __init__(self, place: OutputFolder | Path, config: RunConfig) -> None:
        super().__init__(place if isinstance(place, Path) else Path(), config.save_every)
        self.place, self.config = place, config
        self.history: list[dict[str, float]] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Again, because Lightning's launcher has chosen a number of its own.
        set_threads(self.config.threads)
        # Only now, when every process has started and every check has passed.
        if isinstance(self.place, OutputFolder):
            if trainer.is_global_zero:
                self.folder = self.place.claim()
                self.config.write(self.folder)
                log.info("Training into %s", self.folder)
            self.folder = trainer.strategy.broadcast(self.folder)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs:
            trainer.check_val_every_n_epoch = 1
        # Otherwise an epoch without validation would repeat the last one's scores.
        trainer.callback_metrics.clear()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.current_epoch == batch_idx == 0 and trainer.is_global_zero:
            names = cast(DetectionModule, pl_module).model.label_names
            _draw_batch(batch[0], batch[1], names).save(self.folder / "train_batch.jpg", quality=90)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        row = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.history.append({"epoch": trainer.current_epoch + 1, **row})
        if trainer.is_global_zero:
            rows = ([f"{row[name]:.6g}" if name in row else "" for name in COLUMNS] for row in self.history)
            write_csv(self.folder / "history.csv", [COLUMNS, *rows])
        # Last, so that a run that stops anywhere before it does this epoch again.
        trainer.save_checkpoint(self.folder / CHECKPOINT_FILE, weights_only=False)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            plot_history(self.folder / "history.png", self.history)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]


def _draw_batch(images: Tensor, targets: list[dict[str, Any]], names: list[str]) -> Image.Image:
    side = max(images.shape[3], SMALLEST_PANEL)
    panels = [
        draw_boxes(
            Image.fromarray(image.permute(1, 2, 0).numpy(force=True)).resize((side, side)),
            (target["boxes"] * side / images.shape[3]).tolist(),
            target["labels"].tolist(),
            names,
        )
        for image, target in zip(images[:BATCH_PICTURES], targets, strict=False)
    ]
    return contact_sheet(panels, 4)
