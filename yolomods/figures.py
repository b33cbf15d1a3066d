"""A Matplotlib figure that shows users' text as text, and is written whole or not at all."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from yolomods.files import write_atomically
from yolomods.fonts import families_for


@contextmanager
def figure_in(path: Path, width: float, height: float, texts: Sequence[str] = (), also: str = "") -> Iterator[Figure]:
    """`texts` are the users' names in it, for which fonts are found. `also` is a second format to write."""
    # A class may be called "$5 to $10".
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.family": families_for(texts)}):
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        for file in (path, path.with_suffix(f".{also}")) if also else (path,):
            figure.savefig(content := io.BytesIO(), format=file.suffix[1:])
            write_atomically(file, content.getbuffer())
