"""Tables on the terminal."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_table(
    title: str, columns: Sequence[str | Column], rows: Iterable[Sequence[str]], total: Sequence[str] = ()
) -> None:
    """Every cell is shown as the text that it is, and whole: folded if need be, and never cut."""
    table = Table(*columns, box=box.SIMPLE_HEAD, title=title, title_justify="left", title_style="bold", pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    if total:
        table.add_row(*total, style="bold")
    # In a file or a pipe, one row is one line.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
