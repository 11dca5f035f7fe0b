"""One reader for every file of rows, and the checks that make its rows triples or queries."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fastkge.data.columns import RELATION_NAMES, parse_columns
from fastkge.data.dialect import parse_delimiter
from fastkge.data.files import File
from fastkge.data.graph import ROLES
from fastkge.data.layout import TableOptions, read_text
from fastkge.data.rdf import RDF_SUFFIXES, read_rdf
from fastkge.data.rows import BLANK, SCHEMA, TEXT, shown, with_problem, without
from fastkge.data.tables import read_parquet
from fastkge.errors import UserError

logger = logging.getLogger(__name__)

MAX_LABEL = 100_000  # bytes of UTF-8

PARQUET_SUFFIXES = (".parquet", ".pq")
_OTHER_FORMATS = (
    ".xlsx .xls .ods .json .jsonl .jsonld .xml .rdf .owl .nq .trig .n3 .npy .npz .pkl .pt .zst .7z"
)
_HEADER_WORDS = pa.array(
    [case(name) for name in RELATION_NAMES if name[1:] for case in (str, str.title, str.upper)], TEXT
)


def table_options(
    columns: str | Sequence[str | int] | None,
    encoding: str,
    delimiter: str | None,
    header: bool | None,
    queries: bool = False,
) -> TableOptions:
    sign = None if delimiter is None else parse_delimiter(delimiter)
    return TableOptions(parse_columns(columns), encoding, sign, header, queries)


def read_file(file: File, options: TableOptions) -> Iterator[pa.RecordBatch]:
    if file.suffix in PARQUET_SUFFIXES:
        return read_parquet(file, options)
    if file.suffix in RDF_SUFFIXES:
        return read_rdf(file)
    if file.suffix in _OTHER_FORMATS.split():
        raise UserError(
            f"{file}: {file.suffix} files are not read. Save it as TSV, CSV, Parquet, N-Triples or Turtle."
        )
    return read_text(file, options)


def place_in(file: File) -> str:
    """What a message puts before the number in a batch's `line` column."""
    return f"{file}, {'row' if file.suffix in PARQUET_SUFFIXES + RDF_SUFFIXES else 'line'}"


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: str | Sequence[str | int] | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    header: bool | None = None,
) -> Iterator[pa.RecordBatch]:
    """Stream a file's rows as batches of `head`, `relation`, `tail`, `line` and `problem`.

    Each row below the header gives one row, in order, except blank rows at the end. An empty cell is null.
    `line` counts from 1 (rows, in Parquet). `problem` is null, or says why the row's cells are unusable.
    The options are those of `load_graph`.
    """
    options = table_options(columns, encoding, delimiter, header, queries=True)
    blanks: list[pa.RecordBatch] = []
    for batch in read_file(File.at(Path(path).expanduser()), options):
        kept = pc.indices_nonzero(pc.not_equal(batch["problem"], BLANK).fill_null(True))
        end = kept[-1].as_py() + 1 if len(kept) else 0
        if end:
            yield from filter(len, [*blanks, batch[:end]])
            blanks = []
        blanks.append(batch[end:])


def read_queries(
    path: str | os.PathLike[str],
    *,
    columns: str | Sequence[str | int] | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    header: bool | None = None,
) -> Iterator[pa.RecordBatch]:
    """Like `read_table`, with `?` as null too. A row with no `problem` has a relation and an end."""
    for batch in read_table(path, columns=columns, encoding=encoding, delimiter=delimiter, header=header):
        head, relation, tail = (without(batch[role], "?") for role in ROLES)
        batch = pa.record_batch([head, relation, tail, batch["line"], batch["problem"]], schema=SCHEMA)
        batch = with_problem(batch, relation.is_null(), "the relation is missing")
        yield with_problem(batch, pc.and_(head.is_null(), tail.is_null()), "both head and tail are missing")


def whole_triples(
    batches: Iterable[pa.RecordBatch], place: str, header: bool | None
) -> Iterator[pa.RecordBatch]:
    """The batches without their blank rows. Any other row that is not a triple is an error."""
    for batch in batches:
        for role in ROLES:
            batch = with_problem(batch, batch[role].is_null(), f"the {role} is missing (empty, null or NaN)")
            too_long = pc.greater(pc.binary_length(batch[role]), MAX_LABEL)
            batch = with_problem(
                batch, too_long, f"the {role} is longer than the limit of {MAX_LABEL:,} bytes"
            )
        if batch["problem"].null_count < len(batch):
            faulty = batch.filter(pc.not_equal(batch["problem"], BLANK))
            if len(faulty):
                raise UserError(f"{place} {faulty['line'][0].as_py()}: {faulty['problem'][0].as_py()}.")
            batch = batch.filter(batch["problem"].is_null())
        if header is not False:
            _check_stray_header(batch, place, header)
        if (row := pc.index(batch["head"], "#").as_py()) >= 0:
            logger.warning("%s %s: `#` is read as a head, not as a comment.", place, batch["line"][row])
        yield batch


def _check_stray_header(batch: pa.RecordBatch, place: str, header: bool | None) -> None:
    """Joining, sorting or shuffling files leaves a header among the triples."""
    suspects = batch.filter(pc.is_in(batch["relation"], _HEADER_WORDS))
    for role, words in (("head", "head|subject|source"), ("tail", "tail|object|target")):
        suspects = suspects.filter(pc.match_substring_regex(suspects[role], f"^({words})$", ignore_case=True))
    for row in suspects[:1].to_pylist():
        cells = shown([row[role] for role in ROLES])
        message = f"{place} {row['line']}: {cells} looks like a header among the triples"
        if header is None:
            raise UserError(f"{message}. Remove it, or pass --no-header if every row is a triple.")
        logger.warning("%s, and is read as one of them.", message)
