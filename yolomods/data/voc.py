"""Pascal VOC labels: one XML file a picture. Coordinates are taken as they stand, with no shift by one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from lxml import etree

from yolomods.data.dataset import Dataset, Labelled, LabelledPicture, Notes, Split
from yolomods.data.images import checked_size, require_distinct_stems, upright_size
from yolomods.data.pairing import nearest
from yolomods.data.splits import SPLITS, folder_split, group_by_folder, in_split, split_name
from yolomods.data.text import clean_name, read_lines
from yolomods.errors import UserError
from yolomods.progress import progress

MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")


class _Annotation(NamedTuple):
    size: tuple[int, int]
    objects: list[tuple[str, Labelled]]


def read_voc(root: Path, pictures: Sequence[Path], xml_files: Sequence[Path]) -> Dataset:
    """Classes are numbered in the sorted order of their names, over all splits."""
    notes = Notes()
    pictures = [picture for picture in pictures if picture.parent.name not in MASK_FOLDERS]
    require_distinct_stems(pictures)
    by_stem = defaultdict(list)
    for picture in pictures:
        by_stem[picture.stem].append(picture)

    # By the XML file's own name: its <filename> is often stale.
    annotations: dict[Path, _Annotation] = {}
    for file in progress(xml_files, "Reading labels", "file"):
        split = folder_split(file, root)
        candidates = [each for each in by_stem[file.stem] if in_split(each, split, root)]
        found = nearest(candidates, file, split, root)
        if found is None:
            notes.add("Label files with no picture", file)
        elif found in annotations:
            raise UserError(f"{found} has two label files, of which one is {file}. Remove one.")
        else:
            annotations[found] = _read_xml(file, found)
    class_names = sorted({name for annotation in annotations.values() for name, _ in annotation.objects})
    if not class_names:
        raise UserError(f"No XML file in {root} has both an <object> and a picture of the same name.")
    labels = {name: label for label, name in enumerate(class_names)}

    def labelled(picture: Path) -> LabelledPicture:
        if picture not in annotations:
            notes.add("Pictures with no label file, taken as background", picture)
            return LabelledPicture(picture, upright_size(picture), [])
        size, objects = annotations[picture]
        return LabelledPicture(picture, size, [each._replace(label=labels[name]) for name, each in objects])

    # A folder in which nothing is labelled holds illustrations or results, not backgrounds.
    labelled_folders = {picture.parent for picture in annotations}
    for picture in pictures:
        if picture.parent not in labelled_folders:
            notes.add("Pictures left out, in folders where none is labelled", picture)
    groups = _image_sets(xml_files, by_stem, root) or group_by_folder(pictures, root)
    members = {name: [each for each in group if each.parent in labelled_folders] for name, group in groups.items()}
    rows = {picture: labelled(picture) for picture in dict.fromkeys(chain(*members.values()))}
    for picture in sorted(annotations.keys() - rows.keys()):
        notes.add("Labelled pictures that no split lists", picture)
    splits = {name: Split([rows[picture] for picture in group], notes) for name, group in members.items() if group}
    missing = {name: f"No picture in the split '{name}' has an XML file." for name in members.keys() - splits.keys()}
    return Dataset(root, len(class_names), class_names, splits, notes, missing=missing)


def _image_sets(xml_files: Sequence[Path], by_stem: Mapping[str, list[Path]], root: Path) -> dict[str, list[Path]]:
    """The splits that `ImageSets/Main` lists, beside each folder of XML files."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for folder in sorted({file.parent.parent for file in xml_files}):
        for listing in sorted(folder.glob("ImageSets/Main/*.txt")) if folder.is_relative_to(root) else []:
            name = split_name(listing.stem)
            if name not in (*SPLITS, "trainval"):
                continue
            for line in read_lines(listing):
                picture = nearest(by_stem.get(line) or by_stem.get(Path(line).stem, []), listing, None, root)
                if picture is None:
                    raise UserError(f"{listing} lists '{line}', but there is no picture of that name.")
                groups[name].append(picture)
    return groups


def _read_xml(file: Path, picture: Path) -> _Annotation:
    try:
        tree = etree.fromstring(file.read_bytes(), etree.XMLParser(resolve_entities=False, remove_comments=True))
    except etree.XMLSyntaxError as error:
        raise UserError(f"{file} is not valid XML: {error.msg}") from error
    if tree.tag != "annotation":
        raise UserError(f"{file} is not a Pascal VOC file: its root is <{tree.tag!s}>, not <annotation>.")
    declared = [tree.findtext(f"size/{side}", "").strip() for side in ("width", "height")]
    width, height = (int(side) if side.isdecimal() else 0 for side in declared)
    objects = []
    for number, element in enumerate(tree.findall("object"), 1):
        where = f"{file}, object {number}"
        name = clean_name(element.findtext("name", ""))
        if not name:
            raise UserError(f"{where}: the object has no <name>.")
        x1, y1, x2, y2 = (_coordinate(element, tag, where) for tag in ("xmin", "ymin", "xmax", "ymax"))
        box = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
        objects.append((name, Labelled(box, 0, where, ignored=element.findtext("difficult", "").strip() == "1")))
    return _Annotation(checked_size(picture, (width, height), file), objects)


def _coordinate(element: etree._Element, tag: str, where: str) -> float:
    text = element.findtext(f"bndbox/{tag}", "").strip()
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UserError(f"{where}: the object's <bndbox> needs a number in <{tag}>, not '{text[:30]}'.")
    return value
