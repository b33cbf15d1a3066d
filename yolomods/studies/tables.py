"""What a study found, as tables and in words."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from yolomods.errors import listed
from yolomods.studies.costs import Costs
from yolomods.studies.formats import Cell, Number, Table
from yolomods.studies.resampling import DRAWS
from yolomods.studies.results import Comparison, Findings
from yolomods.studies.statistics import CANNOT_TELL, NO_CLAIM, RARE
from yolomods.studies.study import METRICS
from yolomods.training.run import VARIANT_OPTIONS

SCORES = {"precision": "Precision", "recall": "Recall", "map50": "mAP50", "map": "mAP50-95"}
SPREAD = "in percent, as the mean and the standard deviation over the seeds"
# With more classes, they become the rows.
MOST_CLASS_COLUMNS = 12


def tables_of(findings: Findings, costs: Costs) -> dict[str, Table]:
    accuracy = _accuracy(findings)
    spent = (
        [Number(each.parameters / 1e6, form=".2f"), Number(each.gflops, form=".2f"), Number(1000 / each.milliseconds)]
        for each in costs.by_variant.values()
    )
    rows = [[*row, *more] for row, more in zip(accuracy.rows, spent, strict=True)]
    headings, caption = [*accuracy.headings, "Parameters, M", "GFLOPs", "FPS"], f"{accuracy.caption} {costs.caption}"
    tables = {
        "results": Table(caption, headings, rows),
        "accuracy": accuracy,
        "differences": _differences(findings),
        "classes": _classes(findings),
        "variants": _variants(findings, costs),
        "seeds": _seeds(findings),
    }
    note = " Runs that failed or are not finished are left out, as the protocol lists." * bool(findings.missing)
    return {name: each._replace(caption=each.caption + note) for name, each in tables.items()}


def what_would_settle(comparison: Comparison) -> str:
    found = comparison.difference
    if found.verdict == NO_CLAIM:
        return "three seeds, to begin with" if found.seeds < 2 else "more pictures"
    if found.verdict != CANNOT_TELL:
        return ""
    return f"about {found.seeds_needed} seeds" if found.seeds_needed else "more pictures, and not seeds alone"


def protocol_of(findings: Findings, costs: Costs) -> str:
    scores, metric = findings.first(next(iter(findings.results))).scores, METRICS[findings.metric]
    trainings = {name: _training(findings, name) for name in findings.results}
    groups = {text: [name for name, each in trainings.items() if each == text] for text in trainings.values()}
    sentences = [
        f"{'Every variant' if len(groups) == 1 else listed(names, 99)} trained {text}."
        for text, names in groups.items()
    ]
    firsts = [each.protocols[0]["training"] for own in findings.results.values() for each in own.values()]
    weights = "last weights" if findings.checkpoint == "last" else "weights that did best on the validation split"
    is_fresh = all(each.get("start") in ("scratch", "a pretrained backbone") for each in firsts)
    sentences.append(
        f"The table of variants lists their networks and other options. The {weights} were scored by pycocotools in "
        f"float32, on the {findings.split} split of {findings.dataset.root.name}: {scores.images:,} pictures with "
        f"{scores.labels:,} boxes, and up to {scores.max_det} detections per picture and class. These runs neither "
        f"trained on that split nor chose weights by it{'' if is_fresh else '; their start was not checked'}. "
        "Precision and recall hold at IoU 0.5, at the confidence with the best F1 on that split."
    )
    if findings.comparisons:
        is_alike = len({(each.get("data_digest"), each.get("batch")) for each in firsts}) == 1
        if is_alike and any(each.difference.is_paired for each in findings.comparisons):
            sentences.append("Runs with one seed saw the pictures in one order, and started alike in shared nodes.")
        sentences.append(
            f"The interval of a difference in {metric} joins Student's margin over the seeds with one from {DRAWS} "
            "resamplings of the scored pictures, which are taken to be independent. Intervals are widened for classes "
            f"in fewer than {RARE} pictures, and by Bonferroni's rule, so that all hold together with 95% confidence."
        )
    return " ".join([*sentences, costs.method, *(f"Left out is {each}" for each in findings.missing)])


def _training(findings: Findings, variant: str) -> str:
    results, stages = findings.results[variant], list[str]()
    for protocols in zip(*(each.protocols for each in results.values()), strict=False):

        def said(key: str, protocols: Sequence[Any] = protocols) -> str:
            values = (each["training"].get(key, each.get(key)) for each in protocols)
            return " or ".join(
                dict.fromkeys(f"{each:.3g}" if isinstance(each, float) else str(each) for each in values if each)
            )

        slowed = said("start") != "scratch" and said("trained_lr_ratio") not in ("", "1")
        view = f"in tiles at {said('imgsz')} px" if protocols[0].get("tiles") else f"at {said('imgsz')} px"
        parts = {
            "for {} epochs": said("epochs_run") or said("epochs"),
            "on {} pictures": said("pictures"),
            "{}": view,
            "from {}": said("start") if not stages else "",
            "with batch {},": said("batch"),
            "the recipe {},": said("recipe"),
            f"{said('optimizer')} at a rate of {{}},": said("lr"),
            "times {} for nodes that had been trained,": said("trained_lr_ratio") if slowed else "",
            "in {}": said("precision"),
            "(yolomods {})": said("release"),
        }
        stages.append(" ".join(form.format(value) for form, value in parts.items() if value))
    return f"with {'seeds' if len(results) > 1 else 'seed'} {listed(results, 99)} " + ", and then ".join(stages)


def _percent(values: Iterable[float | None]) -> Cell:
    known = [100 * each for each in values if each is not None]
    return Number(fmean(known), stdev(known) if len(known) > 1 else None) if known else "n/a"


def _accuracy(findings: Findings) -> Table:
    rows = [
        [
            name,
            Number(len(own), form="d"),
            *(_percent(getattr(each.scores, key) for each in own.values()) for key in SCORES),
        ]
        for name, own in findings.results.items()
    ]
    return Table(f"Scores on the {findings.split} split, {SPREAD}.", ["Variant", "Seeds", *SCORES.values()], rows)


def _differences(findings: Findings) -> Table:
    rows = []
    for each in findings.comparisons:
        mean, margin = each.difference[:2]
        values = [mean] if margin is None else [mean, mean - margin, mean + margin]
        numbers = [*(Number(100 * value, form="+.2f") for value in values), "", ""][:3]
        rows.append([each.variant, each.against, *numbers, each.difference.verdict, what_would_settle(each)])
    caption = (
        f"Differences in {METRICS[findings.metric]}, in points. The 95% intervals cover the seeds and the scored "
        "pictures, and allow for the number of comparisons. The last column takes each difference as measured."
    )
    return Table(caption, ["Variant", "Against", "Difference", "From", "To", "Verdict", "What would settle it"], rows)  # type: ignore[arg-type]


def _classes(findings: Findings) -> Table:
    key, names = findings.metric.removeprefix("m"), findings.dataset.label_names
    labels = sorted(set(findings.pictures.objects.labels.tolist()))
    grid: list[Sequence[Any]] = [["Variant", *(names[label] for label in labels)]]
    for name, own in findings.results.items():
        grid.append([name, *(_percent(getattr(each.scores.classes[x], key) for each in own.values()) for x in labels)])
    if len(labels) > MOST_CLASS_COLUMNS:
        grid = [["Class", *findings.results], *list(zip(*grid, strict=True))[1:]]
    return Table(f"{METRICS[findings.metric].removeprefix('m')} of each class, {SPREAD}.", grid[0], grid[1:])


def _variants(findings: Findings, costs: Costs) -> Table:
    def options(name: str) -> str:
        def text(value: Any) -> str:
            return " ".join(value) if isinstance(value, list) else Path(str(value)).name

        stages = (each["training"] for each in findings.first(name).protocols)
        shown = [key for key in VARIANT_OPTIONS if key not in ("mods", "backbone")]
        return "; then ".join(
            dict.fromkeys(", ".join(f"{key}: {text(x[key])}" for key in shown if key in x) for x in stages)
        )

    rows = [[name, each.network, options(name)] for name, each in costs.by_variant.items()]
    return Table(
        "Each variant's network, and its options beyond the protocol's.", ["Variant", "Network", "Options"], rows
    )


def _seeds(findings: Findings) -> Table:
    rows = [
        [name, Number(seed, form="d"), *(Number(100 * getattr(each.scores, key), form=".2f") for key in SCORES)]
        for name, own in findings.results.items()
        for seed, each in own.items()
    ]
    return Table("Every run's scores, in percent.", ["Variant", "Seed", *SCORES.values()], rows)  # type: ignore[arg-type]
