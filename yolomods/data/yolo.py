"""YOLO text labels: rows of `class cx cy w h` or `class x1 y1 x2 y2 ...`, in fractions of the picture."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from yolomods.data.dataset import Dataset, Labelled, LabelledPicture, Notes, Split
from yolomods.data.images import require_distinct_stems, upright_size
from yolomods.data.text import read_text
from yolomods.errors import UserError
from yolomods.progress import progress

CLASS_LIST = "classes.txt"
MAX_CLASSES = 10_000
# A box may hang over the edge, but a larger value is in pixels or percent.
MAX_COORDINATE = 1.5


def read_yolo(root: Path, pictures: Mapping[str, list[Path]], class_names: Sequence[str] | None) -> Dataset:
    """Read each split's pictures. Without `class_names`, the classes run up to the highest one in the labels."""
    notes = Notes()
    splits, missing = {}, {}
    for name, paths in pictures.items():
        require_distinct_stems(paths)
        label_files = [label_file(path) for path in paths]
        if not any(label_files):
            # A test split often comes without labels, and must not stand in the way of the others.
            missing[name] = (
                f"The split '{name}' has no labels: {paths[0]} has no .txt file beside it, or under 'labels' "
                "in place of 'images', and nor has any other picture."
            )
            continue
        labelled = []
        for index, path in enumerate(progress(paths, f"Reading {name}")):
            size, file = upright_size(path), label_files[index]
            if file is None:
                notes.add("Pictures with no label file, taken as background", path)
            objects = read_label_file(file, size, class_names) if file else []
            labelled.append(LabelledPicture(path, size, objects))
        splits[name] = Split(labelled, notes)
        _note_orphans({file for file in label_files if file}, notes)
    if not splits:
        raise UserError(next(iter(missing.values())))
    highest = max(int(split.objects.labels.max(initial=0)) for split in splits.values())
    return Dataset(root, len(class_names) if class_names else highest + 1, class_names, splits, notes, missing=missing)


def read_label_file(path: Path, size: tuple[int, int], class_names: Sequence[str] | None) -> list[Labelled]:
    objects = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        row = line.partition("#")[0].strip()
        if row:
            where = f"{path}, line {number}"
            label, *coordinates = _numbers(row, where)
            objects.append(Labelled(_box(coordinates, size, where), _class(label, class_names, where), where))
    return objects


def label_file(picture: Path) -> Path | None:
    """The file under `labels` in place of the last `images` folder, or else beside the picture."""
    folders = picture.parent.parts
    places = [picture.parent]
    for depth, folder in enumerate(folders):
        if folder.lower() == "images":
            places[:-1] = [Path(*folders[:depth], name, *folders[depth + 1 :]) for name in ("labels", "Labels")]
    candidates = (place / (picture.stem + suffix) for place in places for suffix in (".txt", ".TXT"))
    return next((file for file in candidates if file.name.lower() != CLASS_LIST and file.is_file()), None)


def _note_orphans(used: set[Path], notes: Notes) -> None:
    for folder in sorted({file.parent for file in used}):
        for file in sorted(set(folder.glob("[!.]*.txt")) - used - {folder / CLASS_LIST}):
            notes.add("Label files with no picture in their split", file)


def _numbers(row: str, where: str) -> list[float]:
    # Commas separate where nothing else does, or where a space follows. Otherwise they are decimal marks.
    if len(row.split()) == 1 and ";" not in row:
        fields = row.split(",")
        if "." not in row and len(fields) > 5:
            raise UserError(f"{where}: commas could be separators or decimal marks. Separate the values by spaces.")
    else:
        fields = [field.replace(",", ".") for field in re.split(r",?\s+|\s*;\s*", row)]
    try:
        values = [float(field) for field in fields]
    except ValueError:
        raise UserError(f"{where}: expected numbers as 'class cx cy w h', not '{row[:60]}'.") from None
    if not all(map(math.isfinite, values)):
        raise UserError(f"{where}: '{row[:60]}' holds a value that is not finite.")
    return values


def _class(value: float, class_names: Sequence[str] | None, where: str) -> int:
    if not value.is_integer() or not 0 <= value < MAX_CLASSES:
        raise UserError(f"{where}: the class must be a whole number from 0 to {MAX_CLASSES - 1}, not {value:g}.")
    if class_names and value >= len(class_names):
        raise UserError(f"{where}: class {value:g} has no name; the {len(class_names)} names count from 0.")
    return int(value)


def _box(values: list[float], size: tuple[int, int], where: str) -> tuple[float, float, float, float]:
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        hint = " Is the last one a confidence?" if len(values) == 5 else ""
        raise UserError(f"{where}: {len(values) + 1} values are neither a box (5) nor a polygon (7, 9, ...).{hint}")
    if max(map(abs, values)) > MAX_COORDINATE:
        raise UserError(f"{where}: coordinates must be fractions of the picture's size, not {max(values, key=abs):g}.")
    if len(values) == 4:
        x, y, width, height = values
        if width < 0 or height < 0:
            raise UserError(f"{where}: the width or height is negative.")
        x1, y1, x2, y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        x1, y1, x2, y2 = min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])
    return x1 * size[0], y1 * size[1], x2 * size[0], y2 * size[1]
