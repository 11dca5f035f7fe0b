"""`tanh(x @ map.T)`: two layers in one launch where the hidden row fits in registers, or one layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.common.triton.tiles import dot
from fastkge_kernels.ops.lift.plan import LiftPlan
from fastkge_kernels.ops.lift.triton.tiles import load_tile, source_rows, store_tile, tanh, tile_width

_FUSED_INPUT_WIDTH = 64
_FUSED_HIDDEN_WIDTH = 160


@triton.jit
def _add_product(total, x, dense, outputs, out_width, inputs, stride, BF16: tl.constexpr):
    """`total + x @ dense[outputs, inputs].T`"""
    weights = load_tile(dense, outputs, outputs < out_width, stride, inputs, stride, 1)
    return dot(x, tl.trans(weights), total, BF16)


@triton.jit(do_not_specialize=["count", "table_rows"])
def lift_two_layers(
    table, ids, first_map, second_map, hidden, out, count, table_rows, row_stride, column_stride, span,
    IN_WIDTH: tl.constexpr, IN_STRIDE: tl.constexpr, HIDDEN: tl.constexpr, OUT_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
    BLOCK_OUT: tl.constexpr, BF16: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_ROWS rows and `span` of their output columns.

    The hidden row is two tiles, HEAD + TAIL wide, since 144 rounded up to 256 would waste half the work.
    """
    positions = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    real = positions < count
    rows, found = source_rows(ids, positions, count, table_rows)
    inputs = tl.arange(0, BLOCK_IN)
    x = load_tile(table, rows, found, row_stride, inputs, IN_WIDTH, column_stride)

    keeps_hidden = real & (tl.program_id(1) == 0)
    head_columns = tl.arange(0, HEAD)
    head = tanh(_add_product(None, x, first_map, head_columns, HIDDEN, inputs, IN_STRIDE, BF16))
    if hidden is not None:
        store_tile(hidden, head, positions, keeps_hidden, HIDDEN, head_columns, HIDDEN)
    if TAIL > 0:
        tail_columns = HEAD + tl.arange(0, TAIL)
        tail = tanh(_add_product(None, x, first_map, tail_columns, HIDDEN, inputs, IN_STRIDE, BF16))
        if hidden is not None:
            store_tile(hidden, tail, positions, keeps_hidden, HIDDEN, tail_columns, HIDDEN)

    first = tl.program_id(1) * span
    for start in range(first, tl.minimum(first + span, OUT_WIDTH), BLOCK_OUT):
        outputs = start + tl.arange(0, BLOCK_OUT)
        total = _add_product(None, head, second_map, outputs, OUT_WIDTH, head_columns, HIDDEN, BF16)
        if TAIL > 0:
            total = _add_product(total, tail, second_map, outputs, OUT_WIDTH, tail_columns, HIDDEN, BF16)
        lifted = tl.where(found[:, None], tanh(total), float("nan"))
        store_tile(out, lifted, positions, real, OUT_WIDTH, outputs, OUT_WIDTH)


@triton.jit(do_not_specialize=["count", "table_rows"])
def lift_layer(
    table, ids, dense, out, count, table_rows, row_stride, column_stride, dense_stride, out_stride,
    in_width, out_width,
    BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr, BF16: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_ROWS × BLOCK_OUT of one layer's output."""
    column_tiles = tl.cdiv(out_width, BLOCK_OUT)
    positions = (tl.program_id(0) // column_tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    outputs = tl.program_id(0) % column_tiles * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    rows, found = source_rows(ids, positions, count, table_rows)
    total = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    for start in range(0, in_width, BLOCK_IN):
        inputs = start + tl.arange(0, BLOCK_IN)
        x = load_tile(table, rows, found, row_stride, inputs, in_width, column_stride)
        total = _add_product(total, x, dense, outputs, out_width, inputs, dense_stride, BF16)
    lifted = tl.where(found[:, None], tanh(total), float("nan"))
    store_tile(out, lifted, positions, positions < count, out_stride, outputs, out_width)


def fits_one_launch(plan: LiftPlan) -> bool:
    first, *rest = plan.layers
    return len(rest) == 1 and first.in_width <= _FUSED_INPUT_WIDTH and first.out_width <= _FUSED_HIDDEN_WIDTH


def run_two_layers(
    table: Tensor, ids: Tensor | None, maps: list[Tensor], hidden: Tensor | None, out: Tensor
) -> None:
    """Fill `out`, and `hidden` unless it is None."""
    count, out_width = out.shape
    hidden_width, in_stride = maps[0].shape
    bf16 = maps[0].dtype == torch.bfloat16
    head = 1 << (hidden_width.bit_length() - 1)
    tail = tile_width(hidden_width - head, head) if hidden_width > head else 0
    limits = device_limits(out.device)
    # tf32x3 holds each operand twice, and before sm_90 the map's tile is in registers too.
    block_rows, block_out = 64, 64 if bf16 else 32 if limits.capability == 90 else 16
    row_tiles, column_tiles = triton.cdiv(count, block_rows), triton.cdiv(out_width, block_out)
    # With few rows, programs share them and each repeats the cheap first layer.
    shares = triton.cdiv(2 * limits.multiprocessors, max(row_tiles, 1))
    span = triton.cdiv(column_tiles, shares) * block_out
    launch(
        lift_two_layers, (row_tiles, triton.cdiv(out_width, span)), out.device,
        table, ids, *maps, hidden, out, count, len(table), *table.stride(), span,
        IN_WIDTH=table.shape[1], IN_STRIDE=in_stride, HIDDEN=hidden_width, OUT_WIDTH=out_width,
        BLOCK_ROWS=block_rows, BLOCK_IN=tile_width(in_stride, _FUSED_INPUT_WIDTH), HEAD=head, TAIL=tail,
        BLOCK_OUT=block_out, BF16=bf16, num_warps=4, num_stages=2,
    )  # fmt: skip


def run_layer(table: Tensor, ids: Tensor | None, dense: Tensor, out: Tensor) -> None:
    count, out_width = out.shape
    block_rows, block_out = 64, 64
    launch(
        lift_layer, (triton.cdiv(count, block_rows) * triton.cdiv(out_width, block_out),), out.device,
        table, ids, dense, out, count, len(table), *table.stride(), dense.stride(0), out.stride(0),
        table.shape[1], out_width,
        BLOCK_ROWS=block_rows, BLOCK_IN=32, BLOCK_OUT=block_out, BF16=dense.dtype == torch.bfloat16,
    )  # fmt: skip
