"""How a batch is cut into programs and tiles."""

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from fastkge_kernels.common.triton.launch import device_limits


class Plan(NamedTuple):
    """What the kernels are compiled for. A row is one token of one sample."""

    tokens: int  # a side, so a sample has twice as many rows
    heads: int
    width: int
    hidden: int
    layers: int
    bf16: bool
    warps: int
    stages: int  # of the products' pipelines
    samples: int  # that one program owns
    rows: int  # of the tile that holds them
    padded_width: int
    columns: int  # that one step of a product's outer loop yields
    weight_tile: int  # most elements of a matrix that one step of its inner loop reads
    group_samples: int  # a group is the whole samples that share one tile of attention scores
    group_rows: int
    stacked_heads: int  # (group, head) pairs worked on at once, one a warp
    head_columns: int  # of a head, read at once


def make_plan(batch: int, tokens: int, heads: int, up_weight: torch.Tensor) -> Plan:
    """`up_weight`, rounded for products, gives the sizes, the precision and the device."""
    layers, hidden, width = up_weight.shape
    bf16 = up_weight.dtype == torch.bfloat16
    limits = device_limits(up_weight.device)
    padded_width = _tile_side(width)
    group_rows = _tile_side(2 * tokens)
    group_samples = group_rows // (2 * tokens)

    # Every program reads every weight, so tiles grow once there are programs for all multiprocessors,
    # for as long as the residual stream fits the registers.
    residual_elements = (8192 if limits.capability >= 90 else 4096) if bf16 else 2048
    rows = group_rows
    while (
        rows < 64
        and 2 * rows * padded_width <= residual_elements
        and cdiv(batch, 2 * rows // group_rows * group_samples) >= limits.multiprocessors
    ):
        rows *= 2
    groups = rows // group_rows

    # Four warps share a 64-row tile without splitting a row, and leave registers for a second program.
    warps = 4 if padded_width <= (64 if rows == 64 else 32) else 8
    return Plan(
        tokens=tokens,
        heads=heads,
        width=width,
        hidden=hidden,
        layers=layers,
        bf16=bf16,
        warps=warps,
        stages=3 if bf16 or padded_width < 512 else 2,
        samples=groups * group_samples,
        rows=rows,
        padded_width=padded_width,
        columns=128 if bf16 and padded_width >= 32 and rows < (64 if limits.capability >= 90 else 32) else 64,
        weight_tile=8192 if bf16 else 2048,
        group_samples=group_samples,
        group_rows=group_rows,
        stacked_heads=min(warps, next_power_of_2(groups * heads)),
        head_columns=min(_tile_side(width // heads), 64 if bf16 and group_rows == 16 else 16),
    )


def _tile_side(size: int) -> int:
    return max(16, next_power_of_2(size))
