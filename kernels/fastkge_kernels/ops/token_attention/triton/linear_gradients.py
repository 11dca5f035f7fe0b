"""The gradients of all matrices and their biases, as one grouped product."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.common.triton.tiles import dot
from fastkge_kernels.ops.token_attention.triton.activations import Activations
from fastkge_kernels.ops.token_attention.triton.backward_pass import Gradients
from fastkge_kernels.ops.token_attention.triton.plan import Plan
from fastkge_kernels.ops.token_attention.triton.tiles import load_tile, store_tile
from fastkge_kernels.ops.token_attention.weights import linear_shapes

TILE = tl.constexpr(64)
FEWEST_ROWS = 256  # of a split: with fewer, its partial sums outweigh what it reads


def linear_gradients(saved: Activations, gradients: Gradients, plan: Plan) -> Tensor:
    """The gradients of the weights from `qkv_weight` on, flattened and joined."""
    shapes = linear_shapes(plan.width, plan.hidden, plan.layers)
    device, rows = saved.qkv.device, saved.qkv.shape[1]
    if plan.layers == 0:
        return torch.empty(0, dtype=torch.float32, device=device)
    tiles = sum(triton.cdiv(m, TILE.value) * triton.cdiv(n, TILE.value) for _, m, n in shapes[::2])
    wanted = triton.cdiv(2 * device_limits(device).multiprocessors, tiles * plan.layers)
    splits = max(1, min(wanted, triton.cdiv(rows, FEWEST_ROWS)))

    sizes = [math.prod(shape) for shape in shapes]
    partial = torch.empty((splits, sum(sizes)), dtype=torch.float32, device=device)
    launch(
        token_attention_linear_gradients,
        (tiles, plan.layers, splits),
        device,
        (saved.qkv_input, saved.out_input, saved.up_input, saved.down_input),
        (gradients.qkv, gradients.out, gradients.up, gradients.down),
        partial.split(sizes, dim=1),
        partial.stride(0),
        rows,
        plan.width,
        plan.hidden,
        plan.bf16,
    )
    return partial.sum(0) if splits > 1 else partial[0]


@triton.jit(do_not_specialize=["rows"])
def token_attention_linear_gradients(
    inputs, d_outputs, sums, split_stride, rows, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BF16: tl.constexpr
):
    """One program owns one tile (axis 0) of one layer (axis 1), over one split of the rows (axis 2)."""
    tile = tl.program_id(0)
    split = tl.program_id(2).to(tl.int64) * split_stride
    tile = _matrix(
        tile, inputs[0], d_outputs[0], sums[0] + split, sums[1] + split, rows, WIDTH, 3 * WIDTH, BF16
    )
    tile = _matrix(tile, inputs[1], d_outputs[1], sums[2] + split, sums[3] + split, rows, WIDTH, WIDTH, BF16)
    tile = _matrix(tile, inputs[2], d_outputs[2], sums[4] + split, sums[5] + split, rows, WIDTH, HIDDEN, BF16)
    _matrix(tile, inputs[3], d_outputs[3], sums[6] + split, sums[7] + split, rows, HIDDEN, WIDTH, BF16)


@triton.jit
def _matrix(
    tile, x, d_y, d_weight, d_bias, rows, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BF16: tl.constexpr
):
    """Work out `tile` if this matrix has it. Returns its number counted from the next matrix's first."""
    ACROSS: tl.constexpr = (INPUTS + TILE - 1) // TILE
    TILES: tl.constexpr = (OUTPUTS + TILE - 1) // TILE * ACROSS
    DEPTH: tl.constexpr = 64 if BF16 else 32
    if (tile >= 0) & (tile < TILES):
        layer = tl.program_id(1).to(tl.int64)
        first_output, first_input = tile // ACROSS * TILE, tile % ACROSS * TILE
        weight_sum = tl.zeros((TILE, TILE), tl.float32)
        # A product with ones sums the bias without bringing d_y into registers.
        bias_sum = tl.zeros((TILE, 16), tl.float32)
        for row in range(tl.program_id(2) * DEPTH, rows, tl.num_programs(2) * DEPTH):
            at = layer * rows + row
            left = tl.trans(load_tile(d_y, at, rows - row, first_output, OUTPUTS, DEPTH, TILE))
            right = load_tile(x, at, rows - row, first_input, INPUTS, DEPTH, TILE)
            weight_sum = dot(left, right, weight_sum, BF16)
            bias_sum = dot(left, tl.full((DEPTH, 16), 1, tl.float32), bias_sum, BF16)
        at, count = layer * OUTPUTS + first_output, OUTPUTS - first_output
        store_tile(d_weight, at, count, first_input, INPUTS, weight_sum)
        if first_input == 0:
            store_tile(d_bias, at, count, 0, 1, bias_sum)
    return tile - TILES
