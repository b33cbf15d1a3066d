"""Whole training runs: their scores against their time."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from comparison.workbench import Result, Workbench

EPOCHS = 30
SHORT_RUN = {"epochs": 9, "start_size": 0.5}


class Contender(NamedTuple):
    title: str
    side: str
    settings: dict[str, Any]
    seeds: int


PEER = Contender("Ultralytics, defaults", "peer", {"recipe": "defaults"}, 1)
FAST = Contender("`fast`", "ours", {"recipe": "fast"}, 3)
SHORT = Contender(f"`fast`, {SHORT_RUN['epochs']} epochs, growing", "ours", {"recipe": "fast", **SHORT_RUN}, 3)
CONTENDERS = (
    PEER,
    Contender("Ultralytics, tuned", "peer", {"recipe": "tuned"}, 1),
    Contender("`classic`", "ours", {"recipe": "classic"}, 1),
    FAST,
    SHORT,
    Contender(f"{SHORT.title}, float32", "ours", {**SHORT.settings, "precision": "float32"}, 1),
)
CONFIRMING = (PEER._replace(seeds=2), FAST._replace(seeds=2))


def trained(bench: Workbench, contender: Contender, data: str, imgsz: int, seed: int) -> Result:
    settings = {"data": data, "imgsz": imgsz, "epochs": EPOCHS, "batch": 16, "seed": seed, **contender.settings}
    return bench.run(contender.side, "train", **settings)


def scored_runs(bench: Workbench, contenders: Sequence[Contender], data: str, imgsz: int) -> dict[str, list[Result]]:
    """Both sides' last weights go through one scorer."""

    def scored(run: Result) -> Result:
        return bench.run("ours", "score", weights=run["weights"], data=data, imgsz=imgsz) | run

    return {
        each.title: [scored(trained(bench, each, data, imgsz, seed)) for seed in range(each.seeds)]
        for each in contenders
    }


def accuracy_table(runs: dict[str, list[Result]]) -> str:
    rows = ["| Run | mAP50-95 | By seed | mAP50 | Seconds | Of Ultralytics' time |", "|---|---|---|---|---|---|"]
    for title, each in runs.items():
        score, score50, seconds = (mean(run[key] for run in each) for key in ("map", "map50", "seconds"))
        share = seconds / mean(run["seconds"] for run in runs[PEER.title])
        seeds = ", ".join(f"{run['map']:.3f}" for run in each)
        rows.append(f"| {title} | {score:.3f} | {seeds} | {score50:.3f} | {seconds:.0f} | {share:.2f} |")
    return "\n".join(rows)


def plot_accuracy(path: Path, runs: dict[str, list[Result]]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for title, each in runs.items():
        marker = "s" if each[0]["side"] == "peer" else "o"
        points = [run["seconds"] / 60 for run in each], [run["map"] for run in each]
        axes.plot(*points, marker, alpha=0.85, label=title.replace("`", ""))
    axes.set(xlabel="Minutes for the whole process", ylabel="mAP50-95", title="One point for each complete run")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
