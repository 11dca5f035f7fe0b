"""Products inside a kernel, on numbers that stay in one thread's cache and have a sample in each lane.

With samples in the lanes, a layer of any width is a plain loop over vectors, and no lane is left empty.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastkge_kernels.common.cpu.launch import helper
from fastkge_kernels.common.cpu.pointers import Pointer, whole
from fastkge_kernels.common.cpu.target import AVX512
from fastkge_kernels.common.cpu.tiles import add_outer, keep_loops_rolled, put, tile_of
from fastkge_kernels.common.cpu.vectors import full, total


class Grid(NamedTuple):
    """Item (i, k) of repeat n is at `i · step + k · depth_step + n · repeat_step`. A result has j for k."""

    values: Pointer
    step: int
    depth_step: int
    repeat_step: int


def _multiplier(tile_rows: int, tile_vectors: int) -> Callable[..., None]:
    new_tile = tile_of(tile_rows, tile_vectors)

    def multiply(
        out: Grid, left: Grid, right: Grid, rows: int, vectors: int, depth: int, repeats: int, add: bool
    ) -> None:
        """`out[i, j] = Σ left[i, k] · right[j, k]` over `depth` and `repeats`; `left` holds numbers."""
        keep_loops_rolled()
        for j in range(0, vectors, tile_vectors):
            for i in range(0, rows, tile_rows):
                tile = new_tile()
                for repeat in range(repeats):
                    a = left.values + (i * left.step + repeat * left.repeat_step)
                    b = right.values + (j * right.step + repeat * right.repeat_step)
                    for _ in range(depth):
                        tile = add_outer(tile, a, left.step, rows - i, b, right.step, vectors - j)
                        a += left.depth_step
                        b += right.depth_step
                corner = out.values + (i * out.step + j * out.depth_step)
                put(tile, corner, out.step, rows - i, out.depth_step, vectors - j, add)

    multiply.__qualname__ += f"_{tile_rows}x{tile_vectors}"  # Numba names machine code by it
    return helper(multiply)


multiply_tall = _multiplier(*((8, 2) if AVX512 else (6, 1)))
"""For a linear layer's many rows."""
multiply_wide = _multiplier(*((2, 4) if AVX512 else (2, 2)))
"""For a convolution's few filters and many positions."""


@helper
def multiply_lanewise(
    out: Grid, left: Grid, right: Grid, rows: int, columns: int, depth: int, repeats: int, summed: bool
) -> None:
    """The same for two grids of vectors, lane by lane. If `summed`, the lanes' total is added to a number."""
    keep_loops_rolled()
    at = whole(0)
    for i in range(0, rows, 2):
        down = min(1, rows - 1 - i)  # an odd last row or column is computed twice
        for j in range(0, columns, 2):
            across = min(1, columns - 1 - j)
            sum00 = sum01 = sum10 = sum11 = full(0.0)
            for repeat in range(repeats):
                a = left.values + (i * left.step + repeat * left.repeat_step)
                b = right.values + (j * right.step + repeat * right.repeat_step)
                for _ in range(depth):
                    a0, a1, b0, b1 = a[at], a[whole(down * left.step)], b[at], b[whole(across * right.step)]
                    sum00 += a0 * b0
                    sum01 += a0 * b1
                    sum10 += a1 * b0
                    sum11 += a1 * b1
                    a += left.depth_step
                    b += right.depth_step
            top = out.values + (i * out.step + j * out.depth_step)
            low, right_of = top + down * out.step, across * out.depth_step
            if summed:
                top[0], top[right_of], low[0], low[right_of] = (
                    top[0] + total(sum00), top[right_of] + total(sum01),
                    low[0] + total(sum10), low[right_of] + total(sum11),
                )  # fmt: skip
            else:
                top[at], top[whole(right_of)], low[at], low[whole(right_of)] = sum00, sum01, sum10, sum11
