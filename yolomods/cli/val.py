"""`yolomods val`."""

import logging
from pathlib import Path

from rich.console import Console

from yolomods.build import load_model
from yolomods.data.discover import read_dataset
from yolomods.data.division_file import DIVISION_FOLDER, membership_behind
from yolomods.data.findings import FINDINGS_FILE, summary_lines, write_findings
from yolomods.data.membership import divide_by
from yolomods.data.selection import select_for_scoring, undivided_splits
from yolomods.errors import UserError
from yolomods.evaluation.evaluate import evaluate
from yolomods.evaluation.report import score_table, write_report
from yolomods.evaluation.scores import Scores
from yolomods.files import OutputFolder
from yolomods.hardware import autocast, default_workers, parse_device, parse_precision, set_threads
from yolomods.plugins import load_plugins

log = logging.getLogger("yolomods")


def val(
    weights: str | Path,
    data: str | Path,
    *,
    split: str = "val",
    imgsz: int | None = None,
    max_det: int | None = None,
    out: str | Path | None = None,
    batch: int = 16,
    data_format: str | None = None,
    label_frame: str | None = None,
    skip_faulty: bool = False,
    device: str | None = None,
    precision: str = "float32",
    threads: int | None = None,
    plugin: list[str] | None = None,
) -> Scores:
    """Score trained weights with pycocotools.

    Args:
        weights: A .safetensors file, or an Ultralytics YOLOv8 .pt.
        data: The data set's folder, data.yaml or COCO JSON file.
        split: The split to score.
        imgsz: The side of the square that pictures are fitted into. Default: the size trained at, else 640.
        max_det: Detections scored per picture and class. Default: 100, or more for crowded pictures.
        out: A new or empty folder for the results. Default: runs/val, numbered.
        batch: Pictures per batch.
        data_format: yolo, voc or coco, for a folder that holds more than one.
        label_frame: upright or stored: whether labels were drawn with the EXIF rotation applied, or without it.
        skip_faulty: Leave out pictures that cannot be read or whose labels have errors, rather than stop.
        device: cpu, mps or a GPU's number. Default: the first CUDA GPU, else the CPU.
        precision: float32, bfloat16 or float16.
        threads: CPU threads. Default: PyTorch's choice.
        plugin: Python files or modules that register layers and other parts of your own.
    """
    load_plugins(plugin)
    place, target = OutputFolder.of(out, "val"), parse_device(device)
    place.check([Path(data).expanduser()])
    precision = parse_precision(precision, target)
    set_threads(threads)
    model = load_model(weights).to(target)
    dataset = read_dataset(data, data_format, label_frame)
    place.check(dataset.folders())
    protocol = {"weights": str(weights), "data": str(data), "split": split, "precision": precision}
    if (name := dataset.resolve(split)) in ("val", "test") and not dataset.has(split) and undivided_splits(dataset):
        if (membership := membership_behind(weights, dataset)) is None:
            raise UserError(
                f"{dataset.root} has no split '{split}'. Score all of it with --split all, or, if these weights "
                f"were trained on it, give their run's folder '{DIVISION_FOLDER}' as --data."
            )
        protocol["division"] = str(Path(weights).parent / DIVISION_FOLDER)
        log.info("The data is divided as it was for training, by %s.", protocol["division"])
        dataset = divide_by(dataset, membership)
        if lost := len(membership.get(name, ())) - len(dataset.splits.get(name, ())):
            log.warning("%d picture(s) of that split are no longer there.", lost)
    model.class_order(dataset.num_classes, dataset.class_names)
    dataset = select_for_scoring(dataset, split, skip_faulty)
    with autocast(precision, target):
        evaluation = evaluate(
            model, dataset, split, imgsz=imgsz, max_det=max_det, batch_size=batch, workers=default_workers(target)
        )
    folder = place.claim()
    if findings := dataset.findings_about([split]):
        log.info("%s", "\n".join(summary_lines(findings)))
        write_findings(folder / FINDINGS_FILE, findings)
    write_report(folder, evaluation, protocol)
    Console().print(score_table(evaluation.scores))
    print(f"The metrics, predictions and pictures are in {folder}.")
    return evaluation.scores
