"""Batch statistics across programs, without atomics and without E[x²] − E[x]².

Each program of one launch leaves the count, mean and summed squared deviation of its share of the batch in
`moments` [parts, 3, channels]. A later launch merges the parts. Statistics are kept for the backward pass
as [2, channels]: the mean, and the reciprocal of the standard deviation.
"""

import triton
import triton.language as tl

from fastkge_kernels.common import batch_norm
from fastkge_kernels.common.triton.tiles import to_storage

EPS = tl.constexpr(batch_norm.EPS)
MOMENTUM = tl.constexpr(batch_norm.MOMENTUM)


@triton.jit
def store_moments(moments, part, channels, channel, counts, means, squares):
    """Merge the rows of three [rows, len(channel)] tiles of moments, and store them as one part."""
    count, mean, square = _merge(counts, means, squares)
    moments += part * 3 * channels + channel
    tl.store(moments, count, channel < channels)
    tl.store(moments + channels, mean, channel < channels)
    tl.store(moments + 2 * channels, square, channel < channels)


@triton.jit
def observe(x, valid, counts, means, squares):
    """Welford's update of one set of moments for each element of a tile."""
    counts += valid.to(tl.float32)
    deviation = tl.where(valid, x - means, 0.0)
    means += deviation * (1 / tl.maximum(counts, 1.0))
    return counts, means, squares + deviation * (x - means)


@triton.jit
def settle_statistics(
    moments, parts, running_mean, running_var, statistics, channels, channel, writes,
    TRAINING: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """The mean and 1/std of each `channel`: the batch's in training, and otherwise the running ones.

    For each channel one program `writes`: it keeps the statistics and moves the running ones.
    """
    exists = channel < channels
    owned = exists & writes
    if TRAINING:
        part = tl.arange(0, PARTS)[:, None]
        present = (part < parts) & exists[None, :]
        moments += part * 3 * channels + channel[None, :]
        count, mean, square = _merge(
            tl.load(moments, present, 0.0),
            tl.load(moments + channels, present, 0.0),
            tl.load(moments + 2 * channels, present, 0.0),
        )
        variance = square / tl.maximum(count, 1.0)
        _track(running_mean + channel, mean, owned)
        _track(running_var + channel, square / tl.maximum(count - 1, 1.0), owned)
    else:
        mean = tl.load(running_mean + channel, exists, 0.0).to(tl.float32)
        variance = tl.load(running_var + channel, exists, 0.0).to(tl.float32)
    rstd = 1 / tl.sqrt(variance + EPS)
    tl.store(statistics + channel, mean, owned)
    tl.store(statistics + channels + channel, rstd, owned)
    return mean, rstd


@triton.jit
def load_channels(first, second, channels, channel):
    """Two per-channel vectors in float32, zero past the last channel."""
    exists = channel < channels
    return tl.load(first + channel, exists, 0.0).to(tl.float32), tl.load(second + channel, exists, 0.0).to(
        tl.float32
    )


@triton.jit
def sum_parts(partial, parts, stride, channels, channel, PARTS: tl.constexpr):
    """For each `channel`, the sum of `partial[part * stride + channel]` over at most PARTS parts."""
    part = tl.arange(0, PARTS)[:, None]
    present = (part < parts) & (channel < channels)[None, :]
    return tl.sum(tl.load(partial + part * stride + channel[None, :], present, 0.0), axis=0)


@triton.jit
def _merge(counts, means, squares):
    count = tl.sum(counts, axis=0)
    mean = tl.sum(counts * means, axis=0) / tl.maximum(count, 1.0)
    deviation = means - mean[None, :]
    return count, mean, tl.sum(squares + counts * deviation * deviation, axis=0)


@triton.jit
def _track(running, value, mask):
    old = tl.load(running, mask, 0.0).to(tl.float32)
    # Several warps may hold a copy of one element. All must read it before one of them overwrites it.
    tl.debug_barrier()
    tl.store(running, to_storage(old + MOMENTUM * (value - old), running), mask)
