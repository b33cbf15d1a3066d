"""The description that `yolomods split` writes: a `data.yaml` that names the source, and a list for each split."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from yolomods.data.dataset import Dataset, Source, Split
from yolomods.data.disk import YAML_SUFFIXES
from yolomods.data.findings import Findings, Kind
from yolomods.data.limits import MAX_LIST_BYTES, MAX_YAML_BYTES
from yolomods.data.pairing import as_path
from yolomods.data.splits import SPLITS
from yolomods.data.text import NOTHING, clean_name, numbered_lines, printable, read_text, read_yaml
from yolomods.errors import UserError, listed
from yolomods.files import write_atomically
from yolomods.version import SPLIT_VERSION, require_known_version

DIVISION_FILE = "data.yaml"
# Within a run's folder.
DIVISION_FOLDER = "split"


def write_division(folder: Path, dataset: Dataset, how: Mapping[str, Any]) -> Path:
    """Describe the splits of `dataset` in terms of its source. `how` is kept for people to read."""
    source = dataset.source
    places = [str(source.path)]
    with suppress(ValueError):
        # First, so that a project can move as a whole. Windows has no such path to another drive.
        places.insert(
            0, Path(os.path.relpath(source.path.parent.resolve() / source.path.name, folder.resolve())).as_posix()
        )
    content: dict[str, Any] = {"format_version": SPLIT_VERSION, "source": places}
    content |= {name: value for name, value in source._asdict().items() if value and name != "path"} | dict(how)
    for name, split in dataset.splits.items():
        content[name] = f"{name}.txt"
        write_atomically(folder / content[name], "".join(f"{line}\n" for line in _lines(split, dataset.root)).encode())
    if dataset.class_names:
        content["names"] = list(dataset.class_names)
    write_atomically(folder / DIVISION_FILE, yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode())
    return folder / DIVISION_FILE


def recorded_source(file: Path) -> Source | None:
    """The data that a file divides, or `None` if it is not such a description."""
    if not (file.suffix.lower() in YAML_SUFFIXES and file.is_file()):
        return None
    if not re.search(r"""format_version["']?\s*:""", read_text(file, MAX_YAML_BYTES)):
        return None
    content = _read(file)
    written = content["source"] if isinstance(content["source"], list) else [content["source"]]
    places = [Path(os.path.normpath(file.parent.resolve() / as_path(str(each)))) for each in written]
    options = (None if content.get(name) in NOTHING else content.get(name) for name in Source._fields[1:])
    for place in filter(Path.exists, places):
        return Source(place, *options)
    raise UserError(
        f"{file} divides the data in {listed(dict.fromkeys(places))}, which is not there. Correct 'source'."
    )


def divide_as_recorded(dataset: Dataset, file: Path) -> Dataset:
    content, whole = _read(file), Split.joined(dataset.splits.values())
    if content.get("names", dataset.label_names) != dataset.label_names:
        raise UserError(
            f"{file} was written for the classes {listed(content['names'])}, but {dataset.source.path} now has "
            f"{listed(dataset.label_names)}. Split it again, or correct 'names'."
        )
    lines = _lines(whole, dataset.root)
    rows = {line: row for row, line in reversed(list(enumerate(lines)))}
    unlabelled = {name for key in dataset.missing if key in dataset.splits for name in dataset.splits[key].file_names()}
    # What the source's own splits lack is no concern of these.
    findings = Findings(each for each in dataset.findings if each.split is None)
    splits, missing, unused = {}, {}, set(rows.values())
    for name in (name for name in SPLITS if content.get(name, "") not in NOTHING):
        listing, chosen = file.parent / as_path(str(content[name])), dict[int, int]()
        for number, line in numbered_lines(read_text(listing, MAX_LIST_BYTES)):
            tidied = clean_name(line.rstrip(",;\t").strip('"'))
            row = rows.get(line, rows.get(tidied, rows.get(tidied.replace("\\", "/"))))
            if row is None:
                detail = f"{dataset.source.path} has no picture '{line[:200]}'."
                findings.add(Kind.MISSING_PICTURE, listing, number, detail, split=name)
            elif chosen.setdefault(row, number) != number:
                findings.add(Kind.REPEATED_PICTURE, listing, number)
        splits[name] = whole.select(list(chosen))
        unused -= chosen.keys()
        if unlabelled and unlabelled.intersection(splits[name].file_names()):
            missing[name] = f"The split '{name}' has pictures with no labels: {next(iter(dataset.missing.values()))}"
    for row in sorted(unused):
        findings.add(Kind.UNLISTED, whole.path(row))
    return replace(dataset, splits=splits, findings=findings, missing=missing)


def _read(file: Path) -> dict[str, Any]:
    content = read_yaml(file)
    if not isinstance(content, dict) or content.keys() & {"nodes", "epochs"}:
        raise UserError(f"{file} describes a network or a run, not a data set. Give it as --model or --config.")
    require_known_version(content.get("format_version"), SPLIT_VERSION, file)
    if "source" not in content:
        raise UserError(f"{file} has a 'format_version' but no 'source', so it does not describe a division of data.")
    return content


def _lines(split: Split, root: Path) -> list[str]:
    """Each picture's path from the data's root."""
    relative = cache(lambda folder: Path(os.path.relpath(folder, root)).as_posix())
    ends = (name.rpartition(os.sep) for name in split.file_names())
    return [clean_name(printable(f"{relative(folder)}/{name}".removeprefix("./"))) for folder, _, name in ends]
