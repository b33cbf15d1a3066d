"""Recognises a data set's format and layout from its path."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from yolomods.data.assembly import LABEL_FRAMES, Assembly
from yolomods.data.coco import coco_files, read_coco
from yolomods.data.dataset import Dataset, Source
from yolomods.data.description import Description, read_described
from yolomods.data.description_search import description_beside, description_inside, names_classes
from yolomods.data.disk import YAML_SUFFIXES, Disk
from yolomods.data.division_file import DIVISION_FILE, divide_as_recorded, recorded_source
from yolomods.data.findings import Kind
from yolomods.data.images import is_picture
from yolomods.data.label_files import LabelFiles
from yolomods.data.leftovers import note_other_classes, note_the_rest
from yolomods.data.listings import discover_splits, in_labelled_folders
from yolomods.data.snapshot import Snapshot
from yolomods.data.splits import UNSPLIT, in_order
from yolomods.data.text import folded
from yolomods.data.voc import read_voc
from yolomods.data.yolo import agreed_classes, read_class_lists, read_yolo, text_labels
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
    for folder in dict.fromkeys(assembly.disk.unreadable_folders()):
        assembly.findings.add(Kind.UNREADABLE_FOLDER, folder)
    spellings = Counter(map(folded, dataset.label_names))
    if alike := [name for name in dataset.label_names if spellings[folded(name)] > 1]:
        assembly.findings.add(Kind.SIMILAR_CLASSES, source.path, None, f"{listed(alike)} are separate classes.")
    splits = {name: dataset.splits[name] for name in in_order(dataset.splits)}
    dataset = replace(dataset, splits=splits, findings=assembly.findings, extent=assembly.extent(), source=source)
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
        description = description or description_inside(pictures, root, assembly.disk)
    present = _formats(root, files, pictures, assembly.disk, data_format or ("yolo" if description else None))
    if description and not present and data_format is None:
        # A description that was left with data in another format.
        present = _formats(root, files, pictures, assembly.disk, None)
    if len(present) > 1:
        found = " and ".join(f"{name} labels ({examples[0]})" for name, examples in present.items())
        raise UserError(f"{root} holds {found}. Choose with --data-format (data_format=).")

    if "coco" in present:
        dataset = read_coco(root, pictures, present["coco"], assembly)
    elif description and description.entries() and ("voc" not in present or _is_found(description)):
        dataset = read_described(description, assembly)
    elif "voc" in present:
        dataset = read_voc(root, files, _not_left_to(".txt", pictures, root, assembly.disk), assembly)
    elif "yolo" in present:
        own = _not_left_to(".xml", pictures, root, assembly.disk)
        dataset = _read_undescribed_yolo(root, files, own, assembly, description)
    else:
        raise _nothing_to_read(root, files, data_format)
    if description and "yolo" in present:
        note_other_classes(description, dataset, files, assembly)
    note_the_rest(dataset, files, assembly)
    return dataset


def _formats(
    root: Path, files: Sequence[Path], pictures: Sequence[Path], disk: Disk, only: str | None
) -> dict[str, list[Path]]:
    """The formats in which some picture is labelled, each with label files that show it."""
    present, labelled = {}, None
    if only in (None, "yolo"):
        finder = LabelFiles(disk, root, ".txt")
        labelled = next((picture for picture in pictures if text_labels(finder, picture)), None)
        present["yolo"] = text_labels(finder, labelled) if labelled else []
    if only in (None, "voc"):
        stems = {folded(name) for picture in pictures for name in (picture.stem, picture.name)}
        present["voc"] = [file for file in files if file.suffix.lower() == ".xml" and folded(file.stem) in stems]
    if only in (None, "coco") and pictures:
        present["coco"] = coco_files(files, disk)
    if (present.get("voc") or present.get("coco")) and labelled and not _lies_as_for_yolo(present["yolo"][0], labelled):
        # Such text files were converted from the others, or are another format's.
        del present["yolo"]
    return {name: examples for name, examples in present.items() if examples}


def _lies_as_for_yolo(label: Path, picture: Path) -> bool:
    ours, theirs = ({part.lower() for part in each.parent.parts} for each in (label, picture))
    return label.parent == picture.parent or ("labels" in ours and "images" in theirs)


def _is_found(description: Description) -> bool:
    return any(description.exists(entry) for entries in description.entries().values() for entry in entries)


def _not_left_to(suffix: str, pictures: Sequence[Path], root: Path, disk: Disk) -> Sequence[Path]:
    """Where some pictures are labelled in one format and the others in another, those are no backgrounds."""
    finders = {each: LabelFiles(disk, root, each) for each in (".txt", ".xml")}
    others = set(filter(finders[suffix].of, pictures))
    if any(all(finder.of(picture) for finder in finders.values()) for picture in others):
        return pictures
    return [picture for picture in pictures if picture not in others]


def _read_undescribed_yolo(
    root: Path, files: Sequence[Path], pictures: Sequence[Path], assembly: Assembly, description: Description | None
) -> Dataset:
    """`description` gives only the classes."""
    disk, names = assembly.disk, None
    labelled = set(filter(LabelFiles(disk, root, ".txt").of, pictures))
    if not description:
        nested = (
            file for file in files if file.name.lower() in ("data.yaml", "data.yml") and names_classes(file, disk)
        )
        above = {folder for own in {picture.parent for picture in labelled} for folder in (own, *own.parents)}
        lists = {file: Description(file, disk).classes()[0] or [] for file in nested if file.parent in above}
        names = agreed_classes(lists | read_class_lists(files, disk))
    if not (description or names):
        description, is_whole = description_beside(root, disk)
        if description and is_whole:
            return read_described(description, assembly)
    names, count = description.classes() if description else (names, None)
    groups = discover_splits(root, files, pictures, labelled, assembly)
    if UNSPLIT in groups:
        groups[UNSPLIT] = in_labelled_folders(groups[UNSPLIT], labelled, assembly)
    return read_yolo(root, groups, names, assembly, count)


def _nothing_to_read(root: Path, files: Sequence[Path], data_format: str | None) -> UserError:
    kinds = listed(f"{count} {suffix}" for suffix, count in Counter(file.suffix for file in files).most_common())
    holds = f" It holds: {kinds}." if files else ""
    if not any(map(is_picture, files)):
        return UserError(f"There are no pictures in {root}, of a kind that is read.{holds}")
    return UserError(
        f"No picture in {root} has {data_format or 'any'} labels. Expected YOLO .txt files or Pascal VOC .xml files "
        f"with the pictures' names, beside them or under 'labels' or 'Annotations', or a COCO .json file.{holds}"
    )
