"""A whole training run, from its options to its folder of results."""

import logging
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from yolomods.build import build_model, load_model
from yolomods.errors import UserError, listed
from yolomods.evaluation.evaluate import evaluate
from yolomods.evaluation.report import write_report
from yolomods.evaluation.scores import Scores
from yolomods.files import OutputFolder
from yolomods.hardware import parse_devices, parse_precision, set_threads
from yolomods.networks.yolov8 import BACKBONE
from yolomods.plugins import load_plugins
from yolomods.training.checkpoint_io import AtomicCheckpointIO
from yolomods.training.config import RunConfig
from yolomods.training.console import EpochProgress, quiet_lightning
from yolomods.training.datamodule import DetectionDataModule
from yolomods.training.module import DetectionModule
from yolomods.training.run_record import CHECKPOINT_FILE, RunRecord

LIGHTNING_PRECISIONS: dict[str, Any] = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}
VARIANT_OPTIONS = ("mods", "backbone", "pretrained", "freeze", "box_loss", "class_loss", "assigner", "augment")

log = logging.getLogger("yolomods")


def run_training(config: RunConfig, place: OutputFolder | Path) -> tuple[Path, Scores | None]:
    """Train into a new folder, or resume the run in `place`, then score the best weights.

    Returns the folder, and on the first process the scores.
    """
    load_plugins(config.plugin)
    devices = parse_devices(config.device)
    precision = parse_precision(config.precision, devices[0])
    recipe = config.make_recipe()
    set_threads(config.threads)
    if isinstance(place, OutputFolder):
        place.check([Path(config.data)])
    checkpoint = _checkpoint_in(place) if isinstance(place, Path) else None

    data = DetectionDataModule(
        config.data,
        batch_size=config.batch,
        augment=config.augment or (),
        workers=config.workers,
        seed=config.seed,
        train_split=config.train_split,
        val_split=config.val_split,
        data_format=config.data_format,
    )
    data.require_splits()
    if isinstance(place, OutputFolder):
        place.check(data.dataset.folders())
    if checkpoint:
        model = load_model(checkpoint.with_suffix(".safetensors"))
        model.class_order(data.num_classes, data.class_names)
    else:
        model = build_model(
            config.model,
            data.num_classes,
            class_names=data.class_names,
            mods=config.mods or (),
            backbone=config.backbone,
            pretrained=config.pretrained or False,
            weights=config.weights,
            seed=config.seed,
        )
    model.freeze(config.freeze or ())
    random = [name for name in model.frozen if not (config.pretrained and name == BACKBONE)]
    if random and not (config.weights or checkpoint):
        log.warning("Frozen at their random start, with no --weights or --pretrained: %s.", listed(random))
    data.imgsz = model.size_or_default(config.imgsz)
    model.check_training_size(data.imgsz)
    # For layers of the user's own that draw random numbers as they train.
    torch.manual_seed(config.seed % 2**32)

    module, record = DetectionModule(model, recipe), RunRecord(place, replace(config, imgsz=data.imgsz))
    with quiet_lightning():
        trainer = Trainer(
            accelerator=devices[0].type,
            devices=[device.index for device in devices] if devices[0].type == "cuda" else len(devices),
            precision=LIGHTNING_PRECISIONS[precision],
            max_epochs=config.epochs,
            check_val_every_n_epoch=config.val_every,
            num_sanity_val_steps=0,
            callbacks=[EpochProgress(refresh_rate=1 if sys.stdout.isatty() else 20), record],
            plugins=[AtomicCheckpointIO()],
            logger=False,
            enable_model_summary=False,
        )
        if trainer.is_global_zero:
            size = sum(parameter.numel() for parameter in model.parameters())
            log.info(f"{model.title}: {size:,} parameters, size {data.imgsz}, {precision} on {devices[0].type}")
            if model.frozen:
                log.info("Frozen: %s", ", ".join(model.frozen))
        try:
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
        except SystemExit as stop:
            # Lightning's own status after SIGTERM is 0, as if the run were complete.
            cause = signal.SIGTERM if isinstance(stop, SIGTERMException) else signal.SIGINT
            if trainer.is_global_zero and record.history:
                log.warning("Stopped. Go on with: yolomods train --resume %s", record.folder)
            raise SystemExit(128 + cause) from None
    if not trainer.is_global_zero:
        return record.folder, None

    best = load_model(record.folder / "best.safetensors").to(devices[0])
    evaluation = evaluate(best, data.dataset, config.val_split, batch_size=config.batch)
    training = {**asdict(module.plan), "precision": precision, "seed": config.seed, "devices": len(devices)}
    training |= {name: getattr(config, name) for name in VARIANT_OPTIONS if getattr(config, name)}
    protocol = {"weights": "best.safetensors", "epoch": module.best_epoch + 1, "data": config.data}
    protocol |= {"split": config.val_split, "precision": "float32", "training": training}
    write_report(record.folder, evaluation, protocol)
    return record.folder, evaluation.scores


def _checkpoint_in(folder: Path) -> Path | None:
    """The checkpoint to go on from, or `None` for a run that stopped in its first epoch."""
    if (folder / CHECKPOINT_FILE).exists():
        return folder / CHECKPOINT_FILE
    if any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} has weights but no {CHECKPOINT_FILE} to resume from. Start anew with --weights.")
    return None
