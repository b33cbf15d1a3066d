"""Charts of training and of scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from yolomods.evaluation.scores import Scores
from yolomods.figures import add_legend, figure_in
from yolomods.fonts import legible

# More classes than this cannot be told apart in a legend, or read in cells.
MAX_NAMED_CLASSES = 20
HISTORY_PANELS = {
    "Box loss": {"train/box": "box"},
    "Class loss": {"train/cls": "class"},
    "Distribution focal loss": {"train/dfl": "DFL"},
    "mAP": {"val/map50": "mAP50", "val/map": "mAP50-95"},
    "At the best F1": {"val/precision": "precision", "val/recall": "recall", "val/f1": "F1"},
    "Learning rate": {"lr": "rate"},
}


def plot_history(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    with figure_in(path, 12, 6.5) as figure:
        for axes, (title, series) in zip(figure.subplots(2, 3).flat, HISTORY_PANELS.items(), strict=True):
            for key, name in series.items():
                rows = [row for row in history if key in row]
                axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], marker=".", label=name)
            axes.set(title=title, xlabel="Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            if len(series) > 1:
                axes.legend()
                axes.set_ylim(bottom=0)


def plot_precision_recall(path: Path, scores: Scores) -> None:
    recall = np.linspace(0, 1, scores.precision_curves.shape[1])
    names = legible([each.name for each in scores.classes])
    classes = (replace(each, name=name) for each, name in zip(scores.classes, names, strict=True))
    scored = [(each, curve) for each, curve in zip(classes, scores.precision_curves, strict=True) if each.labels]
    named = len(scored) <= MAX_NAMED_CLASSES
    with figure_in(path, 9, 5.5, names) as figure:
        axes = figure.subplots()
        lines = axes.plot(recall, np.mean([curve for _, curve in scored], 0), color="black", linewidth=2.5, zorder=3)
        texts = [f"Mean: {scores.map50:.3f}"]
        for index, (each, curve) in enumerate(scored):
            style = "-" if index < 10 or not named else "--"
            line = axes.plot(recall, curve, style, color=None if named else "silver", linewidth=1.2)
            if named:
                lines += line
                texts.append(f"{each.name}: {each.ap50:.3f}")
        axes.set(title="Precision and recall at IoU 0.5", xlabel="Recall", ylabel="Precision")
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        add_legend(figure, lines, texts, "AP50")


def plot_confusion(path: Path, counts: NDArray[np.int64], names: Sequence[str], conf: float) -> None:
    names = legible(names)
    shown = [label for label in range(len(names)) if counts[label].any() or counts[:, label].any()]
    counts = counts[np.ix_([*shown, -1], [*shown, -1])]
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    texts, ticks = [names[label] for label in shown], range(len(counts))
    side = min(5 + 0.35 * len(shown), 20)
    with figure_in(path, side + 1.5, side, texts) as figure:
        axes = figure.subplots()
        figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="Share of the row", shrink=0.8)
        axes.set_xticks(ticks, [*texts, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(ticks, [*texts, "(background)"])
        axes.set(title=f"At confidence {conf:.3g} and IoU 0.5", xlabel="Predicted", ylabel="Labelled")
        for row, column in zip(*counts.nonzero(), strict=True) if len(shown) <= MAX_NAMED_CLASSES else ():
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(float(column), float(row), str(counts[row, column]), ha="center", va="center", color=colour)
