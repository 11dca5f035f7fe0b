"""Tile functions that the forward and backward kernels share."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    # The interpreter has no libdevice. An overflowing exponential gives exactly 1.
    return 1.0 - 2.0 / (tl.exp2(x * 2.8853900817779268) + 1.0)


@triton.jit
def source_rows(ids, positions, count, table_rows):
    """The table row behind each of `count` positions, as int64, and whether there is one."""
    found = positions < count
    if ids is not None:
        positions = tl.load(ids + positions, found, -1)
        found = (positions >= 0) & (positions < table_rows)
    return positions.to(tl.int64), found


@triton.jit
def load_tile(matrix, rows, real_rows, row_stride, columns, width, column_stride):
    """`matrix[rows, columns]`, zero outside."""
    offsets = rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    return tl.load(matrix + offsets, real_rows[:, None] & (columns < width)[None, :], 0.0)


@triton.jit
def store_tile(matrix, tile, rows, real_rows, row_stride, columns, width):
    offsets = rows.to(tl.int64)[:, None] * row_stride + columns[None, :]
    tl.store(matrix + offsets, tile, real_rows[:, None] & (columns < width)[None, :])


def tile_width(width: int, largest: int) -> int:
    return min(max(16, triton.next_power_of_2(width)), largest)
