"""The pictures that a run may use: proved readable, divided if need be, and with no leak into training."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolomods.data.dataset import Dataset, Split
from yolomods.data.division import DEFAULT_RATIOS, divide
from yolomods.data.duplicates.search import find_duplicates
from yolomods.data.findings import Finding, Findings, Kind, refusal
from yolomods.data.splits import OUTSIDE, SPLITS, TRAIN_AND_VAL
from yolomods.data.survey import Survey, survey
from yolomods.errors import UserError, listed

# Fixed, so that runs with different seeds are scored on the same pictures.
DIVISION_SEED = 0
SKIP_ADVICE = "To go on without the pictures concerned, use --skip-faulty (skip_faulty=True)."


@dataclass(frozen=True)
class Selection:
    """`division` is set if the data had to be divided. `fingerprint` changes whenever a picture or a label does."""

    dataset: Dataset
    fingerprint: Mapping[str, Mapping[str, Any]]
    division: Dataset | None = None
    ratios: Sequence[float] = ()


def require_sound(dataset: Dataset, names: Sequence[str], skip_faulty: bool) -> None:
    """Refuse, all at once, whatever is wrong in these splits."""
    if (errors := dataset.errors(names)) and not skip_faulty:
        raise refusal(errors, SKIP_ADVICE)


def select_for_scoring(dataset: Dataset, name: str, skip_faulty: bool = False) -> Dataset:
    dataset = survey(dataset, [name]).dataset
    require_sound(dataset, [name], skip_faulty)
    return _without_faulty(dataset, [name])


def undivided_split(dataset: Dataset) -> str | None:
    """The split that training would divide, for data that has none to validate on."""
    if dataset.has("val") and len(dataset.splits) + len(dataset.missing.keys() - dataset.splits.keys()) > 1:
        return None
    names = [name for name in dataset.splits if name not in dataset.missing]
    if "train" in dataset.missing:
        return None
    return "train" if "train" in names else names[0] if len(names) == 1 and names != [OUTSIDE] else None


def select_for_training(
    dataset: Dataset, train: str, val: str | None, test: str, *, skip_faulty: bool = False, keep_copies: bool = False
) -> Selection:
    """`val` is `None` for a run that scores nothing."""
    pool = undivided_split(dataset) if train == "train" and (val == "val" or not dataset.has(train)) else None
    if val not in ("val", None):
        pool = None
    used = [pool] if pool else [name for name in (train, val) if name]
    for name, use in () if pool else zip(used, ("train", "val"), strict=False):
        if not dataset.errors(used):
            dataset.split(name, f"--{use}-split ({use}_split=)")
    surveyed = survey(dataset, [*used, "val", "test", test])
    require_sound(surveyed.dataset, used, skip_faulty)

    division, ratios = None, list[float]()
    if pool:
        has_test = pool != "test" and "test" in dataset.splits
        ratios = list(DEFAULT_RATIOS[: 2 if has_test else 3])
        division = divide(surveyed, [pool], ratios, DIVISION_SEED)
        if has_test:
            splits = {**division.splits, "test": surveyed.dataset.splits["test"]}
            division = replace(division, splits=splits, missing=dataset.missing)
        surveyed, used = replace(surveyed, dataset=division), [name for name in (train, val) if name]

    dataset = _without_faulty(_without_leaks(surveyed, train, val, test, keep_copies), used)
    dataset = _noting_unused(dataset, [*used, test])
    uses = dict(zip(("training", "validation"), used, strict=False))
    fingerprint = {use: _fingerprint(dataset.split(name), dataset, surveyed) for use, name in uses.items()}
    return Selection(dataset, fingerprint, division, ratios)


def changes(before: Mapping[str, Mapping[str, Any]], now: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """How two fingerprints differ, in words."""
    found = []
    for use in (use for use in now if use in before):
        old, new = before[use], now[use]
        for what, digest in (("pictures", "pixels"), ("boxes", "labels")):
            if old[what] != new[what]:
                found.append(f"{use} had {old[what]:,} {what} and now has {new[what]:,}")
                break
            if old[digest] != new[digest]:
                found.append(f"some {use} {what} are different, or in another order")
                break
    return found


def _without_faulty(dataset: Dataset, names: Sequence[str]) -> Dataset:
    keys = set(map(dataset.resolve, names))
    sound = {name: each.select(~each.pictures.faulty) for name, each in dataset.splits.items() if name in keys}
    return replace(dataset, splits={**dataset.splits, **sound})


def _noting_unused(dataset: Dataset, used: Sequence[str]) -> Dataset:
    findings, expected = Findings(dataset.findings), (*map(dataset.resolve, used), *SPLITS, TRAIN_AND_VAL)
    for name, split in dataset.splits.items():
        if name not in expected:
            findings.add(
                Kind.UNUSED_SPLIT, name, None, f"{len(split):,} pictures, the first {listed(split.file_names()[:1])}"
            )
    return replace(dataset, findings=findings)


def _held_out(dataset: Dataset, train: str, val: str | None, test: str) -> list[str]:
    def is_chosen_for_training(name: str) -> bool:
        """As `val` is by someone who trains on `trainval` and scores `test`."""
        files = dataset.splits[name].pictures.files, dataset.splits[train].pictures.files
        return train != "train" and name != val and bool(np.isin(*files).all())

    names = dict.fromkeys(dataset.resolve(name) for name in (val, test, "val", "test") if name)
    return [name for name in names if name in dataset.splits and name != train and not is_chosen_for_training(name)]


def _without_leaks(surveyed: Survey, train: str, val: str | None, test: str, keep_copies: bool) -> Dataset:
    dataset = surveyed.dataset
    train, val = dataset.resolve(train), val and dataset.resolve(val)
    if train not in dataset.splits or not (held_out := _held_out(dataset, train, val, test)):
        return dataset
    if val in (None, train):
        # Nothing is to be scored on a split that is only the training pictures under another name.
        own = dataset.splits[train].pictures.files
        held_out = [name for name in held_out if not np.array_equal(dataset.splits[name].pictures.files, own)]
    found = find_duplicates(surveyed, [*held_out, train], across_only=True)
    families, start = found.families(), int((found.homes < len(held_out)).sum())
    leaks = families[start:] < start

    findings, described = Findings(dataset.findings), dict[int, Finding]()
    kind = Kind.KEPT_LEAK if keep_copies else Kind.LEAK
    for first, second, relation in found.pairs:
        if first < start <= second and relation.certain == leaks[second - start] and second not in described:
            described[second] = found.describe(
                kind if relation.certain else Kind.ALIKE_ACROSS, first, second, relation.value
            )
    for row in (start + leaks.nonzero()[0]).tolist():
        if row not in described:
            described[row] = found.describe(kind, families[row], row, "a copy of a copy of")
    findings += (described[row] for row in sorted(described))
    if keep_copies:
        return replace(dataset, findings=findings)
    if len(leaks) and leaks.all():
        raise UserError(
            f"Every picture of '{train}' is also a validation or test picture, or a copy of one. Divide the data with "
            f"'yolomods split', or score the training pictures on purpose with --val-split {train} (val_split=)."
        )
    return replace(dataset, splits={**dataset.splits, train: dataset.splits[train].select(~leaks)}, findings=findings)


def _fingerprint(split: Split, dataset: Dataset, surveyed: Survey) -> dict[str, Any]:
    """By content, so that data may be moved or copied."""
    labels = hashlib.sha256(ascii(dataset.label_names).encode())
    for column in (split.pictures.counts, *split.objects):
        labels.update(column.tobytes())
    pixels = hashlib.sha256(surveyed.digests_of(split).tobytes())
    counts = {"pictures": len(split), "boxes": len(split.objects.labels)}
    return {**counts, "pixels": pixels.hexdigest(), "labels": labels.hexdigest()}
