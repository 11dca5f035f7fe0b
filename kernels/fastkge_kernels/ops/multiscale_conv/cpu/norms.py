"""Both batch norms' statistics: from each part's float64 sums to what the kernels apply."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastkge_kernels.common.batch_norm import EPS, MOMENTUM, BatchNorm
from fastkge_kernels.common.cpu.launch import Part, helper, kernel
from fastkge_kernels.common.cpu.pointers import Pointer
from fastkge_kernels.common.cpu.vectors import Vector, total

FIELDS = 7
MEAN, SHRINK, GAIN, BETA, REST, SHIFT, TILT = range(FIELDS)
"""A norm is [channels, FIELDS], and y = (x − MEAN) GAIN + BETA.

GAIN is γ times SHRINK, the inverse deviation, and REST is what rounding took from the mean. For the gradient
g of y, that of x is g GAIN − SHIFT − (x − MEAN) TILT.
"""


class Sums(NamedTuple):
    values: Pointer  # float64 [parts, channels, 2]
    parts: int
    channels: int
    counts: Pointer  # [channels]: a sample's values
    batch: int


@helper
def add_moments(moments: Pointer, around: Any, sums: Vector, squares: Vector, count: int) -> None:
    """Add Σx and Σx² of `count` values, from their sums `around` one of them, which no large mean spoils."""
    centre, offset = np.float64(around), np.float64(total(sums))
    moments[0] += offset + count * centre
    moments[1] += total(squares) + centre * (2 * offset + count * centre)


@helper
def _joined(sums: Sums, channel: int) -> tuple[float, float, int]:
    first = second = 0.0
    for part in range(sums.parts):
        pair = sums.values + 2 * (part * sums.channels + channel)
        first, second = first + pair[0], second + pair[1]
    return first, second, sums.counts[channel] * sums.batch


@kernel
def settle(part: Part, out: Pointer, norm: BatchNorm, sums: Sums, training: int) -> None:
    """From Σx and Σx², which also move the running statistics, or in evaluation from those."""
    for channel in range(sums.channels):
        mean, variance = np.float64(norm.running_mean[channel]), np.float64(norm.running_var[channel])
        if training:
            first, second, count = _joined(sums, channel)
            found = first / count
            spread = second / count - found * found
            spread = 0.0 if spread < 0 else spread
            norm.running_mean[channel] = mean + MOMENTUM * (found - mean)
            norm.running_var[channel] = variance + MOMENTUM * (spread * count / (count - 1) - variance)
            mean, variance = np.float64(found), np.float64(spread)
        fields, shrink = out + channel * FIELDS, 1 / math.sqrt(variance + EPS)
        fields[MEAN], fields[SHRINK], fields[GAIN] = mean, shrink, shrink * norm.weight[channel]
        fields[BETA], fields[REST], fields[SHIFT], fields[TILT] = (
            norm.bias[channel],
            mean - fields[MEAN],
            0.0,
            0.0,
        )


@kernel
def settle_gradients(
    part: Part, norm: Pointer, d_gamma: Pointer, d_beta: Pointer, sums: Sums, training: int
) -> None:
    """From Σg and Σg (x − MEAN)."""
    for channel in range(sums.channels):
        (plain, weighted, count), fields = _joined(sums, channel), norm + channel * FIELDS
        weighted = (weighted - fields[REST] * plain) * fields[SHRINK]
        d_gamma[channel], d_beta[channel] = weighted, plain
        tilt = training * fields[GAIN] * fields[SHRINK] * weighted / count
        fields[SHIFT], fields[TILT] = training * fields[GAIN] * plain / count - fields[REST] * tilt, tilt
