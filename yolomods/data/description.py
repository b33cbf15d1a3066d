"""The `data.yaml` that names a YOLO data set's splits and classes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from yolomods.data.assembly import Assembly
from yolomods.data.dataset import Dataset
from yolomods.data.disk import Disk
from yolomods.data.findings import Kind
from yolomods.data.images import is_picture
from yolomods.data.limits import MAX_CLASSES
from yolomods.data.listings import read_listing
from yolomods.data.pairing import PictureIndex, as_path
from yolomods.data.splits import SPLITS, first_split, split_name
from yolomods.data.text import NOTHING, clean_name, read_yaml
from yolomods.data.yolo import read_yolo
from yolomods.errors import UserError, listed

QUOTING_HINT = " In double quotes, YAML reads \\n and \\t as control characters: put Windows paths in single quotes."


class Description:
    """`at_home` prefers the folders beside the file to the absolute paths in it, where both exist."""

    def __init__(self, file: Path, disk: Disk, *, at_home: bool = False) -> None:
        self.file, self.disk, self.at_home = file, disk, at_home
        disk.stamp(file)
        self.content: dict[str, Any] = read_yaml(file)
        if not isinstance(self.content, dict) or not self.content.keys() & {"names", "nc", "format_version"}:
            raise UserError(f"{file} does not describe a data set: it needs 'names', and splits such as 'train'.")
        if "kpt_shape" in self.content:
            raise UserError(f"{file} describes keypoints, which would be taken for polygons. Export the data as boxes.")

    def entries(self) -> dict[str, list[str]]:
        """The folders and lists of each split, as written."""
        entries: dict[str, list[str]] = {}
        for key, value in self.content.items():
            name = split_name(key)
            if name in SPLITS and value not in (*NOTHING, []):
                if name in entries:
                    raise UserError(f"{self.file} names the split '{name}' twice.")
                entries[name] = [str(entry) for entry in (value if isinstance(value, list) else [value])]
        return entries

    def classes(self) -> tuple[list[str] | None, int]:
        names, count = self.content.get("names"), self.content.get("nc", "")
        if names is None and isinstance(count, str) and count.isdecimal() and 0 < float(count) <= MAX_CLASSES:
            return None, int(count)
        if isinstance(names, dict):
            if set(names) != {str(index) for index in range(len(names))}:
                raise UserError(
                    f"{self.file}: the keys of 'names' must count from 0 with no gaps, not {listed(names)}."
                )
            names = [names[str(index)] for index in range(len(names))]
        if not (isinstance(names, list) and 0 < len(names) <= MAX_CLASSES and all(isinstance(n, str) for n in names)):
            raise UserError(
                f"{self.file}: 'names' must be a list of up to {MAX_CLASSES:,} class names, "
                "or a mapping from class number to name."
            )
        if count not in (str(len(names)), *NOTHING):
            raise UserError(f"{self.file}: 'nc' is {count}, but there are {len(names)} names.")
        return list(map(clean_name, names)), len(names)

    def base(self) -> Path:
        """What the entries are relative to, on the author's computer."""
        written = self.content.get("path")
        return self.file.parent / as_path(written) if isinstance(written, str) else self.file.parent

    def locate(self, entry: str) -> tuple[Path, Path | None, bool]:
        """Where an entry is; another place that fits too, if any; and whether the first is other than written."""
        path, home = as_path(entry), self.file.parent
        # Roboflow writes "../train/images" for a folder that lies beside the description, so that is tried first.
        beside = [home.joinpath(*path.parts[1:])] if path.parts[:1] == ("..",) else []
        places = list(dict.fromkeys([*beside, self.base() / path, home / path]))
        written, local = (next(filter(None, map(self.disk.find, each)), None) for each in (places, self._tails(path)))
        if written is None and local is None:
            hint = "" if (entry + str(self.base())).isprintable() else QUOTING_HINT
            tried = listed(dict.fromkeys([*places, *self._tails(path)]), 5)
            raise UserError(f"{self.file} names {entry!r}, which does not exist. Tried: {tried}.{hint}")
        if written and local and not written.is_relative_to(home) and written.resolve() != local.resolve():
            absolute = path.is_absolute() or as_path(str(self.content.get("path"))).is_absolute()
            if absolute:
                return (local, written, True) if self.at_home else (written, local, False)
        return written or local or home, None, written is None

    def _tails(self, path: Path) -> Iterator[Path]:
        """Ever shorter ends of the author's path, beside the description. None loses the folder that names a split."""
        written = self.content.get("path")
        parts = ((as_path(written) if isinstance(written, str) else Path()) / path).parts
        shortest = 2 if first_split(parts[-2:-1]) and not first_split(parts[-1:]) else 1
        for length in range(min(len(parts), 12), shortest - 1, -1):
            if parts[-length] not in ("/", "//") and ".." not in parts[-length:]:
                yield self.file.parent.joinpath(*parts[-length:])


def read_described(description: Description, assembly: Assembly) -> Dataset:
    file, disk = description.file, assembly.disk
    class_names, num_classes = description.classes()
    base = disk.find(description.base()) or file.parent
    root = base if base.is_relative_to(file.parent) or description.at_home is False else file.parent
    index = cache(lambda: PictureIndex(filter(is_picture, disk.files_below(root)), root))

    def pictures_in(entry: str, split: str) -> list[Path]:
        place, other, moved = description.locate(entry)
        if other:
            way = "the description itself" if moved else "its folder"
            detail = f"{place} is read for {entry!r}, and {other} fits too. For that one, name {way} as the data."
            assembly.findings.add(Kind.TWO_READINGS, file, None, detail)
        elif moved:
            assembly.findings.add(Kind.MOVED, file, None, f"{entry!r} is {place}")
        if not disk.is_folder(place):
            return read_listing(place, split, [base, file.parent], index, assembly)
        if not (pictures := list(filter(is_picture, disk.files_below(place)))):
            raise UserError(f"There are no pictures in {place}.")
        return pictures

    groups, missing = {}, {}
    for name, entries in description.entries().items():
        try:
            groups[name] = list(dict.fromkeys(each for entry in entries for each in pictures_in(entry, name)))
        except UserError as error:
            # It is an error once the split is asked for.
            missing[name] = str(error)
    if not groups:
        raise UserError(next(iter(missing.values())))
    dataset = read_yolo(file.parent, groups, class_names, assembly, num_classes)
    return replace(dataset, missing={**_worth_keeping(missing, description.content), **dataset.missing})


def _worth_keeping(missing: Mapping[str, str], content: Mapping[str, Any]) -> Mapping[str, str]:
    """Roboflow lists all three splits, whichever it exported."""
    return {name: why for name, why in missing.items() if "roboflow" not in content or "does not exist" not in why}
