"""Operands rounded to 16-bit integers, and the product of two blocks of them.

x86 multiplies and adds pairs of int16 at nearly twice its float32 rate. A *line* is a row of the left operand
or a column of the right one. Each run of `RUN` numbers of a line has its own scale: the finest at which, by
Cauchy–Schwarz, no int32 sum overflows, and two numbers still add in 16 bits. A *panel* holds `LANES` lines,
one in each lane. For each run it has a vector of scales, one of `add_excess`, and then vectors of pairs.
"""

from typing import NamedTuple

from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Part, helper, inlined, kernel, padded, parts_for, share
from fastkge_kernels.common.cpu.layouts import transpose
from fastkge_kernels.common.cpu.maths import ROUNDER
from fastkge_kernels.common.cpu.pointers import Pointer, cut, lanes, prefetch, stack, whole
from fastkge_kernels.common.cpu.target import AVX512, LANES
from fastkge_kernels.common.cpu.tiles import add_excess, add_pairs, put, tile_of
from fastkge_kernels.common.cpu.vectors import (
    Vector,
    bits_of,
    from_bits,
    full,
    largest,
    maximum,
    sqrt,
    to_floats,
    total,
)

RUN = 512
_HEAD = 2 * LANES
RUN_SIZE = _HEAD + RUN // 2 * LANES
_LONGEST, _LARGEST = 46_300.0, 16_380.0  # a run's length, and a number, in units of the scale
_FINEST = 1e-20  # numbers whose squares underflow are then too small to overflow a sum

_ROWS = 16 if AVX512 else 4
_new_tile, _new_excess = tile_of(_ROWS, 1, pairs=True), tile_of(1, 1, pairs=True)
_TILE_SIZE, _BLOCK_SIZE, _RUN_PAIRS = _ROWS * LANES, LANES * LANES, RUN // 2 * LANES
MOST_LINES = 256
"""Lines that lie side by side are packed this many at a time."""


class Lines(NamedTuple):
    """`size` lines of `depth` numbers. One of the two steps is 1."""

    values: Pointer
    size: int
    depth: int
    line_step: int
    depth_step: int


def lines_of(matrix: Tensor) -> Lines:
    """The rows of a float32 matrix."""
    matrix = matrix if 1 in matrix.stride() else matrix.contiguous()
    return Lines(matrix, *matrix.shape, *matrix.stride())


def panel_size(depth: int) -> int:
    return -(-depth // RUN) * _HEAD + padded(depth, 2 * LANES) // 2 * LANES


@inlined
def _scale(squares: Vector, peak: Vector) -> Vector:
    return maximum(maximum(sqrt(squares) * (1 / _LONGEST), peak * (1 / _LARGEST)), _FINEST)


@inlined
def _pair(low: Vector, high: Vector, factor: Vector) -> Vector:
    return from_bits((bits_of(low * factor + ROUNDER) & 0xFFFF) | (bits_of(high * factor + ROUNDER) << 16))


@inlined
def _pair_count(depth: int) -> int:
    """A multiple of 4. Number k of a run is paired with number k + LANES, in each group of 2 · LANES."""
    return depth // (2 * LANES) * LANES + min((depth % (2 * LANES) + 3) & -4, LANES)


@helper
def _pack_along(run: Pointer, source: Pointer, step: int, count: int, depth: int) -> None:
    """One run of one panel, from lines that are contiguous."""
    pairs, factors = stack(_RUN_PAIRS), stack(LANES)
    for line in range(LANES):
        numbers = source + min(line, count - 1) * step
        squares = peaks = full(0.0)
        for at in lanes(depth):
            prefetch(numbers + 4 * step + at)
            squares, peaks = squares + numbers[at] * numbers[at], maximum(peaks, abs(numbers[at]))
        run[line], factors[line] = total(squares), largest(peaks)
    run[whole(0)] = scales = _scale(run[whole(0)], factors[whole(0)])
    factors[whole(0)] = 1.0 / scales
    for line in range(LANES):
        numbers, factor = source + min(line, count - 1) * step, full(factors[line])
        for k in range(0, depth, 2 * LANES):
            high = numbers[cut(k + LANES, depth - k - LANES)] if k + LANES < depth else full(0.0)
            pairs[whole((line * RUN + k) >> 1)] = _pair(numbers[cut(k, depth - k)], high, factor)
    transpose(run + _HEAD, LANES, pairs, RUN // 2, LANES, _pair_count(depth))


@helper
def _pack_across(runs: Pointer, size: int, source: Pointer, step: int, count: int, depth: int) -> None:
    """One run of panels that are `size` apart, from up to `MOST_LINES` lines that lie side by side."""
    factors, peaks = stack(MOST_LINES), stack(MOST_LINES)
    for line in range(0, count, LANES):
        factors[whole(line)] = peaks[whole(line)] = 0.0
    for k in range(0, depth, 2):
        first, second = source + k * step, source + min(k + 1, depth - 1) * step
        for line in range(0, count, LANES):
            prefetch(first + (8 * step + line))
            prefetch(first + (9 * step + line))
            a, b = first[cut(line, count - line)], second[cut(line, count - line)]
            factors[whole(line)] += a * a + b * b
            peaks[whole(line)] = maximum(peaks[whole(line)], maximum(abs(a), abs(b)))
    for line in range(0, count, LANES):
        runs[whole(line // LANES * size)] = scales = _scale(factors[whole(line)], peaks[whole(line)])
        factors[whole(line)] = 1.0 / scales
    for place in range(_pair_count(depth)):
        k = place + (place & -LANES)
        numbers, out = source + k * step, runs + (_HEAD + place * LANES)
        for at in lanes(count):
            low = numbers[at] if k < depth else full(0.0)
            high = (numbers + LANES * step)[at] if k + LANES < depth else full(0.0)
            out[whole(0)] = _pair(low, high, (factors + at)[whole(0)])
            out += size


@helper
def pack(panels: Pointer, size: int, lines: Lines, first: int, count: int, start: int, depth: int) -> None:
    """`count` lines from `first` on, and their `depth` numbers from `start` on, into panels `size` apart."""
    along = lines.depth_step == 1
    group = LANES if along else MOST_LINES
    for line in range(0, count, group):
        for k in range(0, depth, RUN):
            run = panels + (line // LANES * size + k // RUN * RUN_SIZE)
            some = min(group, count - line)
            length = min(RUN, depth - k)
            source = lines.values + ((first + line) * lines.line_step + (start + k) * lines.depth_step)
            if along:
                _pack_along(run, source, lines.line_step, some, length)
            else:
                _pack_across(run, size, source, lines.depth_step, some, length)
            for _ in range(0, some, LANES):
                excess = _new_excess()
                for place in range(_HEAD, _HEAD + _pair_count(length) * LANES, 2 * LANES):
                    excess = add_excess(excess, run + place)
                put(excess, run + LANES, 0, 1, 0, 1, False)
                run += size


@helper
def rounding_errors(panel: Pointer, depth: int) -> Vector:
    """For each line, a bound of the length of what rounding changed."""
    squares = full(0.0)
    for k in range(0, depth, RUN):
        scales = panel[whole(k // RUN * RUN_SIZE)] * 1e6  # the finest scale's square would underflow
        squares += scales * scales * min(RUN, depth - k)
    return sqrt(squares) * 0.51e-6


@helper
def multiply_panels(
    out: Pointer, step: int, rows: int, columns: int, left: Pointer, right: Pointer, depth: int, add: bool
) -> None:
    """The product of two panels' first `rows` and `columns` lines, stored or added in rows `step` apart."""
    sums, found = stack(_BLOCK_SIZE), stack(_TILE_SIZE)
    rows = min(rows, LANES)
    for k in range(0, depth, RUN):
        steps = _pair_count(min(RUN, depth - k)) // 4
        for top in range(0, rows, _ROWS):
            tile, a, b = _new_tile(), left + (_HEAD + top), right + _HEAD
            for row in range(_ROWS):
                prefetch(out + (top + row) * step)
            for _ in range(steps):
                tile = add_pairs(add_pairs(tile, a, b), a + 2 * LANES, b + 2 * LANES)
                a += 4 * LANES
                b += 4 * LANES
            put(tile, found, LANES, _ROWS, 0, 1, False)
            for row in range(_ROWS):
                at = whole((top + row) * LANES)
                excess = bits_of(right[whole(LANES)]) + bits_of(full(left[LANES + top + row]))
                product = (
                    to_floats(bits_of(found[whole(row * LANES)]) - excess) * left[top + row] * right[whole(0)]
                )
                sums[at] = sums[at] + product if k else product
        left += RUN_SIZE
        right += RUN_SIZE
    at = cut(0, columns)
    for row in range(rows):
        out[at] = sums[whole(row * LANES)] + (out[at] if add else full(0.0))
        out += step


@kernel
def _pack_all(part: Part, panels: Pointer, size: int, lines: Lines) -> None:
    mine = share(part, -(-lines.size // LANES))
    first, end = mine.start * LANES, min(mine.stop * LANES, lines.size)
    pack(panels + mine.start * size, size, lines, first, end - first, 0, lines.depth)


def packed(lines: Lines) -> Tensor:
    """[panels, panel size]"""
    panels = empty(padded(lines.size) // LANES, panel_size(lines.depth))
    _pack_all[parts_for(len(panels), LANES * lines.depth)](panels, panels.shape[1], lines)
    return panels
