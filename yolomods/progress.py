"""Progress bars for long loops."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str, unit: str = "picture") -> Iterator[Item]:
    """Yield the items, with a bar on standard error once the loop has taken a second."""
    # A log file keeps every redrawing.
    pause = 0.1 if sys.stderr.isatty() else 5
    return iter(tqdm(items, desc=description, unit=unit, delay=1, leave=False, mininterval=pause))
