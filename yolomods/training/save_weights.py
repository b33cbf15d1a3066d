"""Keeping a run's weights."""

from pathlib import Path
from typing import cast

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from yolomods.errors import UserError, require_at_least
from yolomods.training.module import DetectionModule


class SaveWeights(Checkpoint):
    """Writes the averaged model to `last.safetensors`, to `best.safetensors` by mAP50-95, and, if `every` is set,
    to `epoch-0010.safetensors` and so on. Refuses a folder that holds another run's weights.
    """

    def __init__(self, folder: str | Path, every: int = 0) -> None:
        require_at_least(0, every=every)
        self.folder, self.every = Path(folder), every

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None and any(self.folder.glob("*.safetensors")):
            raise UserError(f"{self.folder} already holds weights, and nothing is overwritten. Choose another folder.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if cast(DetectionModule, pl_module).is_best:
            self._save(trainer, "best")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, "last")
        epoch = trainer.current_epoch + 1
        if self.every and epoch % self.every == 0:
            self._save(trainer, f"epoch-{epoch:04d}")

    def _save(self, trainer: Trainer, name: str) -> None:
        if trainer.is_global_zero:
            cast(DetectionModule, trainer.lightning_module).averaged_model.save(self.folder / f"{name}.safetensors")
