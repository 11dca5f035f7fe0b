"""LiftNet on a CPU. A thread takes a block of rows, one in each lane, through all layers in its own cache.

The convolutions are computed as they stand, with a seventh of the work of their dense maps.
"""

import math
from functools import cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.convolution import (
    Window,
    add_filter_gradient,
    correlate,
    filter_orders,
    spread,
)
from fastkge_kernels.common.cpu.launch import (
    Part,
    Scratch,
    floats,
    helper,
    kernel,
    parts_for,
    share,
    sums_for,
)
from fastkge_kernels.common.cpu.layouts import clear, to_lanes, transpose
from fastkge_kernels.common.cpu.maths import tanh
from fastkge_kernels.common.cpu.pointers import Pointer, lanes, whole
from fastkge_kernels.common.cpu.rows import checked_run, fetch_rows, sum_rows
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.lift.plan import LiftPlan
from fastkge_kernels.ops.lift.problem import Problem

_SIDE_BY_SIDE = 4  # maps of one cell stand in a row, which gives the products something to reuse


class _Level(NamedTuple):
    """The input or a layer's output: [row][column][channel] vectors, with zeros beside each row."""

    channels: int
    rows: int
    columns: int
    first: int  # where its first cell lies
    step: int  # from one row to the next
    kernel: int  # the side of the next layer's filters
    weights: int  # where they lie


_FIELDS = len(_Level._fields)


class _Network(NamedTuple):
    levels: Pointer  # the fields of each `_Level`
    layers: int
    size: int  # of all levels
    hidden: int  # of those before the last
    groups: int  # vectors of rows in a block
    places: Pointer  # of each number of an input row, then of an output row
    input_width: int
    output_width: int


@cache
def _levels(plan: LiftPlan) -> tuple[list[_Level], list[int], int]:
    """With where each begins and the last ends, and the vectors of rows in a block."""
    groups = _SIDE_BY_SIDE if plan.sides[-1] == 1 else 1
    kernels = [layer.kernel for layer in plan.layers] + [1]
    firsts = [0, *accumulate(math.prod(layer.weight_shape) for layer in plan.layers)]
    levels, edges = [], [0]
    for channels, side, kernel_side, first in zip(plan.channels, plan.sides, kernels, firsts, strict=True):
        margin, columns = (kernel_side - 1) * channels * LANES, side * groups
        step = columns * channels * LANES + margin
        levels.append(_Level(channels, side, columns, edges[-1] + margin, step, kernel_side, first))
        edges.append(edges[-1] + margin + side * step)
    return levels, edges, groups


@cache
def _network(plan: LiftPlan) -> tuple[_Network, Tensor]:
    """With the two orders of the weights, as places among all layers' weights end to end."""
    levels, edges, groups = _levels(plan)
    places = [
        level.first + row * level.step + (column * level.channels + channel) * LANES
        for level in (levels[0], levels[-1])
        for channel, row, column in product(range(level.channels), range(level.rows), range(level.rows))
    ]
    orders = [
        filter_orders(
            torch.arange(a.weights, b.weights, device="cpu").view(layer.weight_shape).permute(1, 2, 3, 0)
        )
        for layer, (a, b) in zip(plan.layers, pairwise(levels), strict=True)
    ]
    table, where_placed = (torch.tensor(each, device="cpu") for each in (levels, places))
    sizes = len(plan.layers), edges[-1], edges[-2], groups
    return _Network(table, *sizes, where_placed, plan.input_width, plan.output_width), torch.cat(orders, 1)


def _parts(count: int, network: _Network) -> int:
    return parts_for(-(-count // (network.groups * LANES)), network.size)


def _ordered(problem: Problem, order: Tensor) -> Tensor:
    return torch.cat([weight.flatten() for weight in problem.weights]).float().index_select(0, order)


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The lifted rows, and each block's levels before the last."""
    plan, count = problem.plan(), problem.row_count()
    _, edges, groups = _levels(plan)
    return [empty(count, plan.output_width), empty(-(-count // (groups * LANES)) if saving else 0, edges[-2])]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    (network, orders), rows, count = _network(problem.plan()), problem.rows, problem.row_count()
    if problem.ids is not None:
        checked_run("ids", problem.ids, len(rows))
        rows = fetch_rows(rows, problem.ids, empty(count, network.input_width))
    parts = _parts(count, network)
    weights = _ordered(problem, orders[1])
    _lift[parts](*outputs, floats(rows), count, weights, network, *_room(network, 1))


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    (network, orders), count = _network(problem.plan()), problem.row_count()
    parts, weights = _parts(count, network), _ordered(problem, orders[0])
    d_rows, sums = empty(count, network.input_width), sums_for(parts, len(weights))
    _differentiate[parts](
        d_rows, sums, len(weights), floats(grads[0]), *saved, count, weights, network, *_room(network, 2)
    )
    flat = torch.empty_like(weights).index_copy_(0, orders[0], sums.rows.sum(0)[: len(weights)])
    pieces = flat.split([weight.numel() for weight in problem.weights])
    d_rows = d_rows if problem.ids is None else sum_rows(d_rows, problem.ids, len(problem.rows))
    return [d_rows, *(piece.view(each.shape) for piece, each in zip(pieces, problem.weights, strict=True))]


def _room(network: _Network, strips: int) -> list[Scratch]:
    """For the levels, and for rows on their way between the lanes and memory."""
    strip = max(network.input_width, network.output_width) * LANES
    return [Scratch(size) for size in (network.size, *[strip] * strips)]


@helper
def _layer(network: _Network, layer: int) -> tuple[_Level, _Level, Window]:
    """A layer is the transpose of a convolution from its output to its input."""
    a, b = network.levels + layer * _FIELDS, network.levels + (layer + 1) * _FIELDS
    narrow = _Level(a[0], a[1], a[2], a[3], a[4], a[5], a[6])
    wide = _Level(b[0], b[1], b[2], b[3], b[4], b[5], b[6])
    return (
        narrow,
        wide,
        Window(narrow.kernel, narrow.kernel, wide.channels, narrow.channels, narrow.columns, wide.step),
    )


@helper
def _move(strip: Pointer, level: Pointer, places: Pointer, width: int, inwards: bool) -> None:
    for column in range(width):
        if inwards:
            level[whole(places[column])] = strip[whole(column * LANES)]
        else:
            strip[whole(column * LANES)] = level[whole(places[column])]


@kernel
def _lift(
    part: Part, lifted: Pointer, saved: Pointer, rows: Pointer, count: int, weights: Pointer,
    network: _Network, maps: Pointer, strip: Pointer,
) -> None:  # fmt: skip
    """A part owns a run of blocks."""
    narrow_width, wide_width, block_rows = network.input_width, network.output_width, network.groups * LANES
    for block in share(part, -(-count // block_rows)):
        first, end = block * block_rows, min(count, (block + 1) * block_rows)
        clear(maps, network.size // LANES)
        for row in range(first, end, LANES):
            to_lanes(strip, rows + row * narrow_width, narrow_width, min(LANES, end - row), narrow_width)
            _move(strip, maps + (row - first) * narrow_width, network.places, narrow_width, True)
        for layer in range(network.layers):
            narrow, wide, window = _layer(network, layer)
            for y in range(narrow.rows):
                source = maps + (narrow.first + y * narrow.step)
                spread(maps + (wide.first + y * wide.step), source, weights + narrow.weights, window)
            for y in range(wide.rows):
                cells = maps + (wide.first + y * wide.step)
                for at in range(0, wide.columns * wide.channels * LANES, LANES):
                    cells[whole(at)] = tanh(cells[whole(at)])
        for row in range(first, end, LANES):
            _move(strip, maps + (row - first) * wide_width, network.places + narrow_width, wide_width, False)
            transpose(lifted + row * wide_width, wide_width, strip, LANES, wide_width, min(LANES, end - row))
        for at in range(0, network.hidden if saved else 0, LANES):
            saved[whole(block * network.hidden + at)] = maps[whole(at)]


@kernel
def _differentiate(
    part: Part, d_rows: Pointer, sums: Pointer, weight_count: int, grad: Pointer, lifted: Pointer,
    saved: Pointer, count: int, weights: Pointer, network: _Network, d_maps: Pointer,
    strip: Pointer, slopes: Pointer,
) -> None:  # fmt: skip
    """A part owns a run of blocks, and its own sums of the weights' gradients."""
    narrow_width, wide_width, block_rows = network.input_width, network.output_width, network.groups * LANES
    clear(sums, -(-weight_count // LANES))
    for block in share(part, -(-count // block_rows)):
        first, maps = block * block_rows, saved + block * network.hidden
        for row in range(first, first + block_rows, LANES):
            samples = max(0, min(LANES, count - row))
            y = lifted + row * wide_width
            g = grad + row * wide_width
            for at in lanes(samples * wide_width):
                slopes[at] = g[at] * (1.0 - y[at] * y[at])
            to_lanes(strip, slopes, wide_width, samples, wide_width)
            _move(strip, d_maps + (row - first) * wide_width, network.places + narrow_width, wide_width, True)
        for layer in range(network.layers - 1, -1, -1):
            narrow, wide, window = _layer(network, layer)
            d_wide = d_maps + wide.first
            add_filter_gradient(
                sums + narrow.weights, d_wide, maps + narrow.first, window, narrow.rows, narrow.step
            )
            for line in range(narrow.rows):
                cells = maps + (narrow.first + line * narrow.step)
                d_cells = d_maps + (narrow.first + line * narrow.step)
                correlate(d_cells, d_wide + line * wide.step, weights + narrow.weights, window)
                for place in range(0, narrow.columns * narrow.channels * LANES if layer else 0, LANES):
                    d_cells[whole(place)] *= 1.0 - cells[whole(place)] * cells[whole(place)]
        for row in range(first, min(count, first + block_rows), LANES):
            _move(strip, d_maps + (row - first) * narrow_width, network.places, narrow_width, False)
            transpose(
                d_rows + row * narrow_width, narrow_width, strip, LANES, narrow_width, min(LANES, count - row)
            )
