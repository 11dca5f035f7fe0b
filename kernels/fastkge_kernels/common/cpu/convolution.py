"""A convolution and its two gradients, a row of maps at a time, with a sample in each lane.

An image is [row][column][channel] vectors and a row of maps is [column][filter] vectors. The cells under one
row of a filter are then consecutive, so each of the three is a product of overlapping runs. A transposed
convolution is the same three with the roles exchanged.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.cpu.launch import helper
from fastkge_kernels.common.cpu.pointers import Pointer
from fastkge_kernels.common.cpu.small_products import Grid, multiply_lanewise, multiply_wide
from fastkge_kernels.common.cpu.target import LANES


class Window(NamedTuple):
    height: int
    width: int
    channels: int
    filters: int
    columns: int  # of a row of maps
    image_step: int  # from one row of the image to the next


def filter_orders(places: Tensor) -> Tensor:
    """The weights' order for `correlate` and `spread`, from their places [channel, row, column, filter]."""
    return torch.stack([places.permute(1, 2, 0, 3).flatten(), places.permute(1, 2, 3, 0).flip(1).flatten()])


@helper
def correlate(maps: Pointer, image: Pointer, weights: Pointer, window: Window) -> None:
    """The row of maps whose windows begin in the row `image`."""
    height, width, channels, filters, columns, image_step = window
    depth, cell = width * channels, channels * LANES
    left, right = Grid(weights, 1, filters, depth * filters), Grid(image, cell, LANES, image_step)
    out = Grid(maps, LANES, filters * LANES, 0)
    multiply_wide(out, left, right, filters, columns, depth, height, False)


@helper
def spread(image: Pointer, maps: Pointer, weights: Pointer, window: Window) -> None:
    """Add a row of maps to the rows from `image` on. It has `width` − 1 columns of zeros on either side."""
    height, width, channels, filters, columns, image_step = window
    depth, cell = width * filters, channels * LANES
    right = Grid(maps + (1 - width) * filters * LANES, filters * LANES, LANES, 0)
    for row in range(height):
        out = Grid(image + row * image_step, LANES, cell, 0)
        left = Grid(weights + row * depth * channels, 1, channels, 0)
        multiply_wide(out, left, right, channels, columns + width - 1, depth, 1, True)


@helper
def add_filter_gradient(
    sums: Pointer, image: Pointer, maps: Pointer, window: Window, rows: int, step: int
) -> None:
    """Add what `rows` rows of maps, `step` apart, give for weights in the order of `correlate`."""
    height, width, channels, filters, columns, image_step = window
    taps, cell = width * channels, channels * LANES
    left = Grid(maps, LANES, filters * LANES, step)
    for row in range(height):
        out = Grid(sums + row * taps * filters, 1, filters, 0)
        right = Grid(image + row * image_step, LANES, cell, image_step)
        multiply_lanewise(out, left, right, filters, taps, columns, rows, True)
