"""Writing files without harm to what is there."""

import csv
import io
import json
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from yolomods.errors import UserError

RUNS = Path("runs")
LOCK_FILE = ".lock"
STAGED_SUFFIX = ".staged"


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write so that a reader sees the old file or the new one, never a part."""
    # Beside the target, so that the move is a rename; unique, so that processes do not collide.
    staged = path.with_name(f".{uuid.uuid4().hex}{STAGED_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with suppress(OSError):
            staged.unlink()


def is_leftover(path: Path) -> bool:
    """Whether a file is one that a killed process leaves behind: its lock, or what it was writing."""
    return path.name == LOCK_FILE or (path.name.startswith(".") and path.name.endswith(STAGED_SUFFIX))


def write_jpeg(path: Path, picture: Image.Image) -> None:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=90)
    write_atomically(path, content.getbuffer())


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(value, indent=indent, allow_nan=False).encode())


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cells, rows))
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


class CsvStream:
    """As `write_csv`, a row at a time, so that another program can follow it."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w", 1, "utf-8", "backslashreplace", "")

    def write(self, row: Iterable[object]) -> None:
        csv.writer(self._file).writerow(_cells(row))

    def close(self) -> None:
        self._file.close()


def _cells(row: Iterable[object]) -> list[object]:
    return [_as_text(cell) if isinstance(cell, str) else cell for cell in row]


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


@dataclass(frozen=True)
class OutputFolder:
    """Where a command writes: `out` if that is new or empty, or with no `out` the first free `runs/<command>-N`."""

    out: Path | None
    command: str

    @classmethod
    def of(cls, out: str | Path | None, command: str) -> "OutputFolder":
        return cls(None if out is None else Path(out).expanduser(), command)

    @property
    def target(self) -> Path:
        return self.out or RUNS / self.command

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuse a folder that holds files already, or that lies inside one of the `inputs`."""
        out = self.out
        if out is not None and out.exists() and not (out.is_dir() and all(map(is_leftover, out.iterdir()))):
            raise UserError(f"{out} already holds files, and nothing is overwritten. Choose another --out.")
        self.check_outside(inputs)

    def check_outside(self, inputs: Iterable[Path]) -> None:
        target = self.target
        for folder in inputs:
            if target.resolve().is_relative_to(folder.resolve()):
                raise UserError(f"{target} lies inside the input {folder}, which is never written to. Choose an --out.")

    def claim(self) -> Path:
        self.check()
        if self.out is not None:
            self.out.mkdir(parents=True, exist_ok=True)
            return self.out
        RUNS.mkdir(exist_ok=True)
        number = 1
        while True:
            folder = RUNS / (self.command if number == 1 else f"{self.command}-{number}")
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
            number += 1
