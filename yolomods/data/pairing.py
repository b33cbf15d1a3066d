"""Finding the file that belongs to another, in layouts that keep the two apart."""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from yolomods.data.disk import Disk
from yolomods.data.images import is_picture
from yolomods.data.splits import folder_split
from yolomods.data.text import folded

_PICTURE_WORD = re.compile(r"(jpe?g|png)?(images?|imgs?)|pictures?|pics?|photos?|图片|图像")
_LABEL_WORD = re.compile(r"(yolo)?(labels?|txts?)|annotations?|xmls?|标签|标注")


def as_path(written: str) -> Path:
    """A path from a file that may have been written on Windows."""
    return Path(os.path.expanduser(written.strip().replace("\\", "/")))  # noqa: PTH111


class LabelFiles:
    """Finds a picture's label files: under `labels` in place of `images` and the like, or beside it."""

    def __init__(self, disk: Disk, root: Path, suffix: str) -> None:
        self._disk, self._root, self._suffix = disk, root, suffix
        self._by_folder: dict[Path, dict[str, list[Path]]] = {}
        self.seen: dict[Path, bool] = {}
        """Each file in a folder of labels, and whether a picture of its name lies in a folder that was asked about."""

    def of(self, picture: Path) -> list[Path]:
        """The likeliest first."""
        if (folder := picture.parent) not in self._by_folder:
            self._by_folder[folder] = self._pair(folder)
        return self._by_folder[folder].get(picture.name, [])

    def orphans(self) -> list[Path]:
        return [file for file, paired in self.seen.items() if not paired]

    def _pair(self, folder: Path) -> dict[str, list[Path]]:
        by_stem, by_likeness = defaultdict(list), defaultdict(list)
        for name in filter(is_picture, self._disk.names(folder)):
            stem = name.rpartition(".")[0]
            by_stem[stem].append(name)
            by_likeness[folded(stem)].append(name)
            by_likeness[folded(name)].append(name)
        pairs = defaultdict(list)
        for place in dict.fromkeys(filter(None, self._label_folders(folder))):
            names = [name for name in self._disk.names(place) if name.lower().endswith(self._suffix)]
            stems = {place / name: name[: -len(self._suffix)] for name in names}
            # A file of the very name goes before `A.txt` and `a.jpg.txt`.
            found = {file: by_stem[stem] for file, stem in stems.items() if stem in by_stem}
            found |= {file: by_likeness.get(folded(stem), []) for file, stem in stems.items() if file not in found}
            for file, pictures in found.items() if any(found.values()) else ():
                self.seen[file] = self.seen.get(file, False) or bool(pictures)
                for name in pictures:
                    pairs[name].append(file)
        return pairs

    def _label_folders(self, folder: Path) -> Iterator[Path | None]:
        levels = [folder, *folder.parents]
        for above in [each for each in levels if each.name.lower() == "images"][:1]:
            yield self._disk.find(above.parent / "labels" / folder.relative_to(above))
        yield folder
        for above in takewhile(lambda each: each != self._root and each.is_relative_to(self._root), levels):
            for name in filter(lambda name: _LABEL_WORD.search(name.lower()), self._disk.names(above.parent)):
                rest = _without(_LABEL_WORD, name)
                if rest == _without(_PICTURE_WORD, above.name):
                    yield above.parent / name / folder.relative_to(above)
                elif not rest and not _PICTURE_WORD.search(above.name.lower()):
                    yield above.parent / name / folder.relative_to(above.parent)
        if not _PICTURE_WORD.fullmatch(folder.name.lower()):
            yield self._disk.find(folder / "labels")


def _without(word: re.Pattern[str], name: str) -> str:
    return re.sub(r"[\W_]+", "", word.sub("", name.lower()))


class PictureIndex:
    """Finds pictures by the names that other files give them: the end of a path, or a stem."""

    def __init__(self, pictures: Iterable[Path], root: Path) -> None:
        self._pictures, self._root = sorted(pictures, key=str), root
        self._by_length: dict[int, dict[tuple[str, ...], list[Path]]] = {}
        self._folders = {folded(name) for folder in {each.parent for each in self._pictures} for name in folder.parts}

    def by_path(self, written: Path, near: Path, split: str | None) -> list[Path]:
        """The pictures that share the longest end with a path, which may be another computer's."""
        parts = tuple(map(folded, written.parts))
        known = 1 + len(list(takewhile(self._folders.__contains__, reversed(parts[:-1]))))
        for length in range(min(known, len(parts), 8), 0, -1):
            if found := self._nearest(self._with_end(length).get(parts[-length:], []), near, split):
                return [each for each in found if each.name == written.name] or found
        return []

    def by_stem(self, stem: str, near: Path, split: str | None) -> list[Path]:
        found = self._nearest(self._with_end(0).get((folded(stem),), []), near, split)
        return [each for each in found if each.stem == stem] or found

    def _with_end(self, length: int) -> dict[tuple[str, ...], list[Path]]:
        if length not in self._by_length:
            groups = self._by_length.setdefault(length, defaultdict(list))
            for picture in self._pictures:
                groups[tuple(map(folded, picture.parts[-length:] if length else [picture.stem]))].append(picture)
        return self._by_length[length]

    def _nearest(self, candidates: Sequence[Path], near: Path, split: str | None) -> list[Path]:
        """Those in the closest folder, but none in another split's. More than one is a tie."""

        def split_of(picture: Path) -> str | None:
            return folder_split(picture.parent, self._root)

        def rank(picture: Path) -> tuple[bool, bool, bool]:
            return picture.parent == near, split_of(picture) == split, picture.parent.name == near.name

        for above in (near, *near.parents) if len(candidates) > 1 else [None]:
            inside = candidates
            if above is not None:
                start = os.path.join(above, "")  # noqa: PTH118
                first, last = (bisect_left(candidates, each, key=str) for each in (start, start + "\U0010ffff"))
                inside = candidates[first:last]
            if fitting := [each for each in inside if split is None or split_of(each) in (split, None)]:
                best = max(map(rank, fitting)) if len(fitting) > 1 else None
                return [each for each in fitting if best is None or rank(each) == best]
        return []
