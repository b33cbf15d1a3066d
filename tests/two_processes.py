"""Run by `test_distributed.py`, as a script, because Lightning starts the second process by running it again."""

import sys

import torch
from helpers import PRESETS, quiet_trainer, target, tiny_model
from lightning import Trainer
from torch.utils.data import DataLoader

from yolomods import build_model
from yolomods.training import DetectionDataModule, DetectionModule


def one_step(devices):
    """The weights after one SGD step on four pictures. Frozen statistics keep the pictures independent."""
    images = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    # The second process gets pictures 1 and 3, which hold nothing.
    targets = [target([[2, 2, 30, 28], [9, 9, 31, 31]], [0, 1]), target([], [])] * 2
    items = list(zip(images, targets, strict=True))
    loader = DataLoader(items, 4 // devices, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    model = tiny_model()
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.eval()
    quiet_trainer(max_epochs=1, devices=devices).fit(DetectionModule(model, lr=0.1, clip_norm=0), loader)
    return model


if __name__ == "__main__":
    for name in PRESETS:
        data = DetectionDataModule(sys.argv[1], imgsz=96, batch_size=3)
        model = build_model(name, num_classes=data.num_classes)
        trainer = Trainer(max_epochs=1, accelerator="cpu", devices=2)
        trainer.fit(DetectionModule(model), datamodule=data)
        model.save(f"{name}.safetensors")
        model.save(f"{name}-{trainer.global_rank}.safetensors")

    one_step(devices=2).save("step.safetensors")

    module = DetectionModule(tiny_model(), optimizer="adamw", lr=0.01, accumulate=1, augment=())
    data = DetectionDataModule(sys.argv[1], imgsz=64, batch_size=2)
    quiet_trainer(max_epochs=20, check_val_every_n_epoch=20, devices=2).fit(module, datamodule=data)
    module.model.save("tiny.safetensors")
    torch.save(module.scores.as_dict(), f"scores-{module.global_rank}.pt")
