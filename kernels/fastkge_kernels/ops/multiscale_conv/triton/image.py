"""From tokens to the normalised, spliced image, and back.

Every channel holds the same 2d values in another order, so the kernels walk the values in token order and
compute each one's cell. A program owns every `parts`-th block of BLOCK values of the flattened tokens.
"""

import triton
import triton.language as tl

from fastkge_kernels.common.triton.batch_norm import (
    load_channels,
    observe,
    settle_statistics,
    store_moments,
    sum_parts,
)
from fastkge_kernels.common.triton.tiles import to_storage
from fastkge_kernels.ops.multiscale_conv.triton.geometry import PARTS, tap_distance

BLOCK = tl.constexpr(256)


@triton.jit
def _values(block, batch, G: tl.constexpr):
    """The block's offsets into the tokens, their samples, their places in a sample, and which exist."""
    at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at // G.cells, (at % G.cells).to(tl.int32), at // G.cells < batch


@triton.jit
def _blocks(batch, G: tl.constexpr):
    return tl.cdiv(batch.to(tl.int64) * G.cells, BLOCK).to(tl.int32)


@triton.jit
def _cell(value, channel, G: tl.constexpr):
    """Where `channel` puts the `value`-th number of a sample."""
    relation, index = value // (G.cells // 2), value % (G.cells // 2)
    alternate = (index // G.token_width * 2 + relation) * G.token_width + index % G.token_width
    chequer = 2 * index + (2 * index // G.width + 2 * index % G.width + relation) % 2
    cell = tl.where(channel == G.alternate_channel, alternate, value)
    return tl.where(channel == G.chequer_channel, chequer, cell)


@triton.jit(do_not_specialize=["batch"])
def image_moments(tokens, moments, batch, G: tl.constexpr):
    counts = tl.zeros((BLOCK, G.channels), tl.float32)
    means, squares = tl.zeros_like(counts), tl.zeros_like(counts)
    for block in range(tl.program_id(0), _blocks(batch, G), tl.num_programs(0)):
        at, _, _, valid = _values(block, batch, G)
        x = tl.load(tokens + at, valid, 0.0).to(tl.float32)
        counts, means, squares = observe(x[:, None], valid[:, None], counts, means, squares)
    store_moments(moments, tl.program_id(0), G.channels, tl.arange(0, G.channels), counts, means, squares)


@triton.jit(do_not_specialize=["batch"])
def image_splice(
    tokens, moments, gamma, beta, running_mean, running_var, keep, statistics, image, keep_scale, batch,
    TRAINING: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, G.channels)
    parts, writes = tl.num_programs(0), tl.program_id(0) == 0
    mean, rstd = settle_statistics(
        moments, parts, running_mean, running_var, statistics, G.channels, channel, writes, TRAINING, PARTS
    )
    gain, shift = load_channels(gamma, beta, G.channels, channel)
    for block in range(tl.program_id(0), _blocks(batch, G), tl.num_programs(0)):
        at, sample, value, valid = _values(block, batch, G)
        x = tl.load(tokens + at, valid, 0.0).to(tl.float32)
        x = (x[None, :] - mean[:, None]) * (rstd * gain)[:, None] + shift[:, None]
        cell = _cell(value[None, :], channel[:, None], G)
        cell_at = (sample[None, :] * G.channels + channel[:, None]) * G.cells + cell
        if keep is not None:
            x *= tl.where(tl.load(keep + cell_at, valid[None, :], 0), keep_scale, 0.0)
        tl.store(image + cell_at, to_storage(x, image), valid[None, :])


@triton.jit(do_not_specialize=["batch"])
def image_fold(grad_patches, tokens, statistics, keep, grad_normed, sums, keep_scale, batch, G: tl.constexpr):
    """Add up, for each cell, the gradients of the patches that cover it, and undo dropout and splicing.

    The second grid axis is the channel. Leaves g as `grad_normed` [channels, B, 2d], and each part's Σg
    and Σgx, with x standardised, in `sums` [parts, 2, channels].
    """
    channel = tl.program_id(1)
    mean, rstd = tl.load(statistics + channel), tl.load(statistics + G.channels + channel)
    g, gx = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), _blocks(batch, G), tl.num_programs(0)):
        at, sample, value, valid = _values(block, batch, G)
        cell = _cell(value, channel, G)
        grad = tl.zeros((BLOCK,), tl.float32)
        rows = grad_patches + sample * (G.filter_blocks * G.taps * G.cells) + cell
        for _filter_block in range(G.filter_blocks):
            for size in tl.static_range(G.sizes):
                area = G.heights[size] * G.widths[size]
                # Unrolled so that several loads are in flight together.
                for tap in tl.range(G.heights[size] * G.widths[size], loop_unroll_factor=9):
                    back = tap_distance(tap, G.heights[size], G.widths[size], G)
                    covering = rows + ((channel * area + tap) * G.cells - back)
                    grad += tl.load(covering, valid & (cell >= back), 0.0).to(tl.float32)
                rows += G.channels * area * G.cells
        if keep is not None:
            grad *= tl.where(
                tl.load(keep + (sample * G.channels + channel) * G.cells + cell, valid, 0), keep_scale, 0.0
            )
        tl.store(grad_normed + channel * batch.to(tl.int64) * G.cells + at, grad, valid)
        g += grad
        gx += grad * (tl.load(tokens + at, valid, 0.0).to(tl.float32) - mean) * rstd
    sums += tl.program_id(0) * 2 * G.channels + channel
    tl.store(sums, tl.sum(g))
    tl.store(sums + G.channels, tl.sum(gx))


@triton.jit(do_not_specialize=["batch", "weight_parts"])
def image_backward(
    grad_normed, tokens, statistics, gamma, sums, weight_sums,
    grad_tokens, grad_weight, grad_gamma, grad_beta, batch, weight_parts,
    TRAINING: tl.constexpr, DROPOUT: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """The image batch norm's backward pass. As the last launch, it also sums the filters' gradient."""
    program, parts, channel = tl.program_id(0), tl.num_programs(0), tl.arange(0, G.channels)
    mean, rstd = load_channels(statistics, statistics + G.channels, G.channels, channel)
    gain = rstd * tl.load(gamma + channel).to(tl.float32)
    g = sum_parts(sums, parts, 2 * G.channels, G.channels, channel, PARTS)
    gx = sum_parts(sums + G.channels, parts, 2 * G.channels, G.channels, channel, PARTS)
    if program == 0:
        tl.store(grad_gamma + channel, gx)
        # Without dropout the maps' batch mean absorbs this bias, and Σg is only rounding error.
        tl.store(grad_beta + channel, tl.zeros_like(g) if TRAINING and not DROPOUT else g)
    count = batch.to(tl.float32) * G.cells
    for block in range(program, _blocks(batch, G), parts):
        at, _, _, valid = _values(block, batch, G)
        grad = tl.load(
            grad_normed + channel[:, None] * batch.to(tl.int64) * G.cells + at[None, :], valid[None, :], 0.0
        )
        if TRAINING:
            x = tl.load(tokens + at, valid, 0.0).to(tl.float32)
            grad -= (g / count)[:, None] + (x[None, :] - mean[:, None]) * (rstd * gx / count)[:, None]
        tl.store(grad_tokens + at, to_storage(tl.sum(grad * gain[:, None], axis=0), grad_tokens), valid)
    entries = G.taps * G.filters
    for first in range(program * 16, entries, parts * 16):
        entry = first + tl.arange(0, 16)
        total = sum_parts(weight_sums, weight_parts, entries, entries, entry, PARTS)
        tl.store(grad_weight + entry, total, entry < entries)
