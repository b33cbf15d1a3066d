"""Which split a name or a folder stands for."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

SPLITS = ("train", "val", "test")
UNSPLIT = "all"
OUTSIDE = "other"
_SPELLINGS = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip


def split_name(name: str) -> str:
    """`train`, `val` or `test` for their usual spellings, such as `Valid` and `train2017`; others stay as they are."""
    return _SPELLINGS.get(re.sub(r"(19|20)\d\d$", "", name.lower()), name)


def first_split(names: Iterable[str]) -> str | None:
    return next((name for name in map(split_name, names) if name in SPLITS), None)


def folder_split(file: Path, root: Path) -> str | None:
    """The split that the folders between a data set's root and a file name."""
    return first_split(file.parent.relative_to(root).parts)


def in_split(file: Path, split: str | None, root: Path) -> bool:
    """False only if the file lies in another split's folder."""
    return split is None or folder_split(file, root) in (split, None)


def only_split(root: Path) -> str:
    """The name for data that is not divided: its folder's, if that is a split's."""
    return first_split([root.name]) or UNSPLIT


def group_by_folder(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Files by the split that their folders name. Where only some do, the rest are `other`."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        groups[folder_split(file, root) or OUTSIDE].append(file)
    return {only_split(root): groups[OUTSIDE]} if list(groups) == [OUTSIDE] else dict(groups)
