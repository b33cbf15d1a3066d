"""Text files that list a split's pictures, by path or by name."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

from yolomods.data.assembly import Assembly
from yolomods.data.findings import Kind
from yolomods.data.images import is_picture
from yolomods.data.limits import MAX_LIST_BYTES
from yolomods.data.pairing import PictureIndex, as_path
from yolomods.data.splits import SPLITS, TRAIN_AND_VAL, first_split, group_by_folder, hinted_split, split_name
from yolomods.data.text import numbered_lines
from yolomods.errors import UserError, listed

Groups = dict[str, list[Path]]


def listed_lines(text: str) -> list[tuple[int, str]]:
    """Without comments, and without the quotes and empty cells that a spreadsheet adds."""
    lines = ((number, line.rstrip(",;\t").strip('"')) for number, line in numbered_lines(text))
    return [(number, line) for number, line in lines if line and not line.startswith("# ")]


def read_listing(
    listing: Path, split: str, bases: Sequence[Path], index: Callable[[], PictureIndex], assembly: Assembly
) -> list[Path]:
    """The pictures where the list says, relative to itself or to one of the `bases`, or else wherever they are."""
    disk, findings = assembly.disk, assembly.findings

    @cache
    def folders(written: Path) -> list[tuple[Path, set[str]]]:
        places = filter(None, (disk.find(base / written) for base in (listing.parent, *bases)))
        return [(place, set(disk.names(place))) for place in places]

    pictures: dict[Path, Path] = {}
    for number, line in listed_lines(disk.text(listing, MAX_LIST_BYTES)):
        path = as_path(line)
        if is_picture(path):
            found = [place / path.name for place, names in folders(path.parent) if path.name in names][:1]
            found = found or index().by_path(path, listing.parent, first_split(path.parts[-3:-1][::-1]))
        else:
            found = index().by_stem(path.name, listing.parent / path.parent, None)
        if not found and path.suffix and not path.parent.name:
            found = index().by_stem(path.stem, listing.parent, None)
        found = [each for each in found if first_split(each.parts[-3:-1]) == split] or found
        if len(found) > 1:
            detail = f"'{line}' could be any of {listed(found)}. Write its path."
            findings.add(Kind.AMBIGUOUS, listing, number, detail, split=split)
        elif not found or pictures.get(found[0], path).parts[-2:-1] not in (path.parts[-2:-1], ()):
            findings.add(Kind.MISSING_PICTURE, listing, number, f"there is no picture '{line[:200]}'.", split=split)
        elif pictures.setdefault(found[0], path) is not path:
            findings.add(Kind.REPEATED_PICTURE, listing, number)
    return list(pictures)


def discover_splits(root: Path, files: Sequence[Path], pictures: Sequence[Path], assembly: Assembly) -> Groups:
    """The splits of a folder that has no description: by its lists if it has any, else by its folders."""
    by_folder, listings = group_by_folder(pictures, root), _listings(files, pictures)
    index = cache(lambda: PictureIndex(pictures, root))
    by_list: Groups = defaultdict(list)
    for listing, name in listings.items():
        by_list[name] += read_listing(listing, name, [root], index, assembly)
    if not by_list:
        return by_folder
    if sum(name in SPLITS for name in by_folder) > 1:
        _require_agreement(by_list, by_folder, listings)
        by_list = {name: group for name, group in by_folder.items() if name in SPLITS} | by_list
    return {name: list(dict.fromkeys(group)) for name, group in by_list.items()}


def _listings(files: Sequence[Path], pictures: Sequence[Path]) -> dict[Path, str]:
    """Each list with its split: those of VOC's `ImageSets/Main`, or else those of the highest folder that has any."""
    stems = {picture.stem for picture in pictures}
    by_folder: dict[Path, dict[Path, str]] = defaultdict(dict)
    for file in files:
        if file.suffix.lower() == ".txt" and file.stem not in stems:
            name = split_name(file.stem.lower())
            # VOC's `dog_train.txt` lists the pictures of one class, and `train_0001.txt` is a stray label file.
            if name not in SPLITS and file.stem.lower().endswith(("list", "set", "images", "files")):
                name = hinted_split(file.stem) or name
            if name in (*SPLITS, TRAIN_AND_VAL):
                by_folder[file.parent][file] = name
    chosen = [folder for folder in by_folder if [part.lower() for part in folder.parts[-2:]] == ["imagesets", "main"]]
    if not chosen and by_folder:
        highest = min(len(folder.parts) for folder in by_folder)
        chosen = [folder for folder in by_folder if len(folder.parts) == highest]
        names = [name for folder in chosen for name in set(by_folder[folder].values())]
        if len(names) > len(set(names)):
            raise UserError(
                f"Several folders list the splits: {listed(chosen)}. Name the lists that you mean in a data.yaml, "
                "or move the others away."
            )
    return {file: name for folder in chosen for file, name in by_folder[folder].items()}


def _require_agreement(by_list: Groups, by_folder: Groups, listings: Mapping[Path, str]) -> None:
    homes = {picture: name for name, group in by_folder.items() if name in SPLITS for picture in group}
    for listing, name in listings.items():
        for picture in by_list[name] if name in by_folder and listing.parent.name != "Main" else ():
            if homes.get(picture, name) != name:
                raise UserError(
                    f"{listing} puts {picture} in '{name}', but its folder says '{homes[picture]}'. "
                    "Name the lists or the folders in a data.yaml, or move the lists away."
                )
