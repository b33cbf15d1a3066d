"""`yolomods compare`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from yolomods.cli.failures import as_list
from yolomods.cli.options import read_config
from yolomods.cli.study_output import publish
from yolomods.cli.train import train
from yolomods.data.discover import read_dataset
from yolomods.errors import UserError, unknown_name
from yolomods.files import OutputFolder
from yolomods.hardware import parse_device, set_threads
from yolomods.plugins import load_plugins
from yolomods.studies.preparation import is_finished
from yolomods.studies.results import Finished, gather, reported_split, require_unseen
from yolomods.studies.study import METRICS
from yolomods.training.config import CONFIG_FILE, MACHINE_OPTIONS, RunConfig

# Runs that differ only in these are seeds of one variant.
INCIDENTAL = {"seed", "val_every", "save_every", *MACHINE_OPTIONS} - {"precision"}


def compare(
    runs: list[str] | Sequence[str | Path],
    *,
    data: str | Path | None = None,
    names: list[str] | None = None,
    split: str | None = None,
    checkpoint: str = "last",
    metric: str = "map",
    pictures: bool = True,
    out: str | Path | None = None,
    device: str | None = None,
    threads: int | None = None,
    plugin: list[str] | None = None,
) -> Path:
    """Write a study's report for runs that are finished, comparing each variant with the first.

    Args:
        runs: Folders that 'yolomods train' wrote. Those that differ only in their seed are one variant.
        data: The data set to score on. Default: the first run's.
        names: A name for each variant, in order. Default: the options in which they differ.
        split: The split to report. Default: test if there is one, else val.
        checkpoint: last, or best on the validation split, if another split is reported.
        metric: map or map50: the score whose differences are judged.
        pictures: Show the pictures on which two variants disagree most. Default: yes.
        out: A new or empty folder for the results. Default: runs/compare, numbered.
        device: cpu, mps or a GPU's number. Default: the first CUDA GPU, else the CPU.
        threads: CPU threads. Default: PyTorch's choice.
        plugin: Python files or modules that register layers and other parts of your own.

    Returns:
        The folder of results.
    """
    load_plugins(plugin)
    if metric not in METRICS:
        raise unknown_name("metric", metric, METRICS)
    place, target = OutputFolder.of(out, "compare"), parse_device(device)
    configs = {folder: _config_of(folder) for folder in (Path(each).expanduser() for each in as_list(runs))}
    first = next(iter(configs.values()))
    dataset = read_dataset(data or first.data, first.data_format, first.label_frame)
    place.check(dataset.folders())
    split, groups = reported_split(dataset, split), dict[str, dict[int, Path]]()
    for folder, config in configs.items():
        stopped_early = (folder / "history.csv").read_bytes().count(b"\n") - 1 < config.epochs
        require_unseen(dataset, split, checkpoint, config.train_split, config.val_split, stopped_early)
        settings = json.dumps({name: each for name, each in asdict(config).items() if name not in INCIDENTAL})
        if (other := groups.setdefault(settings, {}).setdefault(config.seed, folder)) != folder:
            raise UserError(f"{other} and {folder} have the same options and seed, so they would count one run twice.")
    names = names or _names(list(map(json.loads, groups)))
    if len(set(names)) != len(groups) or len(names) != len(groups):
        raise UserError(f"The runs are of {len(groups)} variant(s), so --names needs as many different names.")
    finished = [
        Finished(name, seed, [each])
        for name, own in zip(names, groups.values(), strict=True)
        for seed, each in own.items()
    ]
    set_threads(threads)
    folder, pairs = place.claim(), [(name, names[0]) for name in names[1:]]
    scoring: dict[str, Any] = {"split": split, "checkpoint": checkpoint, "metric": metric, "device": target}
    scoring |= {"store": folder / "detections", "skip_faulty": bool(first.skip_faulty)}
    publish(folder, gather("Comparison", finished, pairs, dataset, **scoring), target, pictures)
    return folder


def _config_of(folder: Path) -> RunConfig:
    if not (folder / CONFIG_FILE).is_file():
        raise UserError(f"{folder} is not a training run: it has no {CONFIG_FILE}.")
    if not is_finished(folder):
        raise UserError(f"{folder} is not finished. Go on with: yolomods train --resume {folder}")
    return RunConfig(**read_config(folder / CONFIG_FILE, train)[0])


def _names(variants: list[dict[str, Any]]) -> list[str]:
    def text(name: str, value: Any) -> str:
        value = " ".join(value) if isinstance(value, list) else value
        return str(value) if name in ("model", "mods") else f"{name}={value}"

    differing = [name for name in variants[0] if any(each[name] != variants[0][name] for each in variants)]
    return [
        ", ".join(text(name, each[name]) for name in differing if each[name] is not None) or "baseline"
        for each in variants
    ]
