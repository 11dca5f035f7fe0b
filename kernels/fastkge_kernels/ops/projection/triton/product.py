"""A tiled matrix product that rounds its operands as it loads them, so the weight is never copied."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.common.triton.tiles import dot, to_storage


@triton.jit
def projection_product(
    left, right, out, rows, columns, depth, split_depth,
    left_row_stride, left_depth_stride, right_depth_stride, right_column_stride,
    out_split_stride, out_row_stride, out_column_stride,
    BF16: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ROWS_FIRST: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of the result, over one split of the depth."""
    tile, split = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX)
    # Neighbouring programs walk the shorter side, so they share the larger operand's tile in L2.
    if ROWS_FIRST:
        row_tile, column_tile = tile % tl.cdiv(rows, BLOCK_M), tile // tl.cdiv(rows, BLOCK_M)
    else:
        row_tile, column_tile = tile // tl.cdiv(columns, BLOCK_N), tile % tl.cdiv(columns, BLOCK_N)
    row = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    first = split * split_depth
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(tl.minimum(split_depth, depth - first), BLOCK_K)):
        k = first + step * BLOCK_K + tl.arange(0, BLOCK_K)
        left_at = left + row * left_row_stride + k[None, :] * left_depth_stride
        right_at = right + k[:, None] * right_depth_stride + column * right_column_stride
        left_tile = tl.load(left_at, (row < rows) & (k < depth)[None, :], 0.0)
        right_tile = tl.load(right_at, (k < depth)[:, None] & (column < columns), 0.0)
        total = dot(left_tile, right_tile, total, BF16)
    out += split * out_split_stride + row * out_row_stride + column * out_column_stride
    tl.store(out, to_storage(total, out), (row < rows) & (column < columns))


def multiply(
    left: Tensor, right: Tensor, dtype: torch.dtype, bf16: bool, *, transposed: bool, split: bool = False
) -> Tensor:
    """`left @ right` [M, N], or its transpose [N, M], contiguous.

    With `split`, a leading axis holds partial sums, as many as it takes to fill the device. Pass a
    float32 weight as `left`: on sm_90 only that operand can be rounded in registers.
    """
    (rows, depth), columns = left.shape, right.shape[1]
    limits = device_limits(left.device)
    block_m, block_n, block_k = (128, 128, 64) if bf16 else (128, 64, 32)
    if depth % 16:
        # Unaligned rows are loaded element by element, and a pointer for each would spill a deep tile.
        block_k = 32
    tiles = triton.cdiv(rows, block_m) * triton.cdiv(columns, block_n)
    # Each split writes a whole float32 tile, which a few steps of depth must pay for.
    wanted = max(1, limits.multiprocessors // tiles) if split else 1
    split_depth = block_k * max(4, triton.cdiv(triton.cdiv(depth, block_k), wanted))
    splits = triton.cdiv(depth, split_depth)
    shape = (columns, rows) if transposed else (rows, columns)
    out = left.new_empty((splits, *shape) if split else shape, dtype=dtype)
    stage_bytes = block_k * (block_m * left.element_size() + block_n * right.element_size())
    launch(
        projection_product, (tiles, splits), left.device,
        left, right, out, rows, columns, depth, split_depth, *left.stride(), *right.stride(),
        rows * columns, *((1, rows) if transposed else (columns, 1)),
        BF16=bf16, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, ROWS_FIRST=rows <= columns,
        INDEX=tl.int64 if max(map(_span, (left, right, out))) >= 1 << 30 else tl.int32,
        num_warps=8, num_stages=min(4 if split else 3, limits.shared_bytes // stage_bytes),
    )  # fmt: skip
    return out


def _span(tensor: Tensor) -> int:
    """A bound on the offsets into a tensor. 64-bit offsets cost registers, so only large tensors get them."""
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
