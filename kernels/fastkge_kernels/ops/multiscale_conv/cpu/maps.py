"""The convolutions, the second batch norm, ReLU and dropout, each way.

The maps before batch norm are never stored. Each of the four passes computes them anew, a row at a time.
"""

from typing import NamedTuple

from fastkge_kernels.common.cpu.convolution import Window, add_filter_gradient, correlate, spread
from fastkge_kernels.common.cpu.launch import Part, helper, kernel, share
from fastkge_kernels.common.cpu.layouts import clear, to_lanes, transpose
from fastkge_kernels.common.cpu.pointers import Pointer, cut, present, whole
from fastkge_kernels.common.cpu.prefetching import Ahead, prefetch_some
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import Vector, maximum, where
from fastkge_kernels.ops.multiscale_conv.cpu.norms import BETA, FIELDS, GAIN, MEAN, SHIFT, TILT, add_moments

MOMENTS, FEATURES, SUMS, GRADIENTS = range(4)


class Maps(NamedTuple):
    images: Pointer
    weights: Pointer  # [2, weights], in both of `filter_orders`
    weight_count: int
    kernel_sizes: Pointer  # [sizes, 2]
    sizes: int
    filters: int
    channels: int
    height: int
    width: int
    keep: Pointer
    keep_scale: float
    batch: int
    features: int


class Pass(NamedTuple):
    """What one pass reads and writes. A part has its own `sums` and `weight_sums`."""

    kind: int
    features: Pointer  # written by FEATURES; their gradient for SUMS and GRADIENTS
    norm: Pointer
    sums: Pointer  # float64 [maps, 2]: Σx and Σx² from MOMENTS, or Σg and Σg (x − mean) from SUMS
    weight_sums: Pointer
    d_images: Pointer


class _Row(NamedTuple):
    """One row of the maps of one kernel size: [column][filter] vectors. The rest are [filters] vectors."""

    values: Pointer
    gradients: Pointer
    columns: int
    filters: int
    keep: Pointer
    first_sums: Pointer
    second_sums: Pointer


@helper
def _finish_row(kind: int, row: _Row, norm: Pointer, around: Pointer, live: Vector, ahead: Ahead) -> None:
    """Add to the sums, or turn the values into features, or the features' gradients into the values'."""
    values, gradients, here = row.values, row.gradients, whole(0)
    for _ in range(row.columns):
        ahead = prefetch_some(ahead)
        for each in range(row.filters):
            at, fields = whole(each * LANES), norm + each * FIELDS
            if kind == MOMENTS:
                centred = (values[here] - around[each]) * live
                row.first_sums[at] += centred
                row.second_sums[at] += centred * centred
            else:
                centred = values[here] - fields[MEAN]
                y = centred * fields[GAIN] + fields[BETA]
                if kind == FEATURES:
                    values[here] = maximum(y, 0.0) * row.keep[at]
                else:
                    g = where(y > 0.0, gradients[here], 0.0) * row.keep[at]
                    if kind == SUMS:
                        row.first_sums[at] += g
                        row.second_sums[at] += g * centred
                    else:
                        gradients[here] = g * fields[GAIN] - (centred * fields[TILT] + fields[SHIFT]) * live
            values += LANES
            gradients += LANES


@kernel
def convolve(
    part: Part,
    work: Pass,
    maps: Maps,
    keeps: Pointer,
    sums: Pointer,
    around: Pointer,
    values: Pointer,
    padded_row: Pointer,
) -> None:
    """A part owns a run of blocks."""
    filters, count, kind = maps.filters, maps.sizes * maps.filters, work.kind
    step, image_step = filters * LANES, maps.width * maps.channels * LANES
    image_size = maps.height * image_step
    for place in range(2 * count):
        work.sums[place] = 0.0
    clear(work.weight_sums, -(-maps.weight_count // LANES))
    for block in share(part, -(-maps.batch // LANES)):
        first, samples = block * LANES, min(LANES, maps.batch - block * LANES)
        image, d_image = maps.images + block * image_size, work.d_images + block * image_size
        features = work.features + first * maps.features
        taps = 0
        live = where(present(cut(0, samples)), 1.0, 0.0)
        if maps.keep:
            to_lanes(keeps, maps.keep + first * count, count, samples, count)
        for place in range(0, count * LANES, LANES):
            keeps[whole(place)] = keeps[whole(place)] * maps.keep_scale if maps.keep else live
        clear(d_image, image_size // LANES if kind == GRADIENTS else 0)
        for size in range(maps.sizes):
            height, width = maps.kernel_sizes[2 * size], maps.kernel_sizes[2 * size + 1]
            rows = maps.height - height + 1
            columns = maps.width - width + 1
            d_row = padded_row + (width - 1) * step
            window = Window(height, width, maps.channels, filters, columns, image_step)
            numbers = columns * filters
            row = _Row(values, d_row, columns, filters, keeps + size * step, sums, sums + step)
            clear(padded_row, (maps.width + width - 1) * filters if kind == GRADIENTS else 0)
            clear(sums, 2 * filters)
            for top in range(0, rows * image_step, image_step):
                correlate(values, image + top, maps.weights + taps, window)
                for each in range(0 if top else filters):
                    around[each] = values[each * LANES]
                if kind >= SUMS:
                    to_lanes(d_row, features, maps.features, samples, numbers)
                ahead = Ahead(
                    features + numbers, 0, numbers, maps.features, samples if kind != MOMENTS else 0, filters
                )
                _finish_row(kind, row, work.norm + size * filters * FIELDS, around, live, ahead)
                if kind == FEATURES:
                    transpose(features, maps.features, values, LANES, numbers, samples)
                elif kind == GRADIENTS:
                    add_filter_gradient(work.weight_sums + taps, image + top, d_row, window, 1, 0)
                    spread(d_image + top, d_row, maps.weights + (maps.weight_count + taps), window)
                features += numbers
            for each in range(filters):
                # Sums around 0 are added as they are.
                pair, centre = work.sums + 2 * (size * filters + each), around[each] * (kind == MOMENTS)
                add_moments(
                    pair,
                    centre,
                    sums[whole(each * LANES)],
                    sums[whole(step + each * LANES)],
                    samples * rows * columns,
                )
            taps += height * width * maps.channels * filters
