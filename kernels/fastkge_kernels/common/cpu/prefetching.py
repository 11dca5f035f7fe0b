"""Loading what comes next a little at a time, so that memory works while the multipliers do."""

from typing import NamedTuple

from fastkge_kernels.common.cpu.launch import inlined
from fastkge_kernels.common.cpu.pointers import Pointer, prefetch
from fastkge_kernels.common.cpu.target import LANES


class Ahead(NamedTuple):
    """Rows that are still to be brought into the cache."""

    row: Pointer
    column: int
    width: int
    step: int
    rows: int
    pace: int  # cache lines a call


@inlined
def prefetch_some(ahead: Ahead) -> Ahead:
    row, column, width, step, rows, pace = ahead
    for _ in range(pace if rows > 0 else 0):
        prefetch(row + column)
        column += LANES
        if column >= width:
            row, column, rows = row + step, 0, rows - 1
    return Ahead(row, column, width, step, rows, pace)
