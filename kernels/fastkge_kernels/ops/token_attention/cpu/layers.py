"""A transformer's pieces and their gradients, on [token][feature] vectors with a sample in each lane."""

import math
from typing import NamedTuple

from fastkge_kernels.common.cpu.launch import helper
from fastkge_kernels.common.cpu.layouts import to_lanes
from fastkge_kernels.common.cpu.maths import exp
from fastkge_kernels.common.cpu.pointers import Pointer, whole
from fastkge_kernels.common.cpu.small_products import Grid, multiply_lanewise, multiply_tall
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import full, maximum, sqrt, total
from fastkge_kernels.ops.token_attention.weights import NORM_EPSILON


class Affine(NamedTuple):
    """A layer's weight and bias, or the sums of their gradients."""

    weight: Pointer
    bias: Pointer


class Linear(NamedTuple):
    affine: Affine
    outputs: int
    inputs: int


class Heads(NamedTuple):
    tokens: int  # of both sides
    width: int
    heads: int


@helper
def standardise(out: Pointer, x: Pointer, tokens: int, width: int) -> None:
    """Each token less its mean and over its deviation, and after them all the inverse deviations."""
    size = width * LANES
    for token in range(tokens):
        features, standard = x + token * size, out + token * size
        sums = squares = full(0.0)
        for at in range(0, size, LANES):
            sums += features[whole(at)]
        mean = sums / width
        for at in range(0, size, LANES):
            centred = features[whole(at)] - mean
            squares += centred * centred
        shrink = 1.0 / sqrt(squares / width + NORM_EPSILON)
        out[whole(tokens * size + token * LANES)] = shrink
        for at in range(0, size, LANES):
            standard[whole(at)] = (features[whole(at)] - mean) * shrink


@helper
def rescale(out: Pointer, standard: Pointer, norm: Affine, tokens: int, width: int) -> None:
    for token in range(tokens):
        for feature in range(width):
            at = whole((token * width + feature) * LANES)
            out[at] = standard[at] * norm.weight[feature] + norm.bias[feature]


@helper
def norm_gradient(
    d_x: Pointer,
    sums: Affine,
    d_out: Pointer,
    standard: Pointer,
    shrinks: Pointer,
    gain: Pointer,
    tokens: int,
    width: int,
) -> None:
    """Add to `d_x` and to `sums`."""
    for feature in range(width):
        plain = weighted = full(0.0)
        for token in range(tokens):
            at = whole((token * width + feature) * LANES)
            plain += d_out[at]
            weighted += d_out[at] * standard[at]
        sums.bias[feature] += total(plain)
        sums.weight[feature] += total(weighted)
    for token in range(tokens):
        plain = weighted = full(0.0)
        for feature in range(width):
            at = whole((token * width + feature) * LANES)
            g = d_out[at] * gain[feature]
            plain += g
            weighted += g * standard[at]
        shift, tilt, shrink = plain / width, weighted / width, shrinks[whole(token * LANES)]
        for feature in range(width):
            at = whole((token * width + feature) * LANES)
            d_x[at] += (d_out[at] * gain[feature] - shift - standard[at] * tilt) * shrink


@helper
def linear(out: Pointer, x: Pointer, layer: Linear, tokens: int) -> None:
    (weight, bias), outputs, inputs = layer
    for token in range(tokens):
        for output in range(outputs):
            out[whole((token * outputs + output) * LANES)] = bias[output]
    left, right = Grid(weight, inputs, 1, 0), Grid(x, inputs * LANES, LANES, 0)
    multiply_tall(Grid(out, LANES, outputs * LANES, 0), left, right, outputs, tokens, inputs, 1, True)


@helper
def linear_gradient(
    d_x: Pointer, sums: Affine, d_out: Pointer, x: Pointer, layer: Linear, turned: Pointer, tokens: int
) -> None:
    """Add to `sums`, whose rows are whole vectors, and store `d_x`, which may be where the input `x` is."""
    (weight, _), outputs, inputs = layer
    vectors, square = -(-inputs // LANES), LANES * LANES
    for output in range(outputs):
        plain = full(0.0)
        for token in range(tokens):
            plain += d_out[whole((token * outputs + output) * LANES)]
        sums.bias[output] += total(plain)
    for vector in range(vectors):  # the weight's gradient sums over samples, so the inputs go into the lanes
        for token in range(tokens):
            source = x + (token * inputs + vector * LANES) * LANES
            to_lanes(
                turned + (vector * tokens + token) * square,
                source,
                LANES,
                min(LANES, inputs - vector * LANES),
                LANES,
            )
    left, right = Grid(d_out, LANES, 1, outputs * LANES), Grid(turned, tokens * square, LANES, square)
    multiply_tall(
        Grid(sums.weight, vectors * LANES, LANES, 0), left, right, outputs, vectors, LANES, tokens, True
    )
    left, right = Grid(weight, 1, inputs, 0), Grid(d_out, outputs * LANES, LANES, 0)
    multiply_tall(Grid(d_x, LANES, inputs * LANES, 0), left, right, inputs, tokens, outputs, 1, False)


@helper
def _compare(
    scores: Pointer, a: Pointer, a_step: int, b: Pointer, b_step: int, tokens: int, depth: int
) -> None:
    """`scores[i, j] = a[i] · b[j]`, for tokens that are their steps apart."""
    left, right = Grid(a, a_step, LANES, 0), Grid(b, b_step, LANES, 0)
    multiply_lanewise(Grid(scores, tokens * LANES, LANES, 0), left, right, tokens, tokens, depth, 1, False)


@helper
def _mix(out: Pointer, out_step: int, shares: Grid, x: Pointer, x_step: int, tokens: int, depth: int) -> None:
    """`out[i] = Σ shares[i, j] x[j]`"""
    multiply_lanewise(
        Grid(out, out_step, LANES, 0), shares, Grid(x, LANES, x_step, 0), tokens, depth, tokens, 1, False
    )


@helper
def attend(context: Pointer, shares: Pointer, qkv: Pointer, shape: Heads) -> None:
    """Also fills `shares`, the [head][token][token] probabilities."""
    tokens, size, depth = shape.tokens, shape.width * LANES, shape.width // shape.heads
    line, scale = tokens * LANES, 1 / math.sqrt(depth)
    for head in range(shape.heads):
        q, p = qkv + head * depth * LANES, shares + head * tokens * line
        _compare(p, q, 3 * size, q + size, 3 * size, tokens, depth)
        for i in range(0, tokens * line, line):
            peak, sums = p[whole(i)], full(0.0)
            for at in range(i, i + line, LANES):
                peak = maximum(peak, p[whole(at)])
            for at in range(i, i + line, LANES):
                p[whole(at)] = power = exp((p[whole(at)] - peak) * scale)
                sums += power
            shrink = 1.0 / sums
            for at in range(i, i + line, LANES):
                p[whole(at)] *= shrink
        _mix(
            context + head * depth * LANES,
            size,
            Grid(p, line, LANES, 0),
            q + 2 * size,
            3 * size,
            tokens,
            depth,
        )


@helper
def attend_gradient(
    d_qkv: Pointer, d_context: Pointer, shares: Pointer, qkv: Pointer, d_p: Pointer, shape: Heads
) -> None:
    tokens, size, depth = shape.tokens, shape.width * LANES, shape.width // shape.heads
    line, scale, step = tokens * LANES, 1 / math.sqrt(depth), 3 * size
    for head in range(shape.heads):
        first = head * depth * LANES
        q, d_q, d_c, p = qkv + first, d_qkv + first, d_context + first, shares + head * tokens * line
        _compare(d_p, d_c, size, q + 2 * size, step, tokens, depth)
        for i in range(0, tokens * line, line):
            expected = full(0.0)
            for at in range(i, i + line, LANES):
                expected += p[whole(at)] * d_p[whole(at)]
            for at in range(i, i + line, LANES):
                d_p[whole(at)] = (d_p[whole(at)] - expected) * p[whole(at)] * scale
        _mix(d_q, step, Grid(d_p, line, LANES, 0), q + size, step, tokens, depth)
        _mix(d_q + size, step, Grid(d_p, LANES, line, 0), q, step, tokens, depth)
        _mix(d_q + 2 * size, step, Grid(p, LANES, line, 0), d_c, size, tokens, depth)
