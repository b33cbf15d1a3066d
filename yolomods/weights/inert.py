"""Reads a PyTorch pickle of whole objects as plain data, importing and running nothing that it names."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from yolomods.errors import UserError, first_line


class Inert:
    """Stands in for a pickled class or function. Keeps an object's attributes in `state`, and nothing else."""

    kind = ""
    """The last part of the original's name. Its module has moved between releases."""
    state: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        instance = super().__new__(cls)
        instance.state = {}
        return instance

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.state = state


def load_inert(path: Path) -> Any:
    try:
        stand_ins: list[Any] = [(_stand_in(name), name) for name in get_unsafe_globals_in_checkpoint(path)]
        with safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        # A damaged pickle can fail in any way at all.
        reason = str(error).partition("WeightsUnpickler error:")[2].strip() or str(error)
        reason = first_line(ValueError(reason)).split(". ")[0]
        raise UserError(f"{path} is damaged, or is not a weights file that can be read safely: {reason}") from error


def _stand_in(name: str) -> Any:
    if name == "dill._dill._load_type":
        return _dill_type
    return type("Inert", (Inert,), {"kind": name.rpartition(".")[2]})


def _dill_type(name: str) -> type:
    """dill writes built-in types as calls, and every module holds a set."""
    return set if name == "set" else Inert
