"""Moving numbers between rows and lanes."""

from fastkge_kernels.common.cpu.launch import helper
from fastkge_kernels.common.cpu.pointers import Pointer, whole
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.tiles import SQUARE, transpose_square


@helper
def transpose(
    out: Pointer, out_step: int, source: Pointer, source_step: int, rows: int, columns: int
) -> None:
    """`out[j · out_step + i] = source[i · source_step + j]` for i below `rows` and j below `columns`."""
    if min(rows, columns) < SQUARE:
        for i in range(rows):
            for j in range(columns):
                out[j * out_step + i] = source[i * source_step + j]
        return
    for top in range(0, rows, SQUARE):
        i = min(top, rows - SQUARE)  # the last square overlaps the one before
        for left in range(0, columns, SQUARE):
            j = min(left, columns - SQUARE)
            transpose_square(out + (j * out_step + i), out_step, source + (i * source_step + j), source_step)


@helper
def clear(out: Pointer, vectors: int) -> None:
    for vector in range(vectors):
        out[whole(vector * LANES)] = 0.0


@helper
def to_lanes(out: Pointer, source: Pointer, step: int, samples: int, width: int) -> None:
    """Up to `LANES` rows of `width` numbers, as `width` vectors with a row a lane. Other lanes are 0."""
    if samples < LANES:
        clear(out, width)
    transpose(out, LANES, source, step, samples, width)
