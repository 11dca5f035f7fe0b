"""A dropout mask from a keyed hash of each element's place, so that threads need no state."""

import torch
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Part, kernel, parts_for, share
from fastkge_kernels.common.cpu.pointers import Pointer, cut
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import lane_numbers, to_floats, where
from fastkge_kernels.ops.dropout.problem import Problem


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    return [empty(*problem.shape, dtype=torch.bool)]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    count = outputs[0].numel()
    _draw[parts_for(count // LANES, LANES // 4)](outputs[0], count, problem.seed, problem.dropped_levels)


@kernel
def _draw(part: Part, keep: Pointer, count: int, seed: Pointer, dropped_levels: int) -> None:
    """A part owns a run of vectors. The multipliers are those of MurmurHash3's last step."""
    key = seed[0]
    for vector in share(part, -(-count // LANES)):
        first = vector * LANES
        x = (lane_numbers() + first) * 0x9E3779B1 + key
        x = (x ^ (x >> 16)) * 0x85EBCA6B + ((key >> 32) + (first >> 32))
        x = (x ^ (x >> 13)) * 0xC2B2AE35
        keep[cut(first, count - first)] = where(to_floats(x >> 16) >= dropped_levels, 1.0, 0.0)
