"""The token norms and all layers in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import launch
from fastkge_kernels.ops.token_attention.triton.activations import Activations
from fastkge_kernels.ops.token_attention.triton.attention import attend
from fastkge_kernels.ops.token_attention.triton.plan import Plan
from fastkge_kernels.ops.token_attention.triton.tiles import (
    drop,
    load_by_side,
    load_embeddings,
    load_vector,
    own_rows,
    product,
    standardize,
    store_tile,
)
from fastkge_kernels.ops.token_attention.weights import AttentionWeights


def run_forward(
    entity: Tensor,
    relation: Tensor,
    weights: AttentionWeights,
    keep: Tensor | None,
    scale: float,
    activations: Activations,
    output: Tensor,
    training: bool,
    plan: Plan,
) -> None:
    """Fill `activations` and `output`. All tensors are contiguous."""
    batch = len(entity)
    arguments = entity, relation, weights, keep, scale, activations, output, batch, training, plan
    grid = (triton.cdiv(batch, plan.samples),)
    launch(
        token_attention_forward, grid, entity.device, *arguments, num_warps=plan.warps, num_stages=plan.stages
    )


@triton.jit(do_not_specialize=["batch"])
def token_attention_forward(
    entity, relation, weights, keep, scale, saved, output, batch, TRAINING: tl.constexpr, P: tl.constexpr
):
    """One program takes `P.samples` whole samples through every layer.

    The residual stream `x` stays in registers. Each stage stores its result, and after a barrier the next
    reads it back in tiles of its own shape, so no width needs a whole matrix at once.
    """
    first, count, total = own_rows(batch, P)
    x, _ = standardize(load_embeddings(entity, relation, first, count, P), P)
    x = x * load_by_side(weights.token_norm_weight, P) + load_by_side(weights.token_norm_bias, P)

    # Pipelining this loop would read rows before they are stored, and hoisting addresses out of it
    # would fill the registers.
    for index in tl.range(P.layers, num_stages=1, disable_licm=True):
        layer = tl.cast(index, tl.int64)
        at = first + layer * total if TRAINING else first
        block_at = first + 2 * layer * total  # in buffers with two blocks a layer

        _norm(x, weights, 2 * layer, saved.qkv_input, at, count, P)
        if TRAINING:
            store_tile(saved.norm_input, block_at, count, 0, P.width, x)
        tl.debug_barrier()
        for column in range(0, 3 * P.width, P.columns):
            qkv = _linear(
                saved.qkv_input,
                at,
                count,
                weights.qkv_weight,
                weights.qkv_bias,
                layer,
                column,
                P.width,
                3 * P.width,
                P.columns,
                P,
            )
            store_tile(saved.qkv, at, count, column, 3 * P.width, qkv)
        tl.debug_barrier()
        attend(saved.qkv + at * (3 * P.width), saved.out_input + at * P.width, count, P)
        tl.debug_barrier()
        out = _linear(
            saved.out_input,
            at,
            count,
            weights.out_weight,
            weights.out_bias,
            layer,
            0,
            P.width,
            P.width,
            P.padded_width,
            P,
        )
        x += drop(out, keep, scale, block_at, count, P)

        _norm(x, weights, 2 * layer + 1, saved.up_input, at, count, P)
        if TRAINING:
            store_tile(saved.norm_input, block_at + total, count, 0, P.width, x)
        tl.debug_barrier()
        for column in range(0, P.hidden, P.columns):
            up = _linear(
                saved.up_input,
                at,
                count,
                weights.up_weight,
                weights.up_bias,
                layer,
                column,
                P.width,
                P.hidden,
                P.columns,
                P,
            )
            normal_cdf = 0.5 + 0.5 * tl.erf(up * 0.7071067811865476)
            store_tile(saved.down_input, at, count, column, P.hidden, up * normal_cdf)
            if TRAINING:
                normal_density = 0.3989422804014327 * tl.exp(-0.5 * up * up)
                store_tile(saved.gelu_slope, at, count, column, P.hidden, normal_cdf + up * normal_density)
        tl.debug_barrier()
        down = _linear(
            saved.down_input,
            at,
            count,
            weights.down_weight,
            weights.down_bias,
            layer,
            0,
            P.hidden,
            P.width,
            P.padded_width,
            P,
        )
        x += drop(down, keep, scale, block_at + total, count, P)

    store_tile(output, first, count, 0, P.width, x)


@triton.jit
def _norm(x, weights, block, target, at, count, P: tl.constexpr):
    standard, _ = standardize(x, P)
    gain = load_vector(weights.norm_weight, block, 0, P.width, P.padded_width)
    bias = load_vector(weights.norm_bias, block, 0, P.width, P.padded_width)
    store_tile(target, at, count, 0, P.width, standard * gain + bias)


@triton.jit
def _linear(
    source,
    at,
    count,
    matrices,
    biases,
    layer,
    column,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    N: tl.constexpr,
    P: tl.constexpr,
):
    bias = load_vector(biases, layer, column, OUTPUTS, N)
    return product(source, at, count, matrices, layer, column, INPUTS, OUTPUTS, N, True, P) + bias
