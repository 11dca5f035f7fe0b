"""Work out from the start of a text what separates its cells, or say why that is ambiguous."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from fastkge.data.dialect import Dialect, Row
from fastkge.data.files import File
from fastkge.errors import UserError

_SAMPLE_ROWS = 1000
_NUMBER = re.compile(r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def commonest(widths: Iterable[int]) -> tuple[int, int]:
    """The width that most rows have (3 on a tie, or else the larger), and how many have it."""
    return max(Counter(widths).items(), key=lambda item: (item[1], item[0] == 3, item[0]), default=(0, 0))


def sample_rows(text: str, dialect: Dialect) -> list[Row]:
    """The first rows that are not blank."""
    return list(
        islice((row for row in dialect.rows(text) if row.cells is None or any(row.cells)), _SAMPLE_ROWS)
    )


def dialect_for(delimiter: str, text: str) -> Dialect:
    """Quotes in a TSV are part of its labels, unless its writer quoted every cell that is not a number."""
    if delimiter != "\t":
        return Dialect(delimiter, quoted=True)
    lines = [line for line in text.split("\n", _SAMPLE_ROWS)[:-1] if "\t" in line]
    cells = [
        cell for line in lines for cell in map(str.strip, line.split("\t")) if cell and not is_number(cell)
    ]
    return Dialect("\t", quoted=bool(cells) and all(re.fullmatch('"(?:[^"]|"")*"', cell) for cell in cells))


def find_dialect(file: File, text: str, find_header: Callable[[Sequence[Row]], int | None]) -> Dialect:
    """`find_header` gives the index of the row that names the columns, if one does."""
    samples = {}
    for delimiter in "\t,;| ":
        dialect = dialect_for(delimiter, text)
        samples[dialect] = rows = sample_rows(text, dialect)
        # Spaces are too common in titles and labels for a header's words alone to settle it.
        place = None if delimiter == " " else find_header(rows)
        if place is not None and _splits(rows[place + 1 :]):
            return dialect

    tab, *signs, space = samples
    if _splits(samples[tab]):
        return tab
    place = find_header(samples[space])
    if place is not None and all(len(row.cells or ()) == 3 for row in samples[space][place:]):
        return space
    fits = {dialect: commonest(len(row.cells or ()) for row in rows) for dialect, rows in samples.items()}
    used = [dialect for dialect in signs if _splits(samples[dialect])]
    if not used:
        return max(samples, key=lambda dialect: sum(len(row.cells or ()) >= 3 for row in samples[dialect]))

    def merit(dialect: Dialect) -> tuple[bool, int]:
        return fits[dialect][0] >= 3, fits[dialect][1]

    best = max(used, key=merit)
    rivals = [dialect for dialect in used if dialect != best and merit(dialect) == merit(best)]
    # "Ada Berg,knows,Leo Costa" also has three words, but "a, r, b" is no space-separated row.
    padded = any(cell.endswith(best.delimiter) for row in samples[space] for cell in (row.cells or [])[:-1])
    if fits[space][0] == 3 and fits[space][1] >= fits[best][1] and not padded and file.suffix != ".csv":
        rivals.append(space)
    if rivals:
        line = next(row.line for row in samples[best] if len(row.cells or ()) > 1)
        raise UserError(
            f"{file}, line {line}: the cells may be separated by {best}s or by {rivals[0]}s. "
            f"Pass --delimiter {best} or --delimiter {rivals[0]}."
        )
    return best


def _splits(rows: Sequence[Row]) -> bool:
    """Whether half the rows or more have several cells with text."""
    return 2 * sum(sum(map(bool, row.cells or ())) > 1 for row in rows) >= len(rows)
