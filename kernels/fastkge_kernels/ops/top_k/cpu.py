"""`top_k` on a CPU. Each part keeps a heap of every query's best keys, with the least on top."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Own, Part, helper, kernel, optional, parts_for, share
from fastkge_kernels.common.cpu.pointers import Pointer, whole
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import bitmask, lowest_bit
from fastkge_kernels.ops.top_k.problem import Problem, allocate
from fastkge_kernels.scoring.cpu.scan import Scan, bracket, scan_of, settle

__all__ = ["allocate", "forward"]

_INT32_MAX = (1 << 31) - 1
_EMPTY = -0x7F800000 << 32  # the key of −inf


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    (scan, parts), k, batch = scan_of(problem, -math.inf), problem.k, len(problem.vectors)
    heaps = empty(parts, batch, k, dtype=torch.int64)
    _select[parts](Own(heaps), optional(problem.best, torch.int64), k, scan)
    _merge[parts_for(batch, LANES * parts * k)](*outputs, heaps, parts, batch, k)


@helper
def _key(score: Any, entity: int) -> Any:
    bits = np.int64(np.float32(score).view(np.int32))
    ordered = _INT32_MAX if math.isnan(score) else -(bits & _INT32_MAX) if bits < 0 else bits  # −0 and 0 tie
    return (ordered << 32) | (entity ^ _INT32_MAX)


@helper
def _score(key: int) -> Any:
    magnitude = np.int32(abs(key >> 32)).view(np.float32)
    return -magnitude if key < 0 else magnitude


@helper
def _replace_least(heap: Pointer, size: int, key: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        left = 2 * place + 1
        child = left + 1 if left + 1 < size and heap[left + 1] < heap[left] else left
        if heap[child] >= key:
            break
        heap[place], place = heap[child], child
    heap[place] = key


@kernel
def _select(part: Part, heaps: Pointer, best: Pointer, k: int, scan: Scan) -> None:
    """A part owns a run of entities. The first part starts from `best`, and the others from its least key."""
    mine, low, high = share(part, scan.table.size), scan.room.low, scan.room.high
    for query in range(scan.asked.batch):
        for place in range(k):
            heaps[query * k + place] = (
                best[(query + 1) * k - 1 - (0 if part.number else place)] if best else _EMPTY
            )
    for start in range(mine.start, mine.stop, scan.block):
        count = min(scan.block, mine.stop - start)
        for query in range(scan.asked.batch):
            bracket(scan, query, start, count)
            heap = heaps + query * k
            least = _score(heap[0])
            for first in range(0, count, LANES):
                # Entities come in order, so one that only ties the least has lost.
                mask = 0 if math.isnan(least) else bitmask(~(high[whole(first)] <= least))
                if mask:
                    settle(scan, query, start, first, mask)
                while mask:
                    row, mask = first + lowest_bit(mask), mask & (mask - 1)
                    if not (low[row] <= least or math.isnan(least)):
                        _replace_least(heap, k, _key(low[row], scan.first + start + row))
                        least = _score(heap[0])


@kernel
def _merge(
    part: Part, scores: Pointer, out: Pointer, heaps: Pointer, heap_count: int, batch: int, k: int
) -> None:
    """A part owns a run of queries. It sorts their keys, and unpacks them if there is a place for scores."""
    for query in share(part, batch):
        heap = heaps + query * k
        for other in range(1, heap_count):
            for place in range(k):
                key = heap[other * batch * k + place]
                if key > heap[0]:
                    _replace_least(heap, k, key)
        for size in range(k - 1, -1, -1):
            key = out[query * k + size] = heap[0]
            _replace_least(heap, size, heap[size])
            if scores:
                scores[query * k + size] = _score(key)
                out[query * k + size] = ~key & _INT32_MAX if key >> 32 > _EMPTY >> 32 else -1
