"""The gradients of the embeddings, of the norms and of every linear map's output, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import launch
from fastkge_kernels.common.triton.tiles import to_storage
from fastkge_kernels.ops.token_attention.triton.activations import Activations
from fastkge_kernels.ops.token_attention.triton.attention import attend_backward
from fastkge_kernels.ops.token_attention.triton.plan import Plan
from fastkge_kernels.ops.token_attention.triton.tiles import (
    drop,
    is_entity,
    load_by_side,
    load_embeddings,
    load_tile,
    load_tokens,
    load_vector,
    locate_embeddings,
    own_rows,
    product,
    standardize,
    store_tile,
)
from fastkge_kernels.ops.token_attention.weights import AttentionWeights


class Gradients(NamedTuple):
    """What the backward kernel writes."""

    entity: Tensor
    relation: Tensor
    norms: Tensor  # [programs, (weight, bias), token norms and then the layers' norms, width]
    context: Tensor  # [rows, width], reused by every layer
    # Of each linear map's output, [layers, rows, outputs]:
    qkv: Tensor
    out: Tensor
    up: Tensor
    down: Tensor


def run_backward(
    d_output: Tensor,
    entity: Tensor,
    relation: Tensor,
    weights: AttentionWeights,
    keep: Tensor | None,
    scale: float,
    saved: Activations,
    plan: Plan,
) -> Gradients:
    """All tensors are contiguous."""
    batch = len(entity)
    programs = triton.cdiv(batch, plan.samples)
    gradients = Gradients(
        entity=torch.empty_like(entity),
        relation=torch.empty_like(relation),
        norms=entity.new_empty((programs, 2, 2 + 2 * plan.layers, plan.width), dtype=torch.float32),
        context=saved.qkv.new_empty(saved.out_input.shape[1:]),
        qkv=torch.empty_like(saved.qkv),
        out=torch.empty_like(saved.out_input),
        up=torch.empty_like(saved.down_input),
        down=torch.empty_like(saved.out_input),
    )
    arguments = d_output, entity, relation, weights, keep, scale, saved, gradients, batch, plan
    launch(
        token_attention_backward,
        (programs,),
        entity.device,
        *arguments,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
    return gradients


@triton.jit(do_not_specialize=["batch"])
def token_attention_backward(
    d_output, entity, relation, weights, keep, scale, saved, d, batch, P: tl.constexpr
):
    """One program takes `P.samples` whole samples back through every layer, staged as in forward."""
    first, count, total = own_rows(batch, P)
    d_x = load_tokens(d_output, first, count, P).to(tl.float32)

    for index in tl.range(P.layers, num_stages=1, disable_licm=True):
        layer = tl.cast(P.layers - 1 - index, tl.int64)
        at = first + layer * total
        block_at = first + 2 * layer * total  # in buffers with two blocks a layer

        store_tile(d.down, at, count, 0, P.width, drop(d_x, keep, scale, block_at + total, count, P))
        tl.debug_barrier()
        for column in range(0, P.hidden, P.columns):
            slope = load_tile(saved.gelu_slope, at, count, column, P.hidden, P.rows, P.columns)
            d_gelu = product(
                d.down, at, count, weights.down_weight, layer, column, P.width, P.hidden, P.columns, False, P
            )
            store_tile(d.up, at, count, column, P.hidden, d_gelu * slope.to(tl.float32))
        tl.debug_barrier()
        d_normed = product(
            d.up, at, count, weights.up_weight, layer, 0, P.hidden, P.width, P.padded_width, False, P
        )
        x = load_tokens(saved.norm_input, block_at + total, count, P)
        d_x += _norm_backward(d_normed, x, weights, d, 2 * layer + 1, P)

        store_tile(d.out, at, count, 0, P.width, drop(d_x, keep, scale, block_at, count, P))
        tl.debug_barrier()
        d_context = product(
            d.out, at, count, weights.out_weight, layer, 0, P.width, P.width, P.padded_width, False, P
        )
        store_tile(d.context, first, count, 0, P.width, d_context)
        tl.debug_barrier()
        qkv_at = at * (3 * P.width)
        attend_backward(saved.qkv + qkv_at, d.context + first * P.width, d.qkv + qkv_at, count, P)
        tl.debug_barrier()
        d_normed = product(
            d.qkv, at, count, weights.qkv_weight, layer, 0, 3 * P.width, P.width, P.padded_width, False, P
        )
        x = load_tokens(saved.norm_input, block_at, count, P)
        d_x += _norm_backward(d_normed, x, weights, d, 2 * layer, P)

    standard, inverse_deviation = standardize(load_embeddings(entity, relation, first, count, P), P)
    _store_norm_sums(d.norms, 0, tl.where(is_entity(P), d_x, 0), standard, P)
    _store_norm_sums(d.norms, 1, tl.where(is_entity(P), 0, d_x), standard, P)
    d_x = _standardize_backward(
        d_x * load_by_side(weights.token_norm_weight, P), standard, inverse_deviation, P
    )
    offsets, in_entity, in_relation = locate_embeddings(first, count, P)
    tl.store(d.entity + offsets, to_storage(d_x, d.entity), in_entity)
    tl.store(d.relation + offsets, to_storage(d_x, d.relation), in_relation)


@triton.jit
def _norm_backward(d_normed, x, weights, d, block, P: tl.constexpr):
    standard, inverse_deviation = standardize(x, P)
    _store_norm_sums(d.norms, 2 + block, d_normed, standard, P)
    gain = load_vector(weights.norm_weight, block, 0, P.width, P.padded_width)
    return _standardize_backward(d_normed * gain, standard, inverse_deviation, P)


@triton.jit
def _standardize_backward(d_standard, standard, inverse_deviation, P: tl.constexpr):
    """Padding columns come out non-zero: callers mask them, or multiply them by a zero gain."""
    mean = tl.sum(d_standard, 1, keep_dims=True) / P.width
    along = tl.sum(d_standard * standard, 1, keep_dims=True) / P.width
    return (d_standard - mean - standard * along) * inverse_deviation


@triton.jit
def _store_norm_sums(sums, norm, d_normed, standard, P: tl.constexpr):
    """This program's share of the gradients of one norm's weight and bias."""
    NORMS: tl.constexpr = 2 + 2 * P.layers
    row = tl.program_id(0).to(tl.int64) * (2 * NORMS) + norm
    store_tile(sums, row, 1, 0, P.width, tl.sum(d_normed * standard, 0, keep_dims=True))
    store_tile(sums, row + NORMS, 1, 0, P.width, tl.sum(d_normed, 0, keep_dims=True))
