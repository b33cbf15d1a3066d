"""Recognises a data set's format and layout from its path."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from yolomods.data.assembly import LABEL_FRAMES, Assembly
from yolomods.data.coco import coco_files, read_coco
from yolomods.data.dataset import Dataset, Source
from yolomods.data.description import Description, read_described
from yolomods.data.disk import YAML_SUFFIXES, Disk
from yolomods.data.division_file import DIVISION_FILE, divide_as_recorded, recorded_source
from yolomods.data.findings import Kind
from yolomods.data.images import OTHER_SUFFIXES, is_picture
from yolomods.data.limits import MAX_YAML_BYTES
from yolomods.data.listings import discover_splits
from yolomods.data.pairing import LabelFiles
from yolomods.data.snapshot import Snapshot
from yolomods.data.splits import in_order
from yolomods.data.text import folded
from yolomods.data.voc import MASK_FOLDERS, read_voc
from yolomods.data.yolo import read_class_lists, read_yolo, text_labels
from yolomods.errors import UserError, listed, unknown_name

FORMATS = ("yolo", "voc", "coco")


def read_dataset(data: str | Path, data_format: str | None = None, label_frame: str | None = None) -> Dataset:
    """Read a folder, a `data.yaml` or a COCO JSON file. `data_format` chooses where a folder holds several.

    Faults of single pictures and labels do not raise: they are among the findings, and `Dataset.errors` picks them.
    """
    if data_format not in (None, *FORMATS):
        raise unknown_name("data format", data_format, FORMATS)
    if label_frame not in (None, *LABEL_FRAMES):
        raise unknown_name("label frame", label_frame, LABEL_FRAMES)
    given = Path(data).expanduser()
    if not given.exists():
        raise UserError(f"There is no data set at {given}: the path does not exist.")
    source = Source(Disk().find(given.absolute()) or given.absolute(), data_format, label_frame)
    description = source.path / DIVISION_FILE if source.path.is_dir() else source.path
    if recorded := recorded_source(description):
        whole = Source(recorded.path, data_format or recorded.data_format, label_frame or recorded.label_frame)
        return divide_as_recorded(_read_source(whole), description)
    return _read_source(source)


def _read_source(source: Source) -> Dataset:
    snapshot = Snapshot(source)
    if dataset := snapshot.load():
        return dataset
    assembly = Assembly(source.label_frame)
    dataset = _read_path(source.path, source.data_format, assembly)
    for folder in assembly.disk.unreadable_folders():
        assembly.findings.add(Kind.UNREADABLE_FOLDER, folder)
    spellings = Counter(map(folded, dataset.label_names))
    if alike := [name for name in dataset.label_names if spellings[folded(name)] > 1]:
        assembly.findings.add(Kind.SIMILAR_CLASSES, source.path, None, f"{listed(alike)} are separate classes.")
    splits = {name: dataset.splits[name] for name in in_order(dataset.splits)}
    dataset = replace(dataset, splits=splits, findings=assembly.findings, source=source)
    snapshot.store(dataset, assembly.disk)
    return dataset


def _read_path(path: Path, data_format: str | None, assembly: Assembly) -> Dataset:
    disk = assembly.disk
    if path.is_dir():
        return _read_folder(path, data_format, assembly)
    if path.suffix.lower() in YAML_SUFFIXES:
        description = Description(path, disk)
        if description.entries():
            return read_described(description, assembly)
        return _read_folder(description.disk.find(description.base()) or path.parent, "yolo", assembly, description)
    if path.suffix.lower() == ".json":
        root = path.parent.parent if path.parent.name.lower().startswith("annotation") else path.parent
        return read_coco(root, list(filter(is_picture, disk.files_below(root))), [path], assembly)
    raise UserError(f"{path} is not a data set. Name its folder, its data.yaml or its COCO .json file.")


def _read_folder(
    root: Path, data_format: str | None, assembly: Assembly, description: Description | None = None
) -> Dataset:
    files = assembly.disk.files_below(root)
    pictures = list(filter(is_picture, files))
    if data_format in (None, "yolo"):
        description = description or _description_inside(pictures, root, assembly.disk)
    present = _formats(root, files, pictures, assembly.disk, data_format or ("yolo" if description else None))
    if description and not present and data_format is None:
        # A description that was left with data in another format.
        present = _formats(root, files, pictures, assembly.disk, None)
    if len(present) > 1:
        found = " and ".join(f"{name} labels ({examples[0]})" for name, examples in present.items())
        raise UserError(f"{root} holds {found}. Choose with --data-format (data_format=).")

    if "coco" in present:
        dataset = read_coco(root, pictures, present["coco"], assembly)
    elif "voc" in present:
        dataset = read_voc(root, files, pictures, assembly)
    elif description and description.entries():
        dataset = read_described(description, assembly)
    elif "yolo" in present:
        dataset = _read_undescribed_yolo(root, files, pictures, assembly, description)
    else:
        raise _nothing_to_read(root, files, data_format)
    _note_the_rest(dataset, files, assembly)
    return dataset


def _formats(
    root: Path, files: Sequence[Path], pictures: Sequence[Path], disk: Disk, only: str | None
) -> dict[str, list[Path]]:
    """The formats in which some picture is labelled, each with label files that show it."""
    present = {}
    if only in (None, "yolo"):
        finder = LabelFiles(disk, root, ".txt")
        present["yolo"] = next(filter(None, (text_labels(finder, picture) for picture in pictures)), [])
    if only in (None, "voc"):
        stems = {folded(name) for picture in pictures for name in (picture.stem, picture.name)}
        present["voc"] = [file for file in files if file.suffix.lower() == ".xml" and folded(file.stem) in stems]
    if only in (None, "coco") and pictures:
        present["coco"] = coco_files(files, disk)
    return {name: examples for name, examples in present.items() if examples}


def _read_undescribed_yolo(
    root: Path, files: Sequence[Path], pictures: Sequence[Path], assembly: Assembly, description: Description | None
) -> Dataset:
    """`description` gives only the classes."""
    names = None if description else read_class_lists(files, assembly.disk)
    if not (description or names):
        description, is_whole = _description_beside(root, assembly.disk)
        if description and is_whole:
            return read_described(description, assembly)
    names, count = description.classes() if description else (names, None)
    return read_yolo(root, discover_splits(root, files, pictures, assembly), names, assembly, count)


def _description_inside(pictures: Sequence[Path], root: Path, disk: Disk) -> Description | None:
    """The YAML file that describes the data: in the root, or in the one folder that unpacking an archive leaves."""
    tops = {picture.parts[len(root.parts)] for picture in pictures}
    for folder in [root, root / tops.pop()] if len(tops) == 1 else [root]:
        nearby = disk.yaml_files(folder)
        found = [file for file in nearby if file.stem.lower() == "data"] or [
            file for file in nearby if _names_classes(file, disk)
        ]
        if found:
            return Description(_the_one(found, root), disk, at_home=True)
    return None


def _description_beside(root: Path, disk: Disk) -> tuple[Description | None, bool]:
    """A YAML file in the folder above that points into this one, and whether all of its splits do."""
    found = {}
    for file in disk.yaml_files(root.parent):
        inside = []
        with suppress(UserError, OSError):
            description = Description(file, disk)
            for entries in description.entries().values():
                with suppress(UserError):
                    inside += [description.locate(entry)[0].is_relative_to(root) for entry in entries]
        if any(inside):
            found[file] = description, all(inside)
    return found[_the_one(list(found), root)] if found else (None, False)


def _names_classes(file: Path, disk: Disk) -> bool:
    return bool(re.search(r"""^[ \t{]*["']?names["']?\s*:""", disk.text(file, MAX_YAML_BYTES), re.MULTILINE))


def _the_one(descriptions: Sequence[Path], root: Path) -> Path:
    if len(descriptions) > 1:
        raise UserError(f"Several files describe data in {root}: {listed(descriptions)}. Name one as the data.")
    return descriptions[0]


def _note_the_rest(dataset: Dataset, files: Sequence[Path], assembly: Assembly) -> None:
    """Account for the pictures in the folder that no split holds."""
    known = {name for split in dataset.splits.values() for name in split.file_names()}
    known |= {each.file for each in assembly.findings if each.kind is Kind.UNLABELLED_FOLDER}
    for file in files:
        if file.suffix.lower() in OTHER_SUFFIXES:
            assembly.findings.add(Kind.OTHER_KIND, file, None, "convert it to JPEG or PNG.")
        elif is_picture(file) and str(file) not in known and file.parent.name not in MASK_FOLDERS:
            assembly.findings.add(Kind.UNLISTED, file)


def _nothing_to_read(root: Path, files: Sequence[Path], data_format: str | None) -> UserError:
    kinds = listed(f"{count} {suffix}" for suffix, count in Counter(file.suffix for file in files).most_common())
    holds = f" It holds: {kinds}." if files else ""
    if not any(map(is_picture, files)):
        return UserError(f"There are no pictures in {root}, of a kind that is read.{holds}")
    return UserError(
        f"No picture in {root} has {data_format or 'any'} labels. Expected YOLO .txt files or Pascal VOC .xml files "
        f"with the pictures' names, or a COCO .json file.{holds}"
    )
