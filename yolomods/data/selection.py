"""The pictures that a run may use: proved readable, divided if need be, and with no leak into training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from yolomods.data.dataset import Dataset
from yolomods.data.division import DEFAULT_RATIOS, divide
from yolomods.data.findings import Findings, Kind, refusal
from yolomods.data.fingerprint import Fingerprint, fingerprint_of
from yolomods.data.leaks import without_leaks
from yolomods.data.membership import Membership, divide_by, membership_of
from yolomods.data.splits import SPLITS, TRAIN_AND_VAL, UNSPLIT
from yolomods.data.survey import Survey, survey

# Fixed, so that runs with different seeds are scored on the same pictures.
DIVISION_SEED = 0
SKIP_ADVICE = "To go on without the pictures concerned, use --skip-faulty (skip_faulty=True)."
_USES = {"train": "training", "val": "validation"}


@dataclass(frozen=True)
class Selection:
    """`membership` is set if the data had to be divided."""

    dataset: Dataset
    fingerprint: Fingerprint
    membership: Membership | None = None

    @property
    def validates(self) -> bool:
        return _USES["val"] in self.fingerprint


def require_sound(dataset: Dataset, names: Sequence[str], skip_faulty: bool) -> None:
    """Refuse, all at once, whatever is wrong in these splits."""
    if (errors := dataset.errors(names)) and not skip_faulty:
        raise refusal(errors, SKIP_ADVICE)


def select_for_scoring(dataset: Dataset, name: str, skip_faulty: bool = False) -> Dataset:
    dataset = survey(dataset.including([name]), [name]).dataset
    require_sound(dataset, [name], skip_faulty)
    return _without_faulty(dataset, [name])


def undivided_splits(dataset: Dataset) -> list[str]:
    """The splits that training would pool and divide, for data that has nothing to validate on."""
    labelled = [name for name in dataset.splits if name not in dataset.missing]
    if not any(map(dataset.has, SPLITS)):
        return labelled
    # Any further split may be what the user validates on, or a class that happens to be called "train".
    return ["train"] if not dataset.has("val") and set(labelled) - {"test"} == {"train"} else []


def select_for_training(
    dataset: Dataset,
    train: str,
    val: str | None,
    test: str,
    *,
    skip_faulty: bool = False,
    keep_copies: bool = False,
    membership: Membership | None = None,
) -> Selection:
    """`val` is `None` for a run that scores nothing. `membership` is an earlier division, to be used if one is due."""
    names = {"train": train, "val": val} if val else {"train": train}
    wants_division = train == "train" and (val == "val" or (val is None and not dataset.has(train)))
    pool = undivided_splits(dataset) if wants_division else []
    dataset, sources = dataset.including(names.values()), pool or list(names.values())
    if not (pool or dataset.errors(sources)):
        _require_splits(dataset, names)
    surveyed = survey(dataset, [*sources, "val", "test", test])
    require_sound(surveyed.dataset, sources, skip_faulty)
    if pool:
        divided = _divide_as_before(surveyed.dataset, membership) if membership else _divide(surveyed, pool)
        surveyed = replace(surveyed, dataset=divided)

    dataset = _without_faulty(without_leaks(surveyed, train, val, test, keep_copies), list(names.values()))
    splits = {_USES[use]: dataset.split(name) for use, name in names.items()}
    return Selection(
        _noting_unused(dataset, [*names.values(), test]),
        fingerprint_of(splits, dataset.label_names, surveyed),
        membership_of(surveyed.dataset) if pool else None,
    )


def _require_splits(dataset: Dataset, names: Mapping[str, str]) -> None:
    for use, name in names.items():
        dataset.split(name, f"--{use}-split ({use}_split=), or divide the pictures anew with 'yolomods split'")


def _divide(surveyed: Survey, pool: Sequence[str]) -> Dataset:
    whole = surveyed.dataset
    if "test" not in whole.splits:
        return divide(surveyed, pool, DEFAULT_RATIOS, DIVISION_SEED)
    divided = divide(surveyed, pool, DEFAULT_RATIOS[:2], DIVISION_SEED)
    return replace(divided, splits={**divided.splits, "test": whole.splits["test"]}, missing=whole.missing)


def _divide_as_before(whole: Dataset, membership: Membership) -> Dataset:
    """The data's own test split stays whole, however it has grown."""
    own = {name: paths for name, paths in membership_of(whole).items() if name == "test"}
    return divide_by(whole, {**membership, **own})


def _without_faulty(dataset: Dataset, names: Sequence[str]) -> Dataset:
    keys = set(map(dataset.resolve, names))
    sound = {name: each.select(~each.pictures.faulty) for name, each in dataset.splits.items() if name in keys}
    return replace(dataset, splits={**dataset.splits, **sound})


def _noting_unused(dataset: Dataset, used: Sequence[str]) -> Dataset:
    findings, expected = Findings(dataset.findings), (*map(dataset.resolve, used), *SPLITS, TRAIN_AND_VAL)
    for name, split in dataset.splits.items():
        if len(split) and name not in expected and UNSPLIT not in used:
            findings.add(Kind.UNUSED_SPLIT, name, None, f"{len(split):,} picture(s), from {split.path(0)} on.")
    return replace(dataset, findings=findings)
