"""COCO labels: one JSON file a split."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from yolomods.data.dataset import Dataset, Labelled, LabelledPicture, Notes, Split
from yolomods.data.images import checked_size
from yolomods.data.pairing import nearest
from yolomods.data.splits import first_split, folder_split, in_split, only_split
from yolomods.data.text import clean_name
from yolomods.errors import UserError, first_line
from yolomods.progress import progress

Document = Mapping[str, Any]


def read_coco(root: Path, pictures: Sequence[Path], json_files: Sequence[Path]) -> Dataset:
    """Classes are numbered in the order of their source ids, over all splits."""
    notes = Notes()
    documents = {}
    for file in json_files:
        with _blamed_on(file):
            document = json.loads(file.read_bytes())
            if "images" in document and not document.get("annotations") and len(json_files) > 1:
                notes.add("Splits left out for having no labels", file)
            else:
                documents[file] = document
    categories = _categories(documents)
    labels = {str(category["id"]): label for label, category in enumerate(categories)}
    by_name = defaultdict(list)
    for picture in pictures:
        by_name[clean_name(picture.name)].append(picture)

    split_folders = {folder_split(picture, root) for picture in pictures}
    splits = {}
    sources: dict[str, Path] = {}
    for file, document in documents.items():
        name = first_split(re.split(r"[\W_]+", file.stem)) or folder_split(file, root)
        name = name or (only_split(root) if len(documents) == 1 else file.stem)
        if name in sources:
            raise UserError(f"{sources[name]} and {file} both describe the split '{name}'. Move one away.")
        sources[name] = file
        with _blamed_on(file):
            objects = _objects_by_image(document, labels, file)
            rows = []
            for image in progress(document["images"], f"Reading {name}"):
                path = _find_picture(image["file_name"], by_name, file, name if name in split_folders else None, root)
                size = checked_size(path, (float(image.get("width") or 0), float(image.get("height") or 0)), file)
                rows.append(LabelledPicture(path, size, objects[str(image["id"])], image["id"]))
        splits[name] = Split(rows, notes)
    names, ids = [clean_name(str(each["name"])) for each in categories], [each["id"] for each in categories]
    return Dataset(root, len(categories), names, splits, notes, ids)


def _categories(documents: Mapping[Path, Document]) -> list[Document]:
    """Every split's categories, without the unused parent that Roboflow adds."""
    found: dict[str, Document] = {}
    used = set()
    for file, document in documents.items():
        with _blamed_on(file):
            used |= {str(annotation["category_id"]) for annotation in document["annotations"]}
            for category in document["categories"]:
                if category["name"] in (None, ""):
                    raise UserError(f"{file} gives category {category['id']} no name.")
                name = found.setdefault(str(category["id"]), category)["name"]
                if name != category["name"]:
                    raise UserError(f"{file} calls category {category['id']} both '{category['name']}' and '{name}'.")
    parents = {category.get("supercategory") for category in found.values()}
    kept = [
        key
        for key, category in found.items()
        if key in used or category["name"] not in parents or category.get("supercategory") not in (None, "", "none")
    ]
    if not kept:
        raise UserError(f"There are no categories in {next(iter(documents), 'the JSON files')}.")
    return [found[key] for key in sorted(kept, key=lambda key: (len(key), key))]


def _objects_by_image(document: Document, labels: Mapping[str, int], file: Path) -> dict[str, list[Labelled]]:
    objects: dict[str, list[Labelled]] = {str(image["id"]): [] for image in document["images"]}
    if len(objects) != len(document["images"]):
        raise UserError(f"{file} gives several images the same id.")
    for number, annotation in enumerate(document["annotations"], 1):
        where = f"{file}, annotation number {number}"
        image, category = str(annotation["image_id"]), str(annotation["category_id"])
        if image not in objects:
            raise UserError(f"{where}: there is no image with the id {image}.")
        if category not in labels:
            raise UserError(f"{where}: there is no category with the id {category}.")
        box = [float(value) for value in annotation.get("bbox") or []]
        if len(box) != 4 or not all(map(math.isfinite, box)):
            raise UserError(f"{where}: 'bbox' must be four finite numbers: x, y, width and height.")
        x, y, width, height = box
        area = float(annotation.get("area") or 0)
        crowd = bool(int(annotation.get("iscrowd") or 0))
        corners = (x, y, x + width, y + height)
        objects[image].append(Labelled(corners, labels[category], where, crowd, area if 0 < area < math.inf else None))
    return objects


def _find_picture(file_name: str, by_name: Mapping[str, list[Path]], file: Path, split: str | None, root: Path) -> Path:
    """`split` is the JSON file's, if that split has a folder. Several splits may also share one split's folder."""
    written = Path(file_name.replace("\\", "/"))
    split = first_split(reversed(written.parent.parts)) or split
    named = [each for each in by_name.get(clean_name(written.name), []) if in_split(each, split, root)]
    exact = [path for path in named if path.parts[-len(written.parts) :] == written.parts]
    found = nearest(exact or named, file, split, root)
    if found is None:
        raise UserError(f"{file} lists the picture '{file_name}', which is not in {root}.")
    return found


@contextmanager
def _blamed_on(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{file} is not a complete COCO file: {error} is missing.") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{file} is not a valid COCO file: {first_line(error)}") from error
