"""The convolutions, as products of [positions, taps] patches and [taps, filters] weights.

The grid is (parts, kernel sizes, blocks of filters), and a program owns every `parts`-th tile of positions
in the batch. The maps before batch norm are never stored: each pass recomputes them from the small image.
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
from fastkge_kernels.common.triton.tiles import dot, to_storage
from fastkge_kernels.ops.multiscale_conv.triton.geometry import PARTS, tap_distance

BLOCK_M = tl.constexpr(4)  # maps that one program reduces the parts of


@triton.jit
def _size(G: tl.constexpr):
    """The program's kernel height and width, first tap and first position."""
    size = tl.program_id(1)
    height, width, first_tap, first_position = size, size, size, size
    for k in tl.static_range(G.sizes):
        height = tl.where(size == k, G.heights[k], height)
        width = tl.where(size == k, G.widths[k], width)
        first_tap = tl.where(size == k, G.first_taps[k], first_tap)
        first_position = tl.where(size == k, G.first_positions[k], first_position)
    return height, width, first_tap, first_position


@triton.jit
def _filters(G: tl.constexpr):
    """The program's filters and their maps. A filter that does not exist gets the map past the last."""
    filter_ = tl.program_id(2) * G.block_f + tl.arange(0, G.block_f)
    map_ = tl.program_id(1) * G.filters + filter_
    if G.filters % G.block_f:
        map_ = tl.where(filter_ < G.filters, map_, G.maps)
    return filter_, map_


@triton.jit
def _weight_tile(G: tl.constexpr):
    """The offsets of the program's [taps, filters] in the packed weight, and which exist."""
    height, width, first_tap, _ = _size(G)
    tap, filter_ = tl.arange(0, G.block_t)[:, None], _filters(G)[0][None, :]
    return (first_tap + tap) * G.filters + filter_, (tap < G.channels * height * width) & (
        filter_ < G.filters
    )


@triton.jit
def _load_weights(weight, G: tl.constexpr):
    at, exists = _weight_tile(G)
    return tl.load(weight + at, exists, 0.0)


@triton.jit
def _positions(item, G: tl.constexpr):
    """The `item`-th tile's sample, its positions, and those whose patch lies inside the image."""
    height, width, _, _ = _size(G)
    position = item % G.tiles * G.block_p + tl.arange(0, G.block_p)
    inside = (position // G.width + height <= G.height) & (position % G.width + width <= G.width)
    return tl.cast(item // G.tiles, tl.int64), position, inside


@triton.jit
def _load_patches(image, item, G: tl.constexpr):
    height, width, _, _ = _size(G)
    sample, position, inside = _positions(item, G)
    tap = tl.arange(0, G.block_t)[None, :]
    at = position[:, None] + tap_distance(tap, height, width, G)
    exists = inside[:, None] & (tap < G.channels * height * width)
    return tl.load(image + sample * (G.channels * G.cells) + at, exists, 0.0)


@triton.jit
def _feature_tile(features, item, G: tl.constexpr):
    """Pointers to the tile's [positions, filters] in [B, features], and which exist."""
    _, width, _, first_position = _size(G)
    sample, position, inside = _positions(item, G)
    filter_ = _filters(G)[0][None, :]
    packed = first_position + position - position // G.width * (width - 1)
    features += sample * (G.positions * G.filters) + (packed[:, None] * G.filters + filter_)
    return features, inside[:, None] & (filter_ < G.filters)


@triton.jit
def _load_norm(statistics, gamma, beta, G: tl.constexpr):
    _, map_ = _filters(G)
    mean, rstd = load_channels(statistics, statistics + G.maps, G.maps, map_)
    gain, shift = load_channels(gamma, beta, G.maps, map_)
    return mean[None, :], rstd[None, :], gain[None, :], shift[None, :]


@triton.jit
def _activate(patches, weights, norm, keep, keep_scale, item, G: tl.constexpr):
    """The standardised maps, the ReLU's input, and the dropout factor of each filter."""
    mean, rstd, gain, shift = norm
    standard = (dot(patches, weights, None, G.bf16) - mean) * rstd
    map_ = _filters(G)[1][None, :]
    kept = map_ < G.maps
    if keep is not None:
        kept = tl.load(keep + _positions(item, G)[0] * G.maps + map_, kept, 0)
    return standard, standard * gain + shift, tl.where(kept, keep_scale, 0.0)


@triton.jit
def _upstream(grad_features, patches, weights, norm, keep, keep_scale, item, G: tl.constexpr):
    """The gradient before the ReLU, and the standardised maps."""
    pointers, exists = _feature_tile(grad_features, item, G)
    grad = tl.load(pointers, exists, 0.0).to(tl.float32)
    standard, normed, factor = _activate(patches, weights, norm, keep, keep_scale, item, G)
    return tl.where(normed > 0, grad * factor, 0.0), standard


@triton.jit(do_not_specialize=["batch"])
def map_moments(image, weight, moments, batch, G: tl.constexpr):
    weights = _load_weights(weight, G)
    counts = tl.zeros((G.block_p, 1), tl.float32)
    means = tl.zeros((G.block_p, G.block_f), tl.float32)
    squares = tl.zeros_like(means)
    for item in range(tl.program_id(0), batch * G.tiles, tl.num_programs(0)):
        maps = dot(_load_patches(image, item, G), weights, None, G.bf16)
        counts, means, squares = observe(maps, _positions(item, G)[2][:, None], counts, means, squares)
    counts = tl.broadcast_to(counts, (G.block_p, G.block_f))
    store_moments(moments, tl.program_id(0), G.maps, _filters(G)[1], counts, means, squares)


@triton.jit(do_not_specialize=["parts", "maps"])
def map_statistics(moments, running_mean, running_var, statistics, parts, maps, TRAINING: tl.constexpr):
    """A program owns BLOCK_M maps."""
    map_ = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    settle_statistics(
        moments, parts, running_mean, running_var, statistics, maps, map_, True, TRAINING, PARTS
    )


@triton.jit(do_not_specialize=["batch"])
def map_features(image, weight, statistics, gamma, beta, keep, features, keep_scale, batch, G: tl.constexpr):
    weights, norm = _load_weights(weight, G), _load_norm(statistics, gamma, beta, G)
    for item in range(tl.program_id(0), batch * G.tiles, tl.num_programs(0)):
        _, normed, factor = _activate(_load_patches(image, item, G), weights, norm, keep, keep_scale, item, G)
        pointers, exists = _feature_tile(features, item, G)
        tl.store(pointers, to_storage(tl.where(normed < 0, 0.0, normed) * factor, features), exists)


@triton.jit(do_not_specialize=["batch"])
def map_gradient_sums(
    grad_features, image, weight, statistics, gamma, beta, keep, sums, keep_scale, batch, G: tl.constexpr
):
    """With gradient g and standardised maps x, each part's Σg and Σgx, as [parts, 2, maps]."""
    weights, norm = _load_weights(weight, G), _load_norm(statistics, gamma, beta, G)
    g = tl.zeros((G.block_p, G.block_f), tl.float32)
    gx = tl.zeros_like(g)
    for item in range(tl.program_id(0), batch * G.tiles, tl.num_programs(0)):
        patches = _load_patches(image, item, G)
        grad, standard = _upstream(grad_features, patches, weights, norm, keep, keep_scale, item, G)
        g += grad
        gx += grad * standard
    _, map_ = _filters(G)
    sums += tl.program_id(0) * 2 * G.maps + map_
    tl.store(sums, tl.sum(g, axis=0), map_ < G.maps)
    tl.store(sums + G.maps, tl.sum(gx, axis=0), map_ < G.maps)


@triton.jit(do_not_specialize=["parts", "maps"])
def map_norm_gradients(sums, grad_gamma, grad_beta, parts, maps):
    """A program owns BLOCK_M maps."""
    map_ = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tl.store(grad_beta + map_, sum_parts(sums, parts, 2 * maps, maps, map_, PARTS), map_ < maps)
    tl.store(grad_gamma + map_, sum_parts(sums + maps, parts, 2 * maps, maps, map_, PARTS), map_ < maps)


@triton.jit(do_not_specialize=["batch"])
def map_backward(
    grad_features, image, weight, statistics, gamma, beta, keep, grad_gamma, grad_beta,
    grad_patches, weight_sums, keep_scale, batch, TRAINING: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """Leaves `grad_patches` [B, filter blocks, taps, cells] and `weight_sums` [parts, taps, filters]."""
    height, width, first_tap, _ = _size(G)
    weights, norm = _load_weights(weight, G), _load_norm(statistics, gamma, beta, G)
    g, gx = load_channels(grad_beta, grad_gamma, G.maps, _filters(G)[1])
    count = batch.to(tl.float32) * (G.height - height + 1) * (G.width - width + 1)
    tap = tl.arange(0, G.block_t)[None, :]
    grad_weights = tl.zeros((G.block_t, G.block_f), tl.float32)
    for item in range(tl.program_id(0), batch * G.tiles, tl.num_programs(0)):
        sample, position, inside = _positions(item, G)
        patches = _load_patches(image, item, G)
        grad, standard = _upstream(grad_features, patches, weights, norm, keep, keep_scale, item, G)
        if TRAINING:
            grad -= (g / count)[None, :] + standard * (gx / count)[None, :]
        grad = tl.where(inside[:, None], grad * (norm[1] * norm[2]), 0.0)
        grad_weights = dot(tl.trans(patches), grad, grad_weights, G.bf16)
        rows = grad_patches + ((sample * G.filter_blocks + tl.program_id(2)) * G.taps + first_tap) * G.cells
        tl.store(
            rows + (tap * G.cells + position[:, None]),
            to_storage(dot(grad, tl.trans(weights), None, G.bf16), grad_patches),
            (position < G.cells)[:, None] & (tap < G.channels * height * width),
        )
    at, exists = _weight_tile(G)
    tl.store(weight_sums + tl.program_id(0) * (G.taps * G.filters) + at, grad_weights, exists)
