"""Both gradients of one layer `y = tanh(x @ map.T)` in one launch.

dz = dy · (1 − y²)      dx = dz @ map      dmap = dz.T @ x
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.common.triton.tiles import dot
from fastkge_kernels.ops.lift.plan import LiftPlan
from fastkge_kernels.ops.lift.triton.tiles import load_tile, source_rows, store_tile, tile_width

_BLOCK = 64  # rows of a tile of either gradient, and the most columns
_BLOCK_SUM = 32


@triton.jit
def _before_tanh(dy, dy_row_stride, dy_column_stride, y, y_stride, positions, real, outputs, out_width):
    lifted = load_tile(y, positions, real, y_stride, outputs, out_width, 1)
    grad = load_tile(dy, positions, real, dy_row_stride, outputs, out_width, dy_column_stride)
    return grad * (1.0 - lifted * lifted)


@triton.jit(do_not_specialize=["count", "table_rows", "splits"])
def lift_layer_backward(
    table, ids, dense, y, dy, dx, partials, count, table_rows, splits, span,
    row_stride, column_stride, dense_stride, y_stride, dy_row_stride, dy_column_stride, split_stride,
    in_width, out_width,
    BLOCK: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_SUM: tl.constexpr, BF16: tl.constexpr,
):  # fmt: skip
    """The first programs own a tile of dmap, summed over `span` rows. The rest own a tile of dx.

    dmap comes first because its programs run longest.
    """
    in_tiles, out_tiles = tl.cdiv(in_width, BLOCK_IN), tl.cdiv(out_width, BLOCK)
    inputs = tl.program_id(0) % in_tiles * BLOCK_IN + tl.arange(0, BLOCK_IN)
    job = tl.program_id(0) // in_tiles
    total = tl.zeros((BLOCK, BLOCK_IN), tl.float32)

    if job < splits * out_tiles:
        split = (job // out_tiles).to(tl.int64)
        owned = job % out_tiles * BLOCK + tl.arange(0, BLOCK)
        for offset in range(0, span, BLOCK_SUM):
            summed = split * span + offset + tl.arange(0, BLOCK_SUM)
            sources, present = source_rows(ids, summed, count, table_rows)
            x = load_tile(table, sources, present, row_stride, inputs, in_width, column_stride)
            dz = _before_tanh(
                dy, dy_row_stride, dy_column_stride, y, y_stride, summed, summed < count, owned, out_width
            )
            total = dot(tl.trans(dz), x, total, BF16)
        partial = partials + split * split_stride
        store_tile(partial, total, owned, owned < out_width, dense_stride, inputs, in_width)
    else:
        positions = (job - splits * out_tiles).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        real = positions < count
        for start in range(0, out_width, BLOCK_SUM):
            outputs = start + tl.arange(0, BLOCK_SUM)
            weights = load_tile(dense, outputs, outputs < out_width, dense_stride, inputs, dense_stride, 1)
            dz = _before_tanh(
                dy, dy_row_stride, dy_column_stride, y, y_stride, positions, real, outputs, out_width
            )
            total = dot(dz, weights, total, BF16)
        if ids is None:
            store_tile(dx, total, positions, real, in_width, inputs, in_width)
        else:
            rows, found = source_rows(ids, positions, count, table_rows)
            inside = found[:, None] & (inputs < in_width)[None, :]
            tl.atomic_add(dx + rows[:, None] * in_width + inputs[None, :], total, inside, sem="relaxed")


def count_splits(plan: LiftPlan, count: int, device: torch.device) -> int:
    """Into how many runs the rows are cut, so that the largest map's gradient fills the device."""
    tiles = max(triton.cdiv(x.in_width, _BLOCK) * triton.cdiv(x.out_width, _BLOCK) for x in plan.layers)
    wanted = triton.cdiv(2 * device_limits(device).multiprocessors, tiles)
    return max(1, min(wanted, count // _BLOCK))


def run_layer_backward(
    table: Tensor, ids: Tensor | None, dense: Tensor, y: Tensor, dy: Tensor, partials: Tensor
) -> Tensor:
    """Fill `partials` [splits, *dense.shape], and return the gradient of `table`."""
    count, out_width = y.shape
    in_width, splits = table.shape[1], len(partials)
    dx = (y.new_empty if ids is None else y.new_zeros)(table.shape)
    block_in = tile_width(in_width, _BLOCK)
    span = triton.cdiv(count, splits * _BLOCK_SUM) * _BLOCK_SUM
    jobs = splits * triton.cdiv(out_width, _BLOCK) + triton.cdiv(count, _BLOCK)
    launch(
        lift_layer_backward, (jobs * triton.cdiv(in_width, block_in),), y.device,
        table, ids, dense, y, dy, dx, partials, count, len(table), splits, span,
        *table.stride(), dense.stride(0), y.stride(0), *dy.stride(), partials.stride(0), in_width, out_width,
        BLOCK=_BLOCK, BLOCK_IN=block_in, BLOCK_SUM=_BLOCK_SUM, BF16=dense.dtype == torch.bfloat16,
    )  # fmt: skip
    return dx
