"""Find the table in a text file: the title above it, its header, and its first triple.

A row is never skipped unannounced, unless it is blank or names the columns. Where the first row may be a
header or a triple, strong doubt is an error and slight doubt a warning.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import pyarrow as pa

from fastkge.data.columns import PLAIN_RELATION_NAMES, Columns, Picks, is_header, named_roles, pick_columns
from fastkge.data.delimiters import commonest, dialect_for, find_dialect, is_number, sample_rows
from fastkge.data.dialect import Row, Shape
from fastkge.data.files import File, text_blocks
from fastkge.data.rows import shown
from fastkge.errors import UserError

logger = logging.getLogger(__name__)

_TITLE_ROWS = 20
_EITHER_FLAG = "Pass --header if it names the columns, or --no-header if it is a triple."


@dataclass(frozen=True)
class TableOptions:
    columns: Columns | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    header: bool | None = None
    queries: bool = False  # rows may lack an end, and a faulty first row is still a row


def read_text(file: File, options: TableOptions) -> Iterator[pa.RecordBatch]:
    """Every row of a delimited text file, from the first below its title and header."""
    blocks = text_blocks(file, options.encoding)
    text, line = "", 1
    for text in blocks:
        if text.strip():
            break
        line += text.count("\n")
    text = "\n" * (line - 1) + text
    find_header = partial(_find_header, options=options)
    dialect = (
        dialect_for(options.delimiter, text) if options.delimiter else find_dialect(file, text, find_header)
    )
    rows = sample_rows(text, dialect)
    if not rows:
        return

    usual_width = commonest(len(row.cells) for row in rows if row.cells and len(row.cells) > 1)[0]
    width = (
        usual_width if options.columns else commonest(len(row.filled) for row in rows if row.filled[1:])[0]
    )
    if options.queries and not options.columns and any(len(row.cells or ()) >= 3 for row in rows):
        width = 3
    place = find_header(rows)
    named = place is not None
    if place is None:
        place = 0 if options.queries and not options.header else _first_table_row(rows, width, text)
    first, below = rows[place], rows[place + 1 :]
    where = f"{file}, line {first.line}"
    has_header = options.header
    if has_header is None:
        has_header = _settle_header(first, below, text, named, options, where)
    _check_title(file, rows[:place], first, has_header, options, text)

    if has_header:
        names = first.filled
        if names[:1] == ["#"] and len(names) == width + 1:  # a header written as a comment
            names = names[1:]
        ruled = below and below[0].filled and re.fullmatch("[-=:+]{9,}", "".join(below[0].filled))
        start = (
            below[0].end if ruled else first.end
        )  # a rule under the header, as Markdown and SQL shells draw
        line = 1 + text.count("\n", 0, start)
    else:
        names = next(
            (row.cells[:width] for row in rows[place:] if row.cells and len(row.cells) >= width > 0),
            first.filled,
        )
        start, line = (0, 1) if options.queries else (first.start, first.line)
    picks = pick_columns(names, has_header, options.columns, options.queries, where)
    yield from dialect.batches(chain([text[start:]], blocks), line, Shape(picks, len(names), usual_width))


def _find_header(rows: Sequence[Row], options: TableOptions) -> int | None:
    """The index of the row that names the columns. A title may hold the same words, so the width decides."""
    if options.header is False:
        return None
    places = [
        i
        for i, row in enumerate(rows[:_TITLE_ROWS])
        if is_header(row.filled, options.columns, options.queries)
    ]
    width = commonest(len(row.filled) for row in rows)[0]
    return min(places, key=lambda place: len(rows[place].filled) != width, default=None)


def _is_comment(row: Row, text: str) -> bool:
    return text.startswith("# ", row.start)


def _first_table_row(rows: Sequence[Row], width: int, text: str) -> int:
    """The index of the first row that may be a triple or a header, not a title."""
    for place, row in enumerate(rows[:_TITLE_ROWS]):
        prose = row.cells is not None and (
            sum(map(bool, row.cells)) < min(3, width) or _is_comment(row, text)
        )
        if not prose:
            return place
    return 0


def _check_title(
    file: File, title: Sequence[Row], first: Row, has_header: bool, options: TableOptions, text: str
) -> None:
    """Announce the rows above the table. Refuse, unless a flag settles it, one that may be a triple."""
    set_apart = bool(title) and title[-1].line + 1 < first.line
    for row in title if options.header is None else ():
        cells = [cell for cell in row.cells or () if cell]
        if _is_comment(row, text):
            continue
        if has_header and len(cells) >= 3 and len(row.filled) == len(first.filled) and not set_apart:
            raise UserError(
                f"{file}, line {row.line}: {shown(cells)} stands above the header on line {first.line}. "
                f"Pass --header to skip it as a title, or --no-header if both are triples."
            )
        if not has_header and (
            len(cells) > 1 or (len(re.split(r"[\s,;|]+", cells[0])) > 2 and not set_apart)
        ):
            raise UserError(
                f"{file}, line {row.line}: {shown(cells)} is a title or a faulty triple. "
                f"Mend the row, or pass --no-header to skip it as a title."
            )
    if len(title) == 1 and not has_header and not options.columns and title[0].filled[0].isdigit():
        raise UserError(
            f"{file}, line {title[0].line}: a count above the triples suggests OpenKE's order: head, tail, "
            f"relation. Load the whole OpenKE folder, or give the order with --columns (1,3,2 or 1,2,3)."
        )
    for row in title:
        logger.warning("%s, line %d: skipped as a title: %s", file, row.line, shown(row.filled))


def _settle_header(
    first: Row, below: Sequence[Row], text: str, named: bool, options: TableOptions, where: str
) -> bool:
    """Whether the table's first row is a header. A column's name seldom recurs in the column."""
    if any(isinstance(column, str) for column in options.columns or ()):
        return True
    names = first.filled
    roles = named_roles(names)
    picks: Picks = (0, 1, 2)
    if options.columns:
        picks = tuple(int(column) - 1 for column in options.columns)
    elif named:
        picks = tuple(places[0] if places else None for places in roles)
    places = [pick for pick in picks if pick is not None]
    if max(places) >= len(names) or len(places) < 3:
        return named
    head, relation, tail = cells = [names[place] for place in places]
    triples = [[row.cells[p] for p in places] for row in below if row.cells and len(row.cells) > max(places)]
    triples = [triple for triple in triples if triple != cells]
    relations = Counter(triple[1] for triple in triples)
    entities = {entity for triple in triples for entity in triple[::2]}
    doubt = UserError(f"{where}: {shown(names)} may be a header or a triple. {_EITHER_FLAG}")

    if named:
        if relation in relations and (head in entities or tail in entities or len(head) == 1):
            raise doubt
        return True
    numeric = [bool(triples) and all(is_number(t[i]) or t[i] in ("", "?") for t in triples) for i in range(3)]
    if cells == ["0", "1", "2"] and triples and not numeric[1]:  # how pandas writes unnamed columns
        return True
    lowered = [name.lower() for name in names]
    if len(names) == 3 and {"source", "target"} <= set(lowered):
        (middle,) = {0, 1, 2} - {lowered.index("source"), lowered.index("target")}
        values = [row.cells[middle] for row in below if row.cells and len(row.cells) > 2]
        if names[middle] not in values and not all(map(is_number, values)):
            logger.warning(
                "%s: read as a header, with %r as the relation. %s", where, names[middle], _EITHER_FLAG
            )
            return True
    if relation in relations:
        return False
    words = {place for found in roles for place in found if len(names[place]) > 1}
    over_numbers = len(triples) > 2 and numeric[0] and numeric[2] and not (is_number(head) or is_number(tail))
    if len(words) > 1 or over_numbers or relation.lower() in PLAIN_RELATION_NAMES:
        raise doubt
    lone = sum(count == 1 for count in relations.values())
    recurs = re.compile(rf"{re.escape(relation)}\b").search(text, below[-1].end if below else first.end)
    if triples and lone <= len(triples) / 2 and not recurs and not (head in entities and tail in entities):
        logger.warning(
            "%s: %s is read as a triple, but is unlike the rows below. %s", where, shown(names), _EITHER_FLAG
        )
    return False
