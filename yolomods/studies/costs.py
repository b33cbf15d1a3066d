"""Each variant's size, arithmetic and speed."""

import time
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

import torch

from yolomods.build import load_model
from yolomods.data.images import as_batch, padded, read_resized
from yolomods.inference.predictor import CONF, IOU
from yolomods.profiling import count_flops
from yolomods.profiling.latency import hardware_name
from yolomods.progress import progress
from yolomods.studies.results import Findings

ROUNDS, WARM_UP_ROUNDS = 20, 2
# On a quiet machine, the usual pass is hardly slower than the quickest.
QUIET_SPREAD = 1.25


class Cost(NamedTuple):
    parameters: int
    gflops: float
    milliseconds: float


class Costs(NamedTuple):
    by_variant: Mapping[str, Cost]
    method: str


def measure_costs(findings: Findings, device: torch.device) -> Costs:
    """The variants take turns, so that a disturbance meets all alike."""
    counts, models, images = {}, {}, {}
    for name in findings.results:
        model = load_model(findings.first(name).weights).to(device)
        imgsz = model.size_or_default(None)
        counts[name] = sum(each.numel() for each in model.parameters()), sum(count_flops(model, imgsz).values()) / 1e9
        models[name] = model.fused().to_channels_last()
        images[name] = as_batch([padded(*read_resized(findings.pictures.path(0), imgsz), imgsz, imgsz)]).to(device)
    times: dict[str, list[float]] = {name: [] for name in models}
    began, worked = time.perf_counter(), time.process_time()
    for _ in progress(range(WARM_UP_ROUNDS + ROUNDS), "Timing", "round"):
        for name, model in models.items():
            start = time.perf_counter()
            # Suppression reads the scores, and so waits for the device.
            model.detect(images[name], conf=CONF, iou=IOU)
            times[name].append(1000 * (time.perf_counter() - start))
    has_waited = device.type == "cpu" and time.perf_counter() - began > QUIET_SPREAD * (time.process_time() - worked)
    usual = {name: median(each[WARM_UP_ROUNDS:]) for name, each in times.items()}
    is_busy = has_waited or median(usual[name] / min(each) for name, each in times.items()) > QUIET_SPREAD
    where = hardware_name(device) + f" with {torch.get_num_threads()} thread(s)" * (device.type == "cpu")
    method = (
        "Parameters and GFLOPs are those of the network as trained, at its own size; GFLOPs are twice the "
        "multiply-adds of every convolution and matrix product. FPS is for the folded network with decoding and "
        f"suppression, one picture or tile at a time in float32, as the median of {ROUNDS} passes on {where}."
    )
    if is_busy:
        method += " The machine was busy, so the FPS are too low: run the command again when it is quiet."
    return Costs({name: Cost(*counts[name], usual[name]) for name in models}, method)
