"""Scores and counts of trained weights, and the memory of `predict`: `python benchmarks/tiles.py DATA WEIGHTS...`.

Counts are `predict`'s on the validation pictures, at the confidence with the best F1 on the training pictures.
Memory is measured with the last weights, on Linux.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from belt import HEIGHT, WIDTH, Belt
from PIL import Image

from yolomods import load_model
from yolomods.data.dataset import Dataset
from yolomods.data.discover import read_dataset
from yolomods.evaluation.evaluate import evaluate
from yolomods.export.samples import thinned
from yolomods.field.video import VideoWriter

MOST_DETECTIONS = 500


def scores_and_counts(weights: str, dataset: Dataset) -> str:
    model, split = load_model(weights), dataset.split("val")
    scores = evaluate(model, dataset, max_det=MOST_DETECTIONS).scores
    conf = evaluate(model, thinned(dataset, "train", 40, None), "train").scores.confidence
    found = model.predict(map(split.path, range(len(split))), conf=conf)
    truth = np.array([len(split.truth(index).wanted()[1]) for index in range(len(split))])
    errors = np.array([len(each["labels"]) for each in found]) - truth
    counts = f"{np.abs(errors).mean():.1f} of {truth.mean():.1f} | {errors.sum() / truth.sum():+.1%}"
    return f"| {weights} | {scores.map:.3f} | {scores.map50:.3f} | {conf:.2f} | {counts} |"


def peak_megabytes(*options: object) -> int:
    process = subprocess.Popen([sys.executable, "-m", "yolomods", "predict", *map(str, options)])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024 // 10**6


def memory(weights: str, dataset: Dataset, folder: Path) -> list[str]:
    photograph, split = Image.new("RGB", (8000, 6000)), dataset.split("val")
    corners = [(x, y) for x in range(0, 8000, 1280) for y in range(0, 6000, 1280)]
    for corner, index in zip(corners, cycle(range(len(split)))):
        photograph.paste(Image.open(split.path(index)), corner)
    exif = Image.Exif()
    exif[274] = 6
    photograph.save(folder / "large.jpg", exif=exif, quality=90)
    del photograph
    with closing(VideoWriter(folder / "long.mp4", 25, (WIDTH, HEIGHT))) as video:
        for frame in islice(cycle(frame for frame, _ in Belt(30, seed=0).frames()), 10_000):
            video.write(frame)
    cases = {"48 megapixels in tiles": ("large.jpg", "--tile")}
    for frames in (1000, 10_000):
        options = f"--tile no --imgsz 128 --conf 0.01 --line 0.5 0 0.5 1 --max-frames {frames}"
        cases[f"{frames:,} frames"] = ("long.mp4", *options.split())
    return [
        f"{name}: {peak_megabytes('--weights', weights, '--source', folder / file, *rest, '--out', folder / name)} MB"
        for name, (file, *rest) in cases.items()
    ]


def main(data: str, *all_weights: str) -> None:
    dataset = read_dataset(data)
    # First, because a child's peak counts what its parent held.
    with tempfile.TemporaryDirectory() as folder:
        peaks = memory(all_weights[-1], dataset, Path(folder))
    heading = "| Weights | mAP50-95 | mAP50 | Confidence | Mean error of a picture's count | Error of the total |"
    print(heading, "|---" * 6 + "|", *(scores_and_counts(each, dataset) for each in all_weights), "", *peaks, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
