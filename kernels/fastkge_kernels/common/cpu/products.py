"""Large plain matrix products: the one place that chooses who multiplies."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common import private
from fastkge_kernels.common.backends import Precision
from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Part, Scratch, kernel, padded, parts_for, share
from fastkge_kernels.common.cpu.panels import (
    MOST_LINES,
    RUN,
    RUN_SIZE,
    Lines,
    lines_of,
    multiply_panels,
    pack,
    packed,
    panel_size,
)
from fastkge_kernels.common.cpu.pointers import Pointer
from fastkge_kernels.common.cpu.target import LANES

_HELD = 1 << 16  # numbers of the longer operand that a thread packs at once; they stay in its L2 cache
_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def multiply(
    left: Tensor, right: Tensor, precision: Precision, out: Tensor | None = None, add: bool = False
) -> Tensor:
    """`left @ right` for operands of `product_dtype(precision)`, in theirs, or stored or added in `out`."""
    if precision == "fp32" and _ONEDNN and left.numel() and right.numel():
        found = private.onednn_product(left, right if right.T.is_contiguous() else right.contiguous())
    else:
        direct = out is not None and out.dtype == left.dtype
        found = out if out is not None and direct else empty(len(left), right.shape[1], dtype=left.dtype)
        if precision == "int16" and left.numel() and right.numel():
            _multiply_rounded(left, right, found, add and direct)
        else:  # PyTorch sends bf16 to oneDNN
            torch.addmm(found, left, right, beta=int(add and direct), out=found)
    if out is None or found is out:
        return found
    return out.add_(found) if add else out.copy_(found)


class _Blocking(NamedTuple):
    lines: int
    depth: int
    size: int  # of a panel of that depth


@kernel
def _multiply(
    part: Part, out: Pointer, step: int, add: int, longer: Lines, is_left: int,
    shorter: Pointer, count: int, size: int, held: Pointer, block: _Blocking,
) -> None:  # fmt: skip
    """A part owns a run of the longer operand's lines, and packs them a block at a time."""
    mine = share(part, -(-longer.size // LANES))
    end = min(mine.stop * LANES, longer.size)
    for first in range(mine.start * LANES, end, block.lines):
        lines = min(block.lines, end - first)
        for start in range(0, longer.depth, block.depth):
            depth = min(block.depth, longer.depth - start)
            pack(held, block.size, longer, first, lines, start, depth)
            for i in range(0, count, LANES):
                other = shorter + (i // LANES * size + start // RUN * RUN_SIZE)
                for j in range(0, lines, LANES):
                    own = held + j // LANES * block.size
                    top, side, left, right = (
                        (first + j, i, own, other) if is_left else (i, first + j, other, own)
                    )
                    rows, columns = (lines - j, count - i) if is_left else (count - i, lines - j)
                    multiply_panels(
                        out + (top * step + side), step, rows, columns, left, right, depth, add + start > 0
                    )


def _multiply_rounded(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """Store or add `left @ right` in `out`, whose rows are contiguous. All are float32, and none is empty."""
    is_left = len(left) > right.shape[1]
    longer, shorter = (lines_of(each) for each in ((left, right.T) if is_left else (right.T, left)))
    panels = packed(shorter)
    depth = min(longer.depth, 1024 if longer.depth_step == 1 else 512)
    block = _Blocking(min(MOST_LINES, _HELD // depth // LANES * LANES), depth, panel_size(depth))
    parts = parts_for(padded(longer.size) // LANES, longer.depth * max(LANES, shorter.size))
    held = Scratch(block.lines // LANES * block.size)
    _multiply[parts](
        out, out.stride(0), add, longer, is_left, panels, shorter.size, panels.shape[1], held, block
    )
