"""Unsplit data, divided as it was when some weights were trained."""

import logging
from pathlib import Path

from yolomods.data.dataset import Dataset
from yolomods.data.division_file import DIVISION_FOLDER, membership_behind
from yolomods.data.membership import Membership, divide_by
from yolomods.data.selection import undivided_splits
from yolomods.errors import UserError

log = logging.getLogger("yolomods")


def divided_as_trained(
    dataset: Dataset, weights: str | Path, split: str, option: str = "--split", quietly: bool = False
) -> tuple[Dataset, Membership | None]:
    """Data that has this split, or needs none, comes back as it is."""
    name = dataset.resolve(split)
    if name not in ("val", "test") or dataset.has(split) or not undivided_splits(dataset):
        return dataset, None
    if (membership := membership_behind(weights, dataset)) is None:
        raise UserError(
            f"{dataset.root} has no split '{split}'. Score all of it with {option} all, or, if these weights "
            f"were trained on it, give their run's folder '{DIVISION_FOLDER}' as --data."
        )
    log.log(
        logging.DEBUG if quietly else logging.INFO,
        "The data is divided as it was for training, by %s.",
        Path(weights).parent / DIVISION_FOLDER,
    )
    dataset = divide_by(dataset, membership)
    if lost := len(membership.get(name, ())) - len(dataset.splits.get(name, ())):
        log.warning("%d picture(s) of that split are no longer there.", lost)
    return dataset, membership
