"""The walk over all scores that `rank` and `top_k` share.

A part owns a run of entities, and takes them a block at a time. For each query it gets a *bracket*: a low and
a high bound of every score in the block. Where the metric has a product, that comes from int16 panels, and
only the few scores whose bracket leaves a comparison open are computed in float32. The results are therefore
those of float32, whatever the number of queries or threads.
"""

import math
from typing import Any, NamedTuple

import torch

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Part, Scratch, floats, helper, kernel, parts_for, share
from fastkge_kernels.common.cpu.panels import (
    Lines,
    lines_of,
    multiply_panels,
    pack,
    packed,
    panel_size,
    rounding_errors,
)
from fastkge_kernels.common.cpu.pointers import Pointer, lanes, no_ids, stack, whole
from fastkge_kernels.common.cpu.rows import dot
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import full, lowest_bit, maximum, sqrt, where
from fastkge_kernels.scoring.cpu.known import Known, answers_from, known_of
from fastkge_kernels.scoring.cpu.pairs import DOT, FEW_QUERIES, L1, Asked, asked_of, cached_rows, score_rows
from fastkge_kernels.scoring.types import Queries, known_answers

_TERMS = 5
_LEAST_LENGTH = 1e-17  # more than a length can lose by underflow
_MOST_ROWS = 512  # in a block
_SCREENED = 1 << 17  # numbers in a block of panels


class _Panels(NamedTuple):
    vectors: Pointer  # false where scores are computed pair by pair
    normals: Pointer
    size: int
    terms: Pointer  # [B, _TERMS]: q·q, q·w, w·w, and the rounding errors of q and of w
    slack: float  # the error of float32 sums, over the sizes of their terms


class _Room(NamedTuple):
    """A part's own. All but the first two are [block], or [LANES, block] for the products."""

    open_rows: Pointer  # [LANES]
    panels: Pointer
    products: Pointer
    projections: Pointer
    squares: Pointer
    lengths: Pointer
    errors: Pointer
    offsets: Pointer
    low: Pointer
    high: Pointer


class Scan(NamedTuple):
    asked: Asked
    known: Known
    table: Lines
    bias: Pointer
    margin: float
    floor: float  # scores are raised to this, and known answers get −inf
    first: int  # the table's first entity
    block: int
    panels: _Panels
    room: _Room


def scan_of(problem: Any, floor: float) -> tuple[Scan, int]:
    """For a pass of `rank` or `top_k`, with the number of its parts."""
    asked = asked_of(Queries(problem.vectors, problem.metric, problem.normals))
    count, width = problem.rows.shape
    parts = parts_for(-(-count // LANES), LANES * asked.batch * width)
    slack = (width / LANES + 16) * 2.0**-23
    panels = _Panels(None, None, 0, None, slack)
    block = min(cached_rows(width), _MOST_ROWS)
    if asked.metric != L1 and asked.batch > FEW_QUERIES:
        vectors, normals = (each if each is None else packed(lines_of(each)) for each in asked[:2])
        panels = _Panels(vectors, normals, panel_size(width), empty(asked.batch, _TERMS), slack)
        _measure[parts_for(asked.batch, width)](panels, asked)
        block = min(max(1, _SCREENED // width // LANES) * LANES, _MOST_ROWS)
    sizes = block // LANES * panels.size, LANES * block, LANES * block, *[block] * 6
    room = _Room(Scratch(LANES, torch.int64), *map(Scratch, sizes))
    known = known_of(known_answers(problem.starts, problem.ends, problem.answers))
    table = Lines(problem.rows, count, width, width, 1)
    bias, margin = floats(problem.bias), problem.margin
    return Scan(asked, known, table, bias, margin, floor, problem.first, block, panels, room), parts


@kernel
def _measure(part: Part, panels: _Panels, asked: Asked) -> None:
    errors, width = stack(LANES), asked.width
    for query in share(part, asked.batch):
        q = asked.vectors + query * width
        w = asked.normals + query * width
        terms = panels.terms + _TERMS * query
        terms[0] = dot(q, q, width)
        terms[1] = dot(q, w, width) if asked.normals else 0.0
        terms[2] = dot(w, w, width) if asked.normals else 0.0
        for second in range(2):
            panel = (
                panels.normals if second and asked.normals else panels.vectors
            ) + query // LANES * panels.size
            errors[whole(0)] = rounding_errors(panel, width)
            terms[3 + second] = errors[query % LANES]


@helper
def _open_block(scan: Scan, start: int, count: int) -> None:
    room, width = scan.room, scan.asked.width
    for at in lanes(count):
        room.offsets[at] = (scan.bias + start)[at] + scan.margin if scan.bias else full(scan.margin)
    for row in range(0, count if scan.panels.vectors else 0, LANES):
        panel = room.panels + row // LANES * scan.panels.size
        pack(panel, 0, scan.table, start + row, min(LANES, count - row), 0, width)
        for each in range(row, row + LANES):
            entity = scan.table.values + (start + min(each, count - 1)) * width
            room.squares[each] = dot(entity, entity, width)
        room.lengths[whole(row)] = sqrt(room.squares[whole(row)]) + _LEAST_LENGTH
        room.errors[whole(row)] = rounding_errors(panel, width)


@helper
def _multiply(scan: Scan, top: int, count: int) -> None:
    """The block's products with the queries from `top` on, and with their normals."""
    panels, room, rows, width = scan.panels, scan.room, scan.asked.batch - top, scan.asked.width
    for second in range(2 if panels.normals else 1):
        out, left = (room.projections, panels.normals) if second else (room.products, panels.vectors)
        left += top // LANES * panels.size
        for row in range(0, count, LANES):
            right = room.panels + row // LANES * panels.size
            multiply_panels(out + row, scan.block, rows, LANES, left, right, width, False)


@helper
def _estimate(scan: Scan, query: int, count: int) -> None:
    """Bounds from the products. One that is not finite says nothing, so it becomes NaN."""
    panels = scan.panels
    room = scan.room
    terms = scan.panels.terms + _TERMS * query
    place = query % LANES * scan.block
    q_square, w_square, a, b = terms[0], terms[2], -2 * terms[1], 2 - terms[2]
    # A product errs by at most |δq| |e| + (|q| + |δq|) |δe|, and by the slack times |q| |e|.
    q_length = math.sqrt(q_square) + terms[3] + _LEAST_LENGTH
    w_length = math.sqrt(w_square) + terms[4] + _LEAST_LENGTH
    q_error, w_error = terms[3] + panels.slack * q_length, terms[4] + panels.slack * w_length
    for row in range(0, count, LANES):
        at = whole(row)
        length, guess = room.lengths[at], room.products[whole(place + row)]
        error = length * q_error + room.errors[at] * q_length
        if scan.asked.metric != DOT:
            reach = length * (1 + w_square) + q_length
            guess = guess * 2.0 - room.squares[at] - q_square
            error = error * 2.0 + reach * reach * (2 * panels.slack)
        if panels.normals:
            p, doubt = room.projections[whole(place + row)], length * w_error + room.errors[at] * w_length
            guess += p * (p * b + a)
            error += doubt * ((abs(p) * 2.0 + doubt) * abs(b) + abs(a))
        finite, offset = abs(guess) + error < 1e37, room.offsets[at]
        room.low[at] = where(finite, maximum(guess - error + offset, scan.floor), math.nan)
        room.high[at] = where(finite, maximum(guess + error + offset, scan.floor), math.nan)


@helper
def bracket(scan: Scan, query: int, start: int, count: int) -> None:
    """Fill `low` and `high` for the `count` rows from `start` on. Call it for each query of a block in turn.

    A bound of NaN leaves every comparison open. Lanes beyond `count` are −inf.
    """
    room = scan.room
    if query == 0:
        _open_block(scan, start, count)
    if scan.panels.vectors:
        if query % LANES == 0:
            _multiply(scan, query, count)
        _estimate(scan, query, count)
    else:
        score_rows(room.low, scan.asked, query, scan.table.values + start * scan.asked.width, no_ids(), count)
        for row in range(0, count, LANES):
            room.low[whole(row)] = room.high[whole(row)] = maximum(
                room.low[whole(row)] + room.offsets[whole(row)], scan.floor
            )
    for row in range(count, -(-count // LANES) * LANES):
        room.low[row] = room.high[row] = -math.inf
    for place in answers_from(scan.known, query, scan.first + start):
        row = scan.known.answers[place] - scan.first - start
        if not 0 <= row < count:
            break
        if math.isnan(room.low[row]):
            settle(scan, query, start, row, 1)
        if not math.isnan(room.low[row]):  # a known answer's NaN stays, so that it is reported
            room.low[row] = room.high[row] = -math.inf


@helper
def settle(scan: Scan, query: int, start: int, first: int, mask: int) -> None:
    """Close the brackets of rows `first` + i, for each bit i of `mask`, on their float32 scores."""
    room, count, scores = scan.room, 0, stack(LANES)
    while mask:
        row, mask = first + lowest_bit(mask), mask & (mask - 1)
        if room.low[row] != room.high[row]:
            room.open_rows[count] = row
            count += 1
    score_rows(scores, scan.asked, query, scan.table.values + start * scan.asked.width, room.open_rows, count)
    for each in range(count):
        row = room.open_rows[each]
        score = scores[each] + room.offsets[row]
        room.low[row] = room.high[row] = scan.floor if score < scan.floor else score
