"""Row-wise Adam on sorted ids: no atomics, and no shape that depends on how many ids are distinct."""

import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import launch
from fastkge_kernels.ops.adam.problem import BETA1, BETA2, EPSILON


def update_rows(
    table: Tensor, mean: Tensor, square: Tensor, steps: Tensor,
    sorted_ids: Tensor, order: Tensor, gradients: Tensor, rate: Tensor, decay: float,
) -> None:  # fmt: skip
    count, width = len(order), table.shape[1:].numel()
    columns = min(triton.next_power_of_2(width), 128)
    places = min(512 // columns, 128)
    launch(
        row_adam_update, (triton.cdiv(count, places), triton.cdiv(width, columns)), table.device,
        table, mean, square, steps, sorted_ids, order, gradients, rate, decay, count, len(table),
        width, places, columns, BETA1, BETA2, EPSILON,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "table_rows"])
def row_adam_update(
    table, mean, square, steps, sorted_ids, order, gradients, rate, decay, count, table_rows,
    WIDTH: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
    BETA1: tl.constexpr, BETA2: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """One program owns some columns of the rows whose run of equal ids starts among its places."""
    places = tl.program_id(0) * PLACES + tl.arange(0, PLACES)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.load(sorted_ids + places, places < count, -1)
    before = tl.load(sorted_ids + places - 1, (places > 0) & (places < count), -1)
    owned = (rows != before) & (rows >= 0) & (rows < table_rows)

    gradient = tl.zeros((PLACES, COLUMNS), tl.float32)
    running = owned
    while tl.max(running.to(tl.int32)) > 0:
        sources = tl.load(order + places, running, 0)[:, None]
        gradient += tl.load(gradients + sources * WIDTH + columns, running[:, None] & (columns < WIDTH), 0.0)
        places += 1
        running &= tl.load(sorted_ids + places, running & (places < count), -1) == rows

    cells, inside = rows[:, None] * WIDTH + columns, owned[:, None] & (columns < WIDTH)
    means = BETA1 * tl.load(mean + cells, inside, 0.0) + (1 - BETA1) * gradient
    squares = BETA2 * tl.load(square + cells, inside, 0.0) + (1 - BETA2) * gradient * gradient
    # 1 − βᵗ cancels in float32 for the first steps.
    t = tl.load(steps).to(tl.float64)
    first = (1 - tl.exp(t * tl.log(tl.full((), BETA1, tl.float64)))).to(tl.float32)
    second = (1 - tl.exp(t * tl.log(tl.full((), BETA2, tl.float64)))).to(tl.float32)
    step_size = tl.load(rate)
    change = step_size / first * means / (tl.sqrt(squares / second) + EPSILON)
    weights = tl.load(table + cells, inside, 0.0) * (1 - step_size * decay) - change
    # Where a tile has fewer cells than threads, several hold the same cell: all must read before one writes.
    tl.debug_barrier()
    tl.store(mean + cells, means, inside)
    tl.store(square + cells, squares, inside)
    tl.store(table + cells, weights, inside)
