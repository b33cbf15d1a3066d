"""The `data.yaml` that names a YOLO data set's splits and classes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolomods.data.dataset import Dataset
from yolomods.data.images import find_pictures
from yolomods.data.splits import SPLITS, split_name
from yolomods.data.text import NOTHING, clean_name, read_lines, read_yaml
from yolomods.data.yolo import MAX_CLASSES, read_yolo
from yolomods.errors import UserError, listed


def read_description(file: Path) -> Dataset:
    described = read_yaml(file)
    if not isinstance(described, dict) or "names" not in described:
        raise UserError(f"{file} does not describe a data set: it needs 'names', and splits such as 'train' and 'val'.")
    if "kpt_shape" in described:
        raise UserError(f"{file} describes keypoints, which would be taken for polygons. Export the data as boxes.")
    bases = [file.parent]
    if isinstance(described.get("path"), str):
        bases.insert(0, file.parent / _as_path(described["path"]))
    pictures: dict[str, list[Path]] = {}
    missing: dict[str, str] = {}
    for key, value in described.items():
        name = split_name(key)
        if name not in SPLITS or value in NOTHING:
            continue
        if name in pictures:
            raise UserError(f"{file} names the split '{name}' twice.")
        entries = [str(entry) for entry in (value if isinstance(value, list) else [value])]
        try:
            pictures[name] = [each for entry in entries for each in _pictures_in(_locate(entry, bases, file), bases)]
        except UserError as error:
            # Roboflow lists all three splits, whichever it exported. It is an error once the split is asked for.
            missing[name] = str(error)
    if not pictures:
        raise UserError(next(iter(missing.values()), f"{file} names no split: it needs 'train', 'val' or 'test'."))
    dataset = read_yolo(file.parent, pictures, _class_names(described, file))
    return replace(dataset, missing={**missing, **dataset.missing})


def _class_names(described: Mapping[str, Any], file: Path) -> list[str]:
    names = described["names"]
    if isinstance(names, dict):
        if set(names) != {str(index) for index in range(len(names))}:
            raise UserError(f"{file}: the keys of 'names' must count from 0 without gaps, not {listed(names)}.")
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not 0 < len(names) <= MAX_CLASSES or not all(isinstance(n, str) for n in names):
        raise UserError(f"{file}: 'names' must be a list of class names, or a mapping from class number to name.")
    if described.get("nc", "") not in (str(len(names)), *NOTHING):
        raise UserError(f"{file}: 'nc' is {described['nc']}, but there are {len(names)} names.")
    return list(map(clean_name, names))


def _as_path(text: str) -> Path:
    return Path(text.strip().replace("\\", "/")).expanduser()


def _locate(entry: str, bases: list[Path], source: Path) -> Path:
    path = _as_path(entry)
    # Roboflow writes "../train/images" for a folder that lies beside the description, so that is tried first.
    beside = [base.joinpath(*path.parts[1:]) for base in bases[-1:] if path.parts[:1] == ("..",)]
    places = list(dict.fromkeys([*beside, *(base / path for base in bases)]))
    for place in places:
        if place.exists():
            return place
    raise UserError(f"{source} names {entry!r}, which does not exist. Tried: {listed(places)}.")


def _pictures_in(place: Path, bases: list[Path]) -> list[Path]:
    """The pictures in a folder, or those that a text file lists."""
    if place.is_dir():
        pictures = find_pictures(place)
    else:
        pictures = [_locate(line, [place.parent, *bases], place) for line in read_lines(place)]
    if not pictures:
        raise UserError(f"There are no pictures in {place}.")
    return pictures
