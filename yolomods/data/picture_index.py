"""Finding pictures by the names that other files give them: the end of a path, or a stem."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from yolomods.data.splits import folder_split
from yolomods.data.text import folded

LONGEST_END = 8


class PictureIndex:
    """A path may be another computer's, so its start may differ. But `cam2/1.jpg` is never `cam1/1.jpg`."""

    def __init__(self, pictures: Iterable[Path], root: Path) -> None:
        self._pictures, self._root = sorted(pictures, key=str), root
        self._by_length: dict[int, dict[tuple[str, ...], list[Path]]] = {}
        folders = {each.parent for each in self._pictures}
        self._folder_names = {folded(name) for folder in folders for name in folder.parts[len(root.parts) :]}
        self._written_folders: set[str] = set()

    def expect(self, paths: Iterable[Path]) -> None:
        """Say what will be asked for. A folder that some paths name cannot stand in for one that is missing."""
        self._written_folders |= {folded(path.parent.name) for path in paths}

    def by_path(self, written: Path, near: Path, split: str | None) -> list[Path]:
        """More than one is a tie."""
        parts, folders = tuple(map(folded, written.parts)), self._known_end(written.parent)
        for length in range(min(len(folders) + 1, len(parts), LONGEST_END), 0, -1):
            candidates = self._with_end(length).get(parts[-length:], [])
            if found := self._nearest(self._within(candidates, folders, length - 1), near, split):
                if (
                    not folders
                    and len(parts) > 1
                    and folded(found[0].parent.name) in self._written_folders - {parts[-2]}
                ):
                    return []
                return [each for each in found if each.name == written.name] or found
        return []

    def by_stem(self, stem: str, folder: Path, near: Path, split: str | None) -> list[Path]:
        """`folder` is what is known of the picture's own."""
        folders = self._known_end(folder)
        found = self._nearest(self._within(self._with_end(0).get((folded(stem),), []), folders, 0), near, split)
        return [each for each in found if each.stem == stem] or found

    def _known_end(self, folder: Path) -> list[str]:
        """A folder's last names, from the end, as far as the pictures' folders have them too."""
        return list(takewhile(self._folder_names.__contains__, map(folded, reversed(folder.parts))))

    def _within(self, candidates: Sequence[Path], folders: Sequence[str], matched: int) -> Sequence[Path]:
        if len(folders) == matched:
            return candidates
        return [each for each in candidates if set(folders) <= set(map(folded, each.parts[:-1]))]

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
