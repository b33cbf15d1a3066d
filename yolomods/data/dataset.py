"""A data set in memory, whatever format it came from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolomods.data.splits import SPLITS, split_name
from yolomods.errors import UserError, listed


class Labelled(NamedTuple):
    """One object as a reader finds it. An ignored one is neither learnt nor scored."""

    box: tuple[float, float, float, float]
    label: int
    where: str
    ignored: bool = False
    area: float | None = None


class LabelledPicture(NamedTuple):
    path: Path
    size: tuple[int, int]
    objects: Sequence[Labelled]
    source_id: int | str | None = None


class Truth(NamedTuple):
    """One picture's objects as arrays, with boxes in xyxy pixels."""

    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    ignored: NDArray[np.bool_]
    areas: NDArray[np.float32]

    def wanted(self) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The boxes and labels that are learnt and scored: all but the ignored ones."""
        return self.boxes[~self.ignored], self.labels[~self.ignored]


class Notes:
    """What reading changed or left out: for each kind of event, the places where it happened."""

    def __init__(self) -> None:
        self.places: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, kind: str, place: object) -> None:
        # Keyed by place, because a picture may be in two splits, such as train and trainval.
        self.places[kind][str(place)] = None

    def lines(self) -> list[str]:
        return [f"{kind}: {len(places)} ({listed(places, 1)})" for kind, places in self.places.items()]


class Split:
    """Pictures and their labels. The labels sit in flat arrays, which worker processes share without copying."""

    def __init__(self, pictures: Sequence[LabelledPicture], notes: Notes) -> None:
        self.paths = [picture.path for picture in pictures]
        self.source_ids = [i if picture.source_id is None else picture.source_id for i, picture in enumerate(pictures)]
        kept = [_usable_objects(picture, notes) for picture in pictures]
        objects = [each for group in kept for each in group]
        self.offsets = np.cumsum([0, *map(len, kept)])
        self.objects = Truth(
            np.array([each.box for each in objects], np.float32).reshape(-1, 4),
            np.array([each.label for each in objects], np.int64),
            np.array([each.ignored for each in objects], np.bool_),
            np.array([each.area for each in objects], np.float32),
        )

    def __len__(self) -> int:
        return len(self.paths)

    def truth(self, index: int) -> Truth:
        rows = slice(self.offsets[index], self.offsets[index + 1])
        boxes, labels, ignored, areas = self.objects
        return Truth(boxes[rows], labels[rows], ignored[rows], areas[rows])

    @property
    def most_labels(self) -> int:
        return int(np.diff(self.offsets).max(initial=0))


@dataclass(frozen=True)
class Dataset:
    """Named splits with one list of classes. `category_ids` are the source's ids for those classes."""

    root: Path
    num_classes: int
    class_names: Sequence[str] | None
    splits: Mapping[str, Split]
    notes: Notes
    category_ids: Sequence[int | str] = ()
    missing: Mapping[str, str] = field(default_factory=dict)
    """For each split that is there in name but cannot be used, the reason."""

    def split(self, name: str, option: str = "--split") -> Split:
        found = self.splits.get(name) or self.splits.get(split_name(name))
        if found is None and split_name(name) in self.missing:
            raise UserError(self.missing[split_name(name)])
        if found is None:
            raise UserError(f"{self.root} has no split '{name}', only: {listed(self.splits)}. Name one with {option}.")
        return found

    def folders(self) -> set[Path]:
        """The folders that it fills: each picture's, and above that, `images` with its `labels` and the splits."""
        folders = {path.parent for split in self.splits.values() for path in split.paths}
        for folder in list(folders):
            for above in (folder, *folder.parents):
                if above == self.root or not (above.name.lower() == "images" or split_name(above.name) in SPLITS):
                    break
                folders.add(above.parent)
        return folders

    def category_id(self, label: int) -> int | str:
        return self.category_ids[label] if self.category_ids else label


def _usable_objects(picture: LabelledPicture, notes: Notes) -> list[Labelled]:
    """The objects clipped to the picture, with areas, and without repeats and those that have none."""
    width, height = picture.size
    kept: dict[object, Labelled] = {}
    for each in picture.objects:
        x1, y1, x2, y2 = each.box
        box = (max(x1, 0), max(y1, 0), min(x2, width), min(y2, height))
        if box[2] <= box[0] or box[3] <= box[1]:
            notes.add("Boxes left out for having no area in their picture", each.where)
            continue
        if (box, each.label, each.ignored) in kept:
            # Suppression leaves one detection there, so the copy could never be found.
            notes.add("Boxes left out for repeating another exactly", each.where)
            continue
        # Rounding in the label file is not worth a note.
        if max(-x1, -y1, x2 - width, y2 - height) > 0.5:
            notes.add("Boxes clipped to their picture", each.where)
        if each.ignored:
            notes.add("Crowds and difficult objects, neither learnt nor scored", each.where)
        area = each.area or (box[2] - box[0]) * (box[3] - box[1])
        kept[box, each.label, each.ignored] = each._replace(box=box, area=area)
    return list(kept.values())
