"""Rows of a table: fetching them, and adding up what belongs to each, in a fixed order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.checks import check_span
from fastkge_kernels.common.cpu.launch import Part, floats, helper, kernel, optional, parts_for, share
from fastkge_kernels.common.cpu.pointers import Pointer, lanes, prefetch
from fastkge_kernels.common.cpu.vectors import full, total

SPAN = 1024
"""Narrow rows are taken together, about this many numbers at a time."""


@helper
def dot(a: Pointer, b: Pointer, width: int) -> Any:
    sums = full(0.0)
    for at in lanes(width):
        sums += a[at] * b[at]
    return total(sums)


class Groups(NamedTuple):
    """The places that hold row r are `order[starts[r]:starts[r + 1]]`, ascending."""

    ids: Pointer
    starts: Pointer
    order: Pointer


@kernel
def _sort_by_counting(part: Part, groups: Groups, places: int, count: int) -> None:
    ids, starts, order = groups
    for row in range(count + 1):
        starts[row] = 0
    for place in range(places):
        starts[ids[place]] += 1
    for row in range(count):
        starts[row + 1] += starts[row]
    for place in range(places - 1, -1, -1):
        starts[ids[place]] -= 1
        order[starts[ids[place]]] = place


def grouped(ids: Tensor | None, count: int) -> Groups:
    """For `ids` that are known to be rows from 0 to `count` − 1. Without any, all pointers are false."""
    if ids is None:
        return Groups(*[optional(None, torch.int64)] * 3)
    groups = Groups(ids.contiguous(), empty(count + 1, dtype=torch.int64), empty(len(ids), dtype=torch.int64))
    _sort_by_counting[1](groups, len(ids), count)
    return groups


class Pieces(NamedTuple):
    """Rows that lie in up to three tensors, so that nothing has to join them first."""

    first: Pointer
    second: Pointer
    third: Pointer
    second_from: int
    third_from: int


def pieces_of(pieces: Sequence[Tensor]) -> Pieces:
    held = [floats(each) for each in (pieces if len(pieces) <= 3 else [torch.cat(list(pieces))])]
    sizes, (first, second, third) = [each.shape[0] for each in held], [*held, None, None, None][:3]
    return Pieces(first, second, third, sum(sizes[:1]), sum(sizes[:2]))


@helper
def add_rows(out: Pointer, groups: Groups, first: int, end: int, rows: Pieces, width: int) -> None:
    """Add to `out`, which holds the table's rows from `first` to `end`, each of `rows` that belongs there."""
    for member in range(groups.starts[first], groups.starts[end]):
        place = groups.order[member]
        sums, row = out + (groups.ids[place] - first) * width, rows.first + place * width
        if place >= rows.third_from:
            row = rows.third + (place - rows.third_from) * width
        elif place >= rows.second_from:
            row = rows.second + (place - rows.second_from) * width
        for at in lanes(width):
            sums[at] += row[at]


@kernel
def _sum_rows(part: Part, out: Pointer, groups: Groups, rows: Pieces, count: int, width: int) -> None:
    mine, step = share(part, count), max(1, SPAN // width)
    for first in range(mine.start, mine.stop, step):
        end, sums = min(first + step, mine.stop), out + first * width
        for at in lanes((end - first) * width):
            sums[at] = 0.0
        add_rows(sums, groups, first, end, rows, width)


def sum_rows(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    """The gradient of a table of `count` rows, from that of `table[ids]`. Each number is written once."""
    out, width = empty(count, *rows.shape[1:]), rows.shape[1:].numel()
    if out.numel():
        _sum_rows[parts_for(count, width)](out, grouped(ids, count), pieces_of([rows]), count, width)
    return out


@kernel
def _fetch_rows(part: Part, out: Pointer, table: Pointer, ids: Pointer, count: int, width: int) -> None:
    for place in share(part, count):
        copy, row = out + place * width, table + ids[place] * width
        ahead = table + ids[min(place + 2, count - 1)] * width
        for at in lanes(width):
            prefetch(ahead + at)
            copy[at] = row[at]


def fetch_rows(table: Tensor, ids: Tensor, out: Tensor) -> Tensor:
    """`table[ids]` into `out`, in its dtype. The ids are known to be in range."""
    if table.dtype != torch.float32 or not table.is_contiguous():
        return out.copy_(table.index_select(0, ids))
    width = table.shape[1:].numel()
    _fetch_rows[parts_for(len(ids), width)](out, table, ids.contiguous(), len(ids), width)
    return out


@kernel
def _survey(part: Part, found: Pointer, ids: Pointer, count: int) -> None:
    lowest, highest, is_run = ids[0], ids[0], True
    for place in range(count):
        lowest, highest = min(lowest, ids[place]), max(highest, ids[place])
        is_run &= ids[place] == ids[0] + place
    found[0], found[1], found[2] = lowest, highest, is_run


def checked_run(name: str, ids: Tensor | None, count: int) -> int | None:
    """Raise unless `ids` are rows of a table of `count`. If they are consecutive, return the first."""
    if ids is None or not ids.numel():
        return None
    found = empty(3, dtype=torch.int64)
    _survey[1](found, ids.contiguous(), ids.numel())
    lowest, highest, is_run = found.tolist()
    check_span(name, lowest, highest, count)
    return lowest if is_run else None
