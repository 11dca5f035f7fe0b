"""Functions of vectors, right to about 2e-7 of their scale. NaN stays NaN."""

import math

from fastkge_kernels.common.cpu.launch import inlined
from fastkge_kernels.common.cpu.vectors import Vector, bits_of, from_bits, maximum, minimum, where

ROUNDER = 1.5 * 2**23
"""Adding this rounds a float to an integer, which its lowest bits then hold."""

_LOG2_E = 1 / math.log(2)
_DENSITY = 1 / math.sqrt(2 * math.pi)


@inlined
def exp(x: Vector) -> Vector:
    """For x up to 80. The result stops falling at e⁻⁸⁰."""
    x = maximum(x, -80.0) * _LOG2_E
    shifted = x + ROUNDER
    r = x - (shifted - ROUNDER)
    series = 0.693146978 + r * (0.24022242 + r * (0.0555073377 + r * (0.00967152039 + r * 0.00132647461)))
    return (1.0 + r * series) * from_bits((bits_of(shifted) << 23) + 0x3F800000)


@inlined
def tanh(x: Vector) -> Vector:
    return 1.0 - 2.0 / (exp(minimum(x + x, 80.0)) + 1.0)


@inlined
def sigmoid_and_softplus(x: Vector) -> tuple[Vector, Vector]:
    small = exp(-abs(x))
    z = small / (2.0 + small)  # log(1 + small) = 2 atanh(z), and z is at most a third
    y = z * z
    series = 2.0 + y * (0.666735592 + y * (0.396337577 + y * 0.339979163))
    return where(x > 0.0, 1.0, small) / (1.0 + small), maximum(x, 0.0) + z * series


@inlined
def gelu_and_slope(x: Vector) -> tuple[Vector, Vector]:
    """The exact GELU, with the normal distribution's tail from Abramowitz and Stegun, 26.2.17."""
    t = 1.0 / (1.0 + 0.2316419 * abs(x))
    density = exp(x * x * -0.5) * _DENSITY
    series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    tail = density * t * series
    below = where(x > 0.0, 1.0 - tail, tail)
    return x * below, below + x * density
