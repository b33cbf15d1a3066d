"""What a study found, as tables and in words."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from yolomods.errors import listed
from yolomods.studies.costs import Costs
from yolomods.studies.formats import Cell, Number, Table
from yolomods.studies.resampling import DRAWS
from yolomods.studies.results import Comparison, Findings
from yolomods.studies.statistics import CANNOT_TELL, NO_CLAIM
from yolomods.studies.study import METRICS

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
    return {
        "results": accuracy._replace(headings=[*accuracy.headings, "Parameters, M", "GFLOPs", "FPS"], rows=rows),
        "accuracy": accuracy,
        "differences": _differences(findings),
        "classes": _classes(findings),
        "seeds": _seeds(findings),
    }


def what_would_settle(comparison: Comparison) -> str:
    found = comparison.difference
    if found.verdict == NO_CLAIM:
        return "three seeds, to begin with" if found.seeds < 2 else "more test pictures"
    if found.verdict != CANNOT_TELL:
        return ""
    return f"about {found.seeds_needed} seeds" if found.seeds_needed else "more test pictures, and not seeds alone"


def protocol_of(findings: Findings, costs: Costs) -> str:
    scores, metric = findings.first(next(iter(findings.results))).scores, METRICS[findings.metric]
    trainings = {name: _training(findings, name) for name in findings.results}
    groups = {text: [name for name, each in trainings.items() if each == text] for text in trainings.values()}
    sentences = [
        f"{'Every variant' if len(groups) == 1 else listed(names, 99)} trained {text}."
        for text, names in groups.items()
    ]
    weights = "last weights" if findings.checkpoint == "last" else "weights that did best on the validation split"
    sentences.append(
        f"The {weights} were scored by pycocotools in float32, on the split '{findings.split}' of "
        f"'{findings.dataset.root.name}': {scores.images:,} pictures with {scores.labels:,} boxes, and up to "
        f"{scores.max_det} detections per picture and class. That split had no part in choosing them. Precision and "
        "recall hold at IoU 0.5, at each run's confidence of best F1 on that split."
    )
    if findings.comparisons:
        pairing = "Runs with one seed saw the pictures in one order, and started alike in shared nodes. "
        sentences.append(
            pairing
            * any(each.difference.is_paired for each in findings.comparisons)
            + f"The interval of a difference in {metric} joins Student's margin over the seeds with one from {DRAWS} "
            "resamplings of the test pictures, which are taken to be independent. Intervals are widened by "
            "Bonferroni's rule, so that all hold together with 95% confidence."
        )
    return " ".join([*sentences, costs.method])


def _training(findings: Findings, variant: str) -> str:
    results, stages = findings.results[variant], list[str]()
    for protocols in zip(*(each.protocols for each in results.values()), strict=False):

        def said(key: str, protocols: Sequence[Any] = protocols) -> str:
            values = (each["training"].get(key, each.get(key)) for each in protocols)
            return " or ".join(
                dict.fromkeys(f"{each:.3g}" if isinstance(each, float) else str(each) for each in values if each)
            )

        view = f"in tiles at {said('imgsz')} px" if protocols[0].get("tiles") else f"at {said('imgsz')} px"
        parts = {
            "for {} epochs": said("epochs"),
            "on {} pictures": said("pictures"),
            "{}": view,
            "from {}": said("start") if not stages else "",
            "with batch {},": said("batch"),
            "the recipe {},": said("recipe"),
            f"{said('optimizer')} at a rate of {{}},": said("lr"),
            "in {}": said("precision"),
            "(yolomods {})": said("release"),
        }
        stages.append(" ".join(form.format(value) for form, value in parts.items() if value))
    return f"with the seed(s) {listed(results, 99)} " + ", and then ".join(stages)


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
    return Table(f"Scores on the split '{findings.split}', {SPREAD}.", ["Variant", "Seeds", *SCORES.values()], rows)


def _differences(findings: Findings) -> Table:
    rows = []
    for each in findings.comparisons:
        mean, margin = each.difference[:2]
        values = [mean] if margin is None else [mean, mean - margin, mean + margin]
        numbers = [*(Number(100 * value, form="+.1f") for value in values), "", ""][:3]
        rows.append([each.variant, each.against, *numbers, each.difference.verdict, what_would_settle(each)])
    caption = (
        f"Differences in {METRICS[findings.metric]}, in points. The 95% intervals cover the seeds and the test "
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


def _seeds(findings: Findings) -> Table:
    rows = [
        [name, Number(seed, form="d"), *(Number(100 * getattr(each.scores, key), form=".2f") for key in SCORES)]
        for name, own in findings.results.items()
        for seed, each in own.items()
    ]
    return Table("Every run's scores, in percent.", ["Variant", "Seed", *SCORES.values()], rows)  # type: ignore[arg-type]
