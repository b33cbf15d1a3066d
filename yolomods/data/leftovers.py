"""What a folder holds besides the data set that was read from it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from yolomods.data.assembly import Assembly
from yolomods.data.dataset import Dataset
from yolomods.data.description import Description
from yolomods.data.findings import Kind
from yolomods.data.images import OTHER_SUFFIXES, is_picture
from yolomods.data.voc import MASK_FOLDERS
from yolomods.data.yolo import read_class_lists
from yolomods.errors import UserError


def note_other_classes(description: Description, dataset: Dataset, files: Sequence[Path], assembly: Assembly) -> None:
    with suppress(UserError):
        for file, names in read_class_lists(files, assembly.disk).items():
            if any(ours != theirs for ours, theirs in zip(dataset.class_names or (), names, strict=False)):
                detail = f"it lists other classes than {description.file}, which is followed. Correct the wrong one."
                assembly.findings.add(Kind.TWO_READINGS, file, None, detail)


def note_the_rest(dataset: Dataset, files: Sequence[Path], assembly: Assembly) -> None:
    """Account for the pictures in the folder that no split holds."""
    known = {name for split in dataset.splits.values() for name in split.file_names()}
    known |= {each.file for each in assembly.findings if each.kind is Kind.UNLABELLED_FOLDER}
    for file in files:
        if file.suffix.lower() in OTHER_SUFFIXES:
            assembly.findings.add(Kind.OTHER_KIND, file, None, "convert it to JPEG or PNG.")
        elif is_picture(file) and str(file) not in known and file.parent.name not in MASK_FOLDERS:
            assembly.findings.add(Kind.UNLISTED, file)
