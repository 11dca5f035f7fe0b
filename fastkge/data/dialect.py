"""Cut delimited text into rows and cells, keeping each row's line number.

Arrow's CSV reader takes every regular block. It cannot report a misplaced quote or pass on a row of another
width, so a block with one of those is cut row by row, with the same grammar.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastkge.data.files import MAX_ROW
from fastkge.data.rows import BLANK, TEXT, make_batch, shown, with_problem
from fastkge.errors import UserError

_PADDING = " \t\xa0\u3000\ufeff"
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
# How pandas and spreadsheets write a label that holds a quote. No other quote means anything in a TSV.
_ESCAPED = r'^"[^"]*(?:""[^"]*)+"$'
_BAD_QUOTE = (
    "a cell starts with a quote but does not end with one. Quote the whole cell and double the quotes in it "
    '("5"" disk"), or separate cells with tabs'
)
_NAMES = {"\t": "tab", " ": "space", ",": "comma", ";": "semicolon", "|": "pipe"}


class Row(NamedTuple):
    line: int
    cells: list[str] | None  # None where quotes are misplaced
    start: int  # in the text
    end: int

    @property
    def filled(self) -> list[str]:
        """The cells up to the last that is not empty."""
        cells = self.cells or []
        return cells[: max((place + 1 for place, cell in enumerate(cells) if cell), default=0)]


class Shape(NamedTuple):
    picks: tuple[int | None, ...]  # the columns of head, relation and tail
    width: int  # the cells that a row must have; any further ones must be empty
    usual_width: int  # the cells that most rows have, with the empty ones


def parse_delimiter(text: str) -> str:
    delimiter = {"\\t": "\t", **{name: sign for sign, name in _NAMES.items()}}.get(text.lower(), text)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '\0\r\n"':
        raise UserError(
            f"--delimiter takes one ASCII character or {', '.join(_NAMES.values())}. Got {text!r}."
        )
    return delimiter


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # a space stands for any run of spaces and tabs
    quoted: bool  # whether a cell that starts with a quote runs to the closing quote

    def __str__(self) -> str:
        return _NAMES.get(self.delimiter, self.delimiter)

    def rows(self, text: str, line: int = 1) -> Iterator[Row]:
        """The rows of `text`, which ends in LF. A row with a misplaced quote is one line."""
        start = 0
        while start < len(text):
            cells, end = self._cells(text, start)
            yield Row(line, cells, start, end)
            line += text.count("\n", start, end)
            start = end

    def batches(self, blocks: Iterable[str], line: int, shape: Shape) -> Iterator[pa.RecordBatch]:
        """One row of a batch for every row of the text, which starts at `line`."""
        text = ""
        for block in chain(blocks, [None]):
            text += block or ""
            if not text:
                continue
            batch, end = self._regular_batch(text, line, shape), len(text)
            if batch is None:
                rows = []
                for row in self.rows(text, line):
                    if row.cells is None and block is not None and len(text) - row.start < MAX_ROW:
                        end = row.start  # the next block may close the quote
                        break
                    rows.append(row)
                batch = self._irregular_batch(rows, shape)
            yield batch
            line += text.count("\n", 0, end)
            text = text[end:]

    @cached_property
    def _cell(self) -> re.Pattern[str]:
        """One cell and what ends it. The groups: quoted text, plain text, the end of the row."""
        if self.delimiter == " ":
            return re.compile(rf'[ \t]*+(?:({_QUOTED})|(?!")([^ \t\n]*+))(?:[ \t]*+(\n)|[ \t])')
        sign = re.escape(self.delimiter)
        return re.compile(rf' *+(?:({_QUOTED}) *+|(?!")([^{sign}\n]*+))(?:(\n)|{sign})')

    def _cells(self, text: str, start: int) -> tuple[list[str] | None, int]:
        line_end = text.index("\n", start)
        line = text[start:line_end]
        if self.delimiter != " " and not (self.quoted and '"' in line):
            cells = [cell.strip(_PADDING) for cell in line.split(self.delimiter)]
            if '""' in line:
                cells = [_unquote(cell) if re.match(_ESCAPED, cell) else cell for cell in cells]
            return cells, line_end + 1
        cells = []
        while match := self._cell.match(text, start):
            quoted, plain, last = match.groups()
            cells.append(_unquote(quoted) if quoted else plain.strip(_PADDING))
            start = match.end()
            if last:
                return cells, start
        return None, line_end + 1

    def _irregular_batch(self, rows: Sequence[Row], shape: Shape) -> pa.RecordBatch:
        problems = [self._problem(row, shape.width) for row in rows]
        usable = [None if problem else row.cells for row, problem in zip(rows, problems, strict=True)]
        columns = [
            None if pick is None else pa.array([cells[pick] if cells else None for cells in usable], TEXT)
            for pick in shape.picks
        ]
        return make_batch(columns, [row.line for row in rows], pa.array(problems, pa.string()))

    def _problem(self, row: Row, width: int) -> str | None:
        if row.cells is None:
            return _BAD_QUOTE
        if not any(row.cells):
            return BLANK
        if len(row.cells) < width or any(row.cells[width:]):
            return (
                f"expected {width} {self}-separated cells but found {len(row.cells)}: {shown(row.cells)}. "
                f"Mend the row, or name another --delimiter"
            )
        return None

    def _regular_batch(self, text: str, line: int, shape: Shape) -> pa.RecordBatch | None:
        """The block through Arrow's reader, or None where that could differ from `rows`."""
        has_quotes = '"' in text
        if self.delimiter == " ":
            squeezed = _single_spaced(text)
            if has_quotes and squeezed != text:
                return None
            text = squeezed
        data = text.encode()
        if self.quoted and has_quotes:
            sign = f"\\x{ord(self.delimiter):02x}"
            spaces = "" if self.delimiter == " " else " *"
            cell = rf'(?:{_QUOTED}|{spaces}(?:[^" {sign}\n\x{{feff}}][^{sign}\n]*)?)'
            if not pc.match_substring_regex(text, rf"^(?:{cell}[{sign}\n])*$").as_py():
                return None
        names = [str(place) for place in range(max(shape.width, shape.usual_width))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=self.quoted and '"',
                    newlines_in_values=self.quoted,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        columns = [pc.utf8_trim(column.combine_chunks(), _PADDING) for column in table.columns]
        if has_quotes and not self.quoted:
            columns = [_unescaped(column) for column in columns]
        filled = np.array([pc.binary_length(column).to_numpy() > 0 for column in columns])
        if filled[shape.width :].any() or (
            self.delimiter == " " and (filled[0] > filled[shape.width - 1]).any()
        ):
            return None

        lines = line + np.arange(table.num_rows)
        if self.quoted and has_quotes and table.num_rows != text.count("\n"):
            breaks = np.sum([pc.count_substring(column, "\n").to_numpy() for column in columns], axis=0)
            lines += np.cumsum(breaks) - breaks
        batch = make_batch([None if pick is None else columns[pick] for pick in shape.picks], lines)
        return with_problem(batch, pa.array(~filled.any(axis=0)), BLANK)


def _single_spaced(text: str) -> str:
    text = text.replace("\t", " ")
    while "  " in text:
        text = text.replace("  ", " ")
    return text.replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip(_PADDING)


def _unescaped(column: pa.Array) -> pa.Array:
    escaped = pc.match_substring_regex(column, _ESCAPED)
    labels = [_unquote(cell) for cell in column.filter(escaped).to_pylist()]
    return pc.replace_with_mask(column, escaped, pa.array(labels, TEXT)) if labels else column
