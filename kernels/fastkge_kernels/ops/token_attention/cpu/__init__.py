"""`token_attention` on a CPU, in float32 at every precision.

A thread takes a block of samples, one in each lane, through all layers in its own cache.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import (
    Part,
    Scratch,
    floats,
    helper,
    inlined,
    kernel,
    optional,
    padded,
    parts_for,
    share,
    sums_for,
)
from fastkge_kernels.common.cpu.layouts import clear, to_lanes, transpose
from fastkge_kernels.common.cpu.maths import gelu_and_slope
from fastkge_kernels.common.cpu.pointers import Pointer, whole
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.token_attention.cpu.layers import (
    Affine,
    Heads,
    Linear,
    attend,
    attend_gradient,
    linear,
    linear_gradient,
    norm_gradient,
    rescale,
    standardise,
)
from fastkge_kernels.ops.token_attention.problem import Problem
from fastkge_kernels.ops.token_attention.weights import AttentionWeights


class _Stack(NamedTuple):
    """All layers' weights, or the sums of their gradients."""

    token_norm: Affine
    norm: Affine
    qkv: Affine
    out: Affine
    up: Affine
    down: Affine


class _Places(NamedTuple):
    """Where a layer keeps what the backward pass needs. Its first norm's standardised input comes first."""

    qkv: int
    shares: int
    context: int
    second_norm: int
    up: int
    size: int


class _Plan(NamedTuple):
    heads: Heads
    batch: int
    layers: int
    hidden: int
    places: _Places
    keep: Pointer
    keep_scale: float


def _plan(problem: Problem) -> _Plan:
    layers, hidden, width = map(int, AttentionWeights(*problem.weights).up_weight.shape)
    tokens, heads = 2 * int(problem.tokens), int(problem.heads)
    sizes = width + 1, 3 * width, heads * tokens, width, width + 1, hidden
    places = _Places(*accumulate(size * tokens * LANES for size in sizes))
    shape = Heads(tokens, width, heads)
    return _Plan(shape, problem.entity.shape[0], layers, hidden, places, problem.keep, problem.keep_scale)


def _launching(problem: Problem) -> tuple[_Plan, _Stack, int]:
    plan = _plan(problem)._replace(keep=optional(problem.keep, torch.bool))
    parts = parts_for(padded(plan.batch) // LANES, plan.places.qkv + plan.layers * plan.places.size)
    return plan, _stack([floats(weight) for weight in problem.weights]), parts


def _stack(fields: list[Any]) -> _Stack:
    return _Stack(*map(Affine, fields[::2], fields[1::2]))


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The output, and for each block the standardised tokens and each layer's `_Places`."""
    plan = _plan(problem)
    size = plan.places.qkv + plan.layers * plan.places.size
    saved = empty(padded(plan.batch) // LANES if saving else 0, size)
    return [empty(plan.batch, plan.heads.tokens, plan.heads.width), saved]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    plan, weights, parts = _launching(problem)
    size, hidden = (plan.heads.tokens * LANES * each for each in (plan.heads.width, plan.hidden))
    room = [Scratch(each) for each in (0 if saving else plan.places.size, size, size, max(size, hidden))]
    _forward[parts](*outputs, floats(problem.entity), floats(problem.relation), weights, plan, *room)


def _sum_shape(name: str, weight: Tensor) -> tuple[int, ...]:
    """The rows of a matrix's gradient are padded to whole vectors."""
    is_matrix = name.endswith("weight") and "norm" not in name
    return *weight.shape[:-1], padded(weight.shape[-1]) if is_matrix else weight.shape[-1]


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    plan, weights, parts = _launching(problem)
    (tokens, width, _), hidden = plan.heads, plan.hidden
    shapes = list(map(_sum_shape, AttentionWeights._fields, problem.weights))
    firsts = [0, *accumulate(map(math.prod, shapes))]
    sums, sides = sums_for(parts, firsts[-1]), [empty(*problem.entity.shape) for _ in range(2)]
    widest = max(3 * width, hidden)
    room = [
        Scratch(each * tokens * LANES) for each in (width, width, widest, widest, padded(widest + tokens))
    ]
    _backward[parts](
        *sides, sums, _stack(firsts[:-1]), firsts[-1], floats(grads[0]), saved[0], weights, plan, *room
    )
    flat = torch.sum(sums.rows, 0, out=empty(sums.rows.shape[1]))
    found = []
    for piece, shape, weight in zip(
        flat[: firsts[-1]].split(list(map(math.prod, shapes))), shapes, problem.weights, strict=True
    ):
        found.append(
            piece.view(shape) if shape == weight.shape else piece.view(shape)[..., : weight.shape[-1]]
        )
    return [*sides, *found]


@inlined
def _at(stacked: Affine, index: int, outputs: int, inputs: int) -> Affine:
    return Affine(stacked.weight + index * outputs * inputs, stacked.bias + index * outputs)


@helper
def _linears(weights: _Stack, layer: int, width: int, hidden: int, step: int) -> tuple[Linear, ...]:
    """A layer's four, whose rows are padded to a multiple of `step`."""
    narrow, wide = -(-width // step) * step, -(-hidden // step) * step
    return (
        Linear(_at(weights.qkv, layer, 3 * width, narrow), 3 * width, width),
        Linear(_at(weights.out, layer, width, narrow), width, width),
        Linear(_at(weights.up, layer, hidden, narrow), hidden, width),
        Linear(_at(weights.down, layer, width, wide), width, hidden),
    )


@inlined
def _within(sums: Pointer, places: Affine) -> Affine:
    return Affine(sums + places.weight, sums + places.bias)


@helper
def _drop(out: Pointer, x: Pointer, mask: Pointer, plan: _Plan, index: int, first: int, add: bool) -> None:
    """Store or add `x` after the `index`th dropout of the block from sample `first` on."""
    count = plan.heads.tokens * plan.heads.width
    if plan.keep:
        keep = plan.keep + (index * plan.batch + first) * count
        to_lanes(mask, keep, count, min(LANES, plan.batch - first), count)
    for place in range(0, count * LANES, LANES):
        at = whole(place)
        kept = x[at] * mask[at] * plan.keep_scale if plan.keep else x[at]
        out[at] = out[at] + kept if add else kept


@kernel
def _forward(
    part: Part, out: Pointer, saved: Pointer, entity: Pointer, relation: Pointer, weights: _Stack,
    plan: _Plan, unsaved: Pointer, x: Pointer, y: Pointer, z: Pointer,
) -> None:  # fmt: skip
    """A part owns a run of blocks. `x` is the residual stream, and `y` and `z` hold what is on its way."""
    (tokens, width, _), hidden, places = plan.heads, plan.hidden, plan.places
    dim = tokens * width // 2
    for block in share(part, -(-plan.batch // LANES)):
        first, samples = block * LANES, min(LANES, plan.batch - block * LANES)
        kept = saved + block * (places.qkv + plan.layers * places.size) if saved else unsaved
        to_lanes(y, entity + first * dim, dim, samples, dim)
        to_lanes(y + dim * LANES, relation + first * dim, dim, samples, dim)
        standardise(kept, y, tokens, width)
        for side in range(2):
            half = side * dim * LANES
            rescale(x + half, kept + half, _at(weights.token_norm, side, width, 1), tokens // 2, width)
        for layer in range(plan.layers):
            own = kept + (places.qkv + layer * places.size) if saved else unsaved
            qkv, merge, up, down = _linears(weights, layer, width, hidden, 1)
            standardise(own, x, tokens, width)
            rescale(y, own, _at(weights.norm, 2 * layer, width, 1), tokens, width)
            linear(own + places.qkv, y, qkv, tokens)
            attend(own + places.context, own + places.shares, own + places.qkv, plan.heads)
            linear(y, own + places.context, merge, tokens)
            _drop(x, y, z, plan, 2 * layer, first, True)

            standardise(own + places.second_norm, x, tokens, width)
            rescale(y, own + places.second_norm, _at(weights.norm, 2 * layer + 1, width, 1), tokens, width)
            linear(own + places.up, y, up, tokens)
            for at in range(0, tokens * hidden * LANES, LANES):
                z[whole(at)] = gelu_and_slope(own[whole(places.up + at)])[0]
            linear(y, z, down, tokens)
            _drop(x, y, z, plan, 2 * layer + 1, first, True)
        transpose(out + first * 2 * dim, 2 * dim, x, LANES, 2 * dim, samples)


@kernel
def _backward(
    part: Part, d_entity: Pointer, d_relation: Pointer, sums: Pointer, firsts: _Stack, sum_count: int,
    grad: Pointer, saved: Pointer, weights: _Stack, plan: _Plan,
    d_x: Pointer, y: Pointer, z: Pointer, w: Pointer, spare: Pointer,
) -> None:  # fmt: skip
    """A part owns a run of blocks, and its own sums of the weights' gradients, which begin at `firsts`.

    `d_x` is the residual stream's gradient, and `y`, `z` and `w` hold what is on its way.
    """
    (tokens, width, _), hidden, places = plan.heads, plan.hidden, plan.places
    dim, size = tokens * width // 2, tokens * width * LANES
    clear(sums, -(-sum_count // LANES))
    for block in share(part, -(-plan.batch // LANES)):
        first, samples = block * LANES, min(LANES, plan.batch - block * LANES)
        kept = saved + block * (places.qkv + plan.layers * places.size)
        to_lanes(d_x, grad + first * 2 * dim, 2 * dim, samples, 2 * dim)
        for index in range(2 * plan.layers - 1, -1, -1):
            layer, norm = index // 2, _at(weights.norm, index, width, 1)
            own = kept + (places.qkv + layer * places.size)
            qkv, merge, up, down = _linears(weights, layer, width, hidden, 1)
            d_qkv, d_merge, d_up, d_down = _linears(firsts, layer, width, hidden, LANES)
            _drop(y, d_x, z, plan, index, first, False)
            if index % 2:  # the feed-forward block
                for at in range(0, tokens * hidden * LANES, LANES):
                    z[whole(at)], w[whole(at)] = gelu_and_slope(own[whole(places.up + at)])
                linear_gradient(z, _within(sums, d_down.affine), y, z, down, spare, tokens)
                for at in range(0, tokens * hidden * LANES, LANES):
                    z[whole(at)] *= w[whole(at)]
                standard, opening, d_opening = own + places.second_norm, up, d_up
            else:
                linear_gradient(
                    w, _within(sums, d_merge.affine), y, own + places.context, merge, spare, tokens
                )
                attend_gradient(z, w, own + places.shares, own + places.qkv, spare, plan.heads)
                standard, opening, d_opening = own, qkv, d_qkv
            rescale(y, standard, norm, tokens, width)
            linear_gradient(y, _within(sums, d_opening.affine), z, y, opening, spare, tokens)
            d_norm = _within(sums, _at(firsts.norm, index, width, 1))
            norm_gradient(d_x, d_norm, y, standard, standard + size, norm.weight, tokens, width)
        clear(y, 2 * dim)
        for side in range(2):
            half, gain = side * dim * LANES, weights.token_norm.weight + side * width
            d_norm = _within(sums, _at(firsts.token_norm, side, width, 1))
            shrinks = kept + (size + side * tokens // 2 * LANES)
            norm_gradient(y + half, d_norm, d_x + half, kept + half, shrinks, gain, tokens // 2, width)
            transpose((d_relation if side else d_entity) + first * dim, dim, y + half, LANES, dim, samples)
