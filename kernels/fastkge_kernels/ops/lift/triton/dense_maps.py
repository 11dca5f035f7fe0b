"""Filters to dense maps, and the maps' gradients back to the filters': one launch each for all layers.

map[(o, Y, X), (i, y, x)] = filter[i, o, Y − y, X − x], or 0 outside the filter
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.common.triton.tiles import to_storage
from fastkge_kernels.ops.lift.plan import LiftPlan
from fastkge_kernels.ops.lift.triton.layout import map_sizes, split_maps


@triton.jit
def _spread_layer(filters, dense, IN_CHANNELS, IN_SIDE, OUT_CHANNELS, OUT_SIDE, BLOCK: tl.constexpr):
    kernel = OUT_SIDE - IN_SIDE + 1
    in_width, out_width = IN_CHANNELS * IN_SIDE * IN_SIDE, OUT_CHANNELS * OUT_SIDE * OUT_SIDE
    stride = (in_width + 15) // 16 * 16
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    target, source = cells // stride, cells % stride
    dy = target // OUT_SIDE % OUT_SIDE - source // IN_SIDE % IN_SIDE
    dx = target % OUT_SIDE - source % IN_SIDE
    pair = source // (IN_SIDE * IN_SIDE) * OUT_CHANNELS + target // (OUT_SIDE * OUT_SIDE)
    inside = (
        (source < in_width) & (target < out_width) & (dy >= 0) & (dy < kernel) & (dx >= 0) & (dx < kernel)
    )
    values = tl.load(filters + (pair * kernel + dy) * kernel + dx, inside, 0.0)
    tl.store(dense + cells, to_storage(values, dense), target < (out_width + 15) // 16 * 16)


@triton.jit
def lift_spread_filters(filters, maps, CHANNELS: tl.constexpr, SIDES: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns BLOCK cells of one layer's map."""
    for i in tl.static_range(len(filters)):
        if tl.program_id(1) == i:
            _spread_layer(filters[i], maps[i], CHANNELS[i], SIDES[i], CHANNELS[i + 1], SIDES[i + 1], BLOCK)


@triton.jit
def _fold_layer(
    partials, grads, splits, split_stride, IN_CHANNELS, IN_SIDE, OUT_CHANNELS, OUT_SIDE,
    BLOCK: tl.constexpr, BLOCK_TERMS: tl.constexpr,
):  # fmt: skip
    kernel = OUT_SIDE - IN_SIDE + 1
    area = IN_SIDE * IN_SIDE
    stride = (IN_CHANNELS * area + 15) // 16 * 16
    taps = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = taps < IN_CHANNELS * OUT_CHANNELS * kernel * kernel
    pair = taps // (kernel * kernel)
    target = (pair % OUT_CHANNELS * OUT_SIDE + taps // kernel % kernel) * OUT_SIDE + taps % kernel
    corner = target * stride + pair // OUT_CHANNELS * area

    total = tl.zeros((BLOCK, BLOCK_TERMS), tl.float32)
    for start in range(0, splits * area, BLOCK_TERMS):
        terms = start + tl.arange(0, BLOCK_TERMS)
        cell = terms % area
        shift = (cell // IN_SIDE * OUT_SIDE + cell % IN_SIDE) * stride + cell
        shift += (terms // area).to(tl.int64) * split_stride
        inside = real[:, None] & (terms < splits * area)[None, :]
        total += tl.load(partials + corner[:, None] + shift[None, :], inside, 0.0)
    tl.store(grads + taps, tl.sum(total, 1), real)


@triton.jit(do_not_specialize=["splits"])
def lift_fold_gradients(
    partials, grads, splits, split_stride,
    CHANNELS: tl.constexpr, SIDES: tl.constexpr, BLOCK: tl.constexpr, BLOCK_TERMS: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK weights of one layer, and sums every cell that holds them in every split."""
    for i in tl.static_range(len(grads)):
        if tl.program_id(1) == i:
            _fold_layer(
                partials[i], grads[i], splits, split_stride,
                CHANNELS[i], SIDES[i], CHANNELS[i + 1], SIDES[i + 1], BLOCK, BLOCK_TERMS,
            )  # fmt: skip


def _share(work: int, device: torch.device, least: int, most: int) -> int:
    """A power of two that spreads `work` over the device."""
    return min(max(triton.next_power_of_2(work // device_limits(device).multiprocessors), least), most)


def spread_filters(filters: list[Tensor], maps: Tensor, plan: LiftPlan) -> None:
    """Fill `maps` [all maps] from contiguous `filters`."""
    block = _share(max(map_sizes(plan)), maps.device, 512, 8192)
    grid = triton.cdiv(max(map_sizes(plan)), block), len(filters)
    arguments = tuple(filters), tuple(split_maps(maps, plan)), plan.channels, plan.sides
    launch(lift_spread_filters, grid, maps.device, *arguments, BLOCK=block)


def fold_gradients(partials: Tensor, grads: list[Tensor], plan: LiftPlan) -> None:
    """Fill the filters' contiguous `grads` from the maps' `partials` [splits, all maps]."""
    # Convolutions have few weights with many terms each; fully connected layers, the reverse.
    weights = max(grad.numel() for grad in grads)
    block = _share(weights, partials.device, 8, 512)
    grid = triton.cdiv(weights, block), len(grads)
    launch(
        lift_fold_gradients, grid, partials.device,
        tuple(split_maps(partials, plan)), tuple(grads), *partials.shape, plan.channels, plan.sides,
        BLOCK=block, BLOCK_TERMS=2048 // block,
    )  # fmt: skip
