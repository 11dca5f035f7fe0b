"""What the command line prints. Results go to standard output, and all else to standard error."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console


@cache
def console(stderr: bool) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(message: str, style: str = "") -> None:
    console(True).print("\n".join(map(printable, message.split("\n"))), style=style, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_json(value: object) -> None:
    print(json.dumps(value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. No cell is wrapped or cut, so a label can be copied whole."""
    from rich.cells import cell_len

    cells = [list(columns)] * any(columns) + [[_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(
                cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
            ).rstrip()
        )


def print_record(record: Mapping[str, Any], as_json: bool) -> None:
    """Single values one a line, then a table for each group of metrics."""
    if as_json:
        print_json(record)
        return
    groups = {title: group for title, group in record.items() if isinstance(group, dict)}
    print_table([], [item for item in record.items() if item[0] not in groups])
    for title, group in groups.items():
        print()
        columns = [title.removeprefix("by_"), *next(iter(group.values()))]
        print_table(columns, [[name, *metrics.values()] for name, metrics in group.items()])


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


class StandardErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}", "yellow")
