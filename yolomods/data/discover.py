"""Recognises a data set's format from its path."""

import re
from collections.abc import Sequence
from pathlib import Path

from yolomods.data.coco import read_coco
from yolomods.data.dataset import Dataset
from yolomods.data.description import read_description
from yolomods.data.images import is_picture
from yolomods.data.splits import group_by_folder
from yolomods.data.text import clean_name, read_lines, read_text
from yolomods.data.voc import read_voc
from yolomods.data.yolo import CLASS_LIST, label_file, read_yolo
from yolomods.errors import UserError, listed, unknown_name
from yolomods.files import visible_files

FORMATS = ("yolo", "voc", "coco")
YAML_SUFFIXES = (".yaml", ".yml")


def read_dataset(data: str | Path, data_format: str | None = None) -> Dataset:
    """Read a folder, a `data.yaml` or a COCO JSON file. `data_format` chooses where a folder holds several."""
    path = Path(data).expanduser()
    if data_format not in (None, *FORMATS):
        raise unknown_name("data format", data_format, FORMATS)
    if not path.exists():
        raise UserError(f"There is no data set at {path}: the path does not exist.")
    path = path.absolute()
    if path.is_dir():
        return _read_folder(path, data_format)
    if path.suffix.lower() in YAML_SUFFIXES:
        return read_description(path)
    if path.suffix.lower() == ".json":
        root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
        return read_coco(root, list(filter(is_picture, visible_files(root))), [path])
    raise UserError(f"{path} is not a data set. Name its folder, its data.yaml or its COCO .json file.")


def _read_folder(root: Path, data_format: str | None) -> Dataset:
    files = visible_files(root)
    pictures = list(filter(is_picture, files))
    if data_format in (None, "yolo") and (description := _description(files, pictures, root)):
        return read_description(description)
    if not pictures:
        raise UserError(f"There are no pictures in {root}.")
    stems = {picture.stem for picture in pictures}
    xml_files = [file for file in files if file.suffix.lower() == ".xml"]
    json_files = _coco_files(files)
    examples = {
        "yolo": next(filter(None, map(label_file, pictures)), None),
        "voc": next((file for file in xml_files if file.stem in stems), None),
        "coco": next(iter(json_files), None),
    }
    present = {name: example for name, example in examples.items() if example and data_format in (None, name)}
    if len(present) > 1:
        found = " and ".join(f"{name} labels ({example})" for name, example in present.items())
        raise UserError(f"{root} holds {found}. Choose with --data-format (data_format=).")
    if "coco" in present:
        return read_coco(root, pictures, json_files)
    if "voc" in present:
        return read_voc(root, pictures, xml_files)
    if "yolo" in present:
        return read_yolo(root, group_by_folder(pictures, root), _class_list(files))
    raise UserError(
        f"No picture in {root} has {data_format or 'any'} labels. Expected YOLO .txt files in a 'labels' folder "
        "beside 'images', Pascal VOC .xml files, or a COCO .json file."
    )


def _description(files: Sequence[Path], pictures: Sequence[Path], root: Path) -> Path | None:
    """The YAML file that describes the data: in the root, or in the one folder that unpacking an archive leaves."""
    tops = {root / picture.relative_to(root).parts[0] for picture in pictures}
    for folder in [root, *tops] if len(tops) == 1 else [root]:
        nearby = [file for file in files if file.suffix.lower() in YAML_SUFFIXES and file.parent == folder]
        found = [file for file in nearby if file.stem.lower() == "data"] or [
            file for file in nearby if re.search(r"^names\s*:", read_text(file), re.MULTILINE)
        ]
        if len(found) > 1:
            raise UserError(f"Several files describe data in {root}: {listed(found)}. Name one as the data.")
        if found:
            return found[0]
    return None


def _coco_files(files: Sequence[Path]) -> list[Path]:
    json_files = [file for file in files if file.suffix.lower() == ".json"]
    # COCO itself keeps captions and keypoints beside the boxes.
    instances = [file for file in json_files if file.name.startswith("instances_")]
    return instances or list(filter(_mentions_coco_keys, json_files))


def _mentions_coco_keys(file: Path) -> bool:
    """True for a damaged COCO file too, so that it is reported rather than passed over."""
    text = read_text(file)
    return sum(f'"{key}"' in text for key in ("images", "file_name", "annotations", "categories")) > 1


def _class_list(files: Sequence[Path]) -> list[str] | None:
    lists = {file: list(map(clean_name, read_lines(file))) for file in files if file.name.lower() == CLASS_LIST}
    if len(set(map(tuple, lists.values()))) > 1:
        raise UserError(f"These files list different classes: {listed(lists)}. Make them agree.")
    return next(iter(lists.values()), None) or None
