"""`yolomods predict`."""

import logging
from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import Any

from yolomods.build import load_model
from yolomods.data.images import SUFFIXES, is_picture, read_picture
from yolomods.errors import UserError, listed
from yolomods.files import OutputFolder, write_csv, write_json
from yolomods.hardware import parse_device, parse_precision, set_threads
from yolomods.inference.drawing import draw_boxes
from yolomods.inference.results import coco_results
from yolomods.plugins import load_plugins
from yolomods.progress import progress
from yolomods.walking import walk

log = logging.getLogger("yolomods")


def predict(
    weights: str | Path,
    source: str | Path,
    *,
    conf: float = 0.25,
    iou: float = 0.7,
    classes: list[str] | None = None,
    imgsz: int | None = None,
    max_det: int | None = None,
    out: str | Path | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    plugin: list[str] | None = None,
) -> Path:
    """Find objects in a picture or a folder, and draw, list and count them.

    Args:
        weights: A .safetensors file, or an Ultralytics YOLOv8 .pt.
        source: A picture, or a folder of pictures with its subfolders.
        conf: The lowest score to keep.
        iou: Of two boxes of one class that overlap by more than this, the weaker is dropped.
        classes: Keep only these classes, by name or number.
        imgsz: The side of the square that pictures are fitted into. Default: the size trained at, else 640.
        max_det: Keep at most this many a picture, with a warning where that cuts. Default: no limit.
        out: A new or empty folder for the results. Default: runs/predict, numbered.
        device: cpu, mps or a GPU's number. Default: the first CUDA GPU, else the CPU.
        precision: float32, bfloat16 or float16. Default: the fastest that the hardware has natively.
        threads: CPU threads. Default: PyTorch's choice.
        plugin: Python files or modules that register layers and other parts of your own.

    Returns:
        The folder of results.
    """
    load_plugins(plugin)
    place, source = OutputFolder.of(out, "predict"), Path(source).expanduser()
    place.check([source])
    pictures, others = _list_source(source)
    set_threads(threads)
    model = load_model(weights).to(target := parse_device(device))
    names = model.label_names
    labels = list(range(len(names))) if classes is None else model.labels_of(classes)

    folder, results, counts, unreadable = None, [], {}, []
    options: dict[str, Any] = {"imgsz": imgsz, "conf": conf, "iou": iou, "classes": classes, "max_det": max_det}
    options["precision"] = precision = parse_precision(precision, target)
    # With no pictures, this only checks the options.
    model.predict([], **options)
    for image_id, (name, path) in enumerate(progress(pictures.items(), "Predicting")):
        try:
            picture = read_picture(path)
        except UserError as error:
            unreadable.append(str(error))
            continue
        # From the path, not `picture`: a large JPEG is then decoded at reduced size, exactly as in scoring.
        (found,) = model.predict([path], **options)
        results += coco_results(found, image_id, name)
        counts[name] = Counter(found["labels"].tolist())
        folder = folder or place.claim()
        drawn = folder / "pictures" / _drawn_name(name, pictures)
        drawn.parent.mkdir(parents=True, exist_ok=True)
        boxes, scores = found["boxes"].tolist(), found["scores"].tolist()
        draw_boxes(picture, boxes, found["labels"].tolist(), names, scores).save(drawn, quality=90)

    if folder is None:
        raise UserError(unreadable[0])
    write_json(folder / "predictions.json", results, indent=None)
    rows = ([name, *(count[label] for label in labels), count.total()] for name, count in counts.items())
    write_csv(folder / "counts.csv", [["file_name", *(names[label] for label in labels), "total"], *rows])
    print(f"Found {len(results)} objects in {len(counts)} picture(s), computing in {precision}.")
    print(f"The drawn pictures are in {folder / 'pictures'}.")
    if others:
        log.warning("Files of other kinds were skipped: %s.", listed(f"{n} {suffix}" for suffix, n in others.items()))
    if unreadable:
        raise UserError(f"{len(unreadable)} picture(s) were left out. {listed(unreadable, 3)}")
    return folder


def _list_source(source: Path) -> tuple[dict[str, Path], Counter[str]]:
    """Each picture under its path within the source, and how many other files there are of each suffix."""
    if source.is_file():
        return {source.name: source}, Counter()
    if not source.exists():
        raise UserError(f"There is no picture or folder at {source}.")
    files = list(map(Path, walk(source).files))
    pictures = {file.relative_to(source).as_posix(): file for file in files if is_picture(file)}
    if not pictures:
        raise UserError(f"There are no pictures in {source}, of the kinds {listed(sorted(SUFFIXES), 20)}.")
    return pictures, Counter(file.suffix.lower() for file in files if not is_picture(file))


def _drawn_name(name: str, taken: Container[str]) -> str:
    """A JPEG's or PNG's own name. Any other picture's gains `.jpg`, so that `a.bmp` and `a.jpg` do not collide."""
    drawn = name
    while not drawn.lower().endswith((".jpg", ".jpeg", ".png")) or (drawn != name and drawn in taken):
        drawn += ".jpg"
    return drawn
