"""OpenKE's layout: each file starts with its count of rows, and triples are ids as head, tail, relation."""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastkge.data.dialect import Dialect, Shape
from fastkge.data.files import File, text_blocks
from fastkge.data.graph import ROLES, SPLITS, Graph, Triples
from fastkge.data.labels import Labels, labels_by_id
from fastkge.data.reading import place_in, whole_triples
from fastkge.data.rows import shown
from fastkge.errors import UserError

TRAIN_FILE = "train2id.txt"


def read_openke(files: Mapping[str, File], encoding: str) -> Graph:
    """The graph in a folder's files, given by name. The folder's ids are kept."""
    for name in ("entity2id.txt", "relation2id.txt"):
        if name not in files:
            raise UserError(f"{files[TRAIN_FILE]} is in OpenKE's layout, which needs {name} beside it.")
    entities, relations = (_labels(files[f"{kind}2id.txt"], encoding) for kind in ("entity", "relation"))
    counts = (len(entities), len(relations), len(entities))
    splits = [files.get(f"{name}2id.txt") for name in SPLITS]
    empty = np.empty((0, 3), np.int32)
    return Graph(
        entities, relations, *(_triples(file, encoding, counts) if file else empty for file in splits)
    )


def _counted(file: File, encoding: str) -> tuple[int, Iterator[str]]:
    """The count on line 1, and the text below it."""
    blocks = text_blocks(file, encoding)
    count, _, text = next(blocks, "0\n").partition("\n")
    if not count.strip().isdecimal() or len(count) > 100:
        raise UserError(
            f"{file}, line 1: an OpenKE file starts with its count of rows, not {shown([count])}."
        )
    return int(count), chain([text], blocks)


def _check_count(file: File, stated: int, found: int) -> None:
    if stated != found:
        raise UserError(f"{file}: line 1 promises {stated:,} rows, but {found:,} follow. Is the file whole?")


def _labels(file: File, encoding: str) -> Labels:
    count, blocks = _counted(file, encoding)
    labels, ids = [], []
    for line, text in enumerate(chain.from_iterable(block.split("\n")[:-1] for block in blocks), 2):
        if cells := text.strip().rsplit(maxsplit=1):
            if len(cells) != 2 or not cells[1].isdecimal() or len(cells[1]) > 10:
                raise UserError(
                    f"{file}, line {line}: expected a label and its id, but found {shown(cells)}."
                )
            labels.append(cells[0])
            ids.append(int(cells[1]))
    _check_count(file, count, len(ids))
    return labels_by_id(labels, ids, str(file))


def _triples(file: File, encoding: str, counts: tuple[int, int, int]) -> Triples:
    count, blocks = _counted(file, encoding)
    batches = Dialect(" ", quoted=True).batches(blocks, 2, Shape((0, 2, 1), 3, 3))
    parts = [np.empty((0, 3), np.int32)]
    for batch in whole_triples(batches, place_in(file), header=False):
        columns = []
        for role, limit in zip(ROLES, counts, strict=True):
            digits = pc.and_(pc.ascii_is_decimal(batch[role]), pc.less(pc.binary_length(batch[role]), 11))
            ids = pc.if_else(digits, batch[role], str(limit)).cast(pa.int64()).to_numpy()
            for row in batch.filter(ids >= limit)[:1].to_pylist():
                raise UserError(
                    f"{file}, line {row['line']}: the {role} {row[role]!r} is not an id below {limit}. "
                    f"OpenKE's order is head, tail, relation."
                )
            columns.append(ids.astype(np.int32))
        parts.append(np.stack(columns, axis=1))
    triples = np.concatenate(parts)
    _check_count(file, count, len(triples))
    return triples
