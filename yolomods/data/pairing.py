"""Finding the file that belongs to another, in layouts that keep the two apart."""

from collections.abc import Sequence
from pathlib import Path

from yolomods.data.splits import folder_split
from yolomods.errors import UserError, listed


def nearest(candidates: Sequence[Path], to: Path, split: str | None, root: Path) -> Path | None:
    """Of files with the right name, the one in the same split, and then in the closest folder."""

    def closeness(candidate: Path) -> tuple[bool, bool, int]:
        shared_folders = len(set(candidate.parents) & set(to.parents))
        return candidate.parent == to.parent, folder_split(candidate, root) == split, shared_folders

    ranks = list(map(closeness, candidates))
    best = max(ranks, default=None)
    closest = [candidate for candidate, rank in zip(candidates, ranks, strict=True) if rank == best]
    if len(closest) > 1:
        raise UserError(f"{to} could refer to any of {listed(closest)}. Rename or remove all but one.")
    return closest[0] if closest else None
