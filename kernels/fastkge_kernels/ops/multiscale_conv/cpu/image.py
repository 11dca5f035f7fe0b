"""From tokens to the image and back: splicing, the first batch norm and dropout."""

from typing import NamedTuple

from fastkge_kernels.common.cpu.launch import Part, helper, kernel, share
from fastkge_kernels.common.cpu.layouts import clear, to_lanes, transpose
from fastkge_kernels.common.cpu.pointers import Pointer, cut, lanes, present, whole
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import full, total, where
from fastkge_kernels.ops.multiscale_conv.cpu.norms import BETA, FIELDS, GAIN, MEAN, SHIFT, TILT, add_moments


class Image(NamedTuple):
    """A block's image is [cell][channel] vectors, with a sample in each lane."""

    tokens: Pointer  # [B, cells]
    sources: Pointer  # [channels, cells]: which of a sample's numbers each cell holds
    norm: Pointer  # [channels, FIELDS]
    keep: Pointer
    keep_scale: float
    batch: int
    cells: int
    channels: int


@kernel
def token_moments(part: Part, moments: Pointer, image: Image) -> None:
    """A part owns a run of samples. Every channel holds all the tokens, so all have the same moments."""
    moments[0] = moments[1] = 0.0
    for sample in share(part, image.batch):
        row, sums, squares = image.tokens + sample * image.cells, full(0.0), full(0.0)
        for at in lanes(image.cells):
            centred = where(present(at), row[at] - row[0], 0.0)
            sums, squares = sums + centred, squares + centred * centred
        add_moments(moments, row[0], sums, squares, image.cells)
    for place in range(2, 2 * image.channels):
        moments[place] = moments[place - 2]


@helper
def _load(strips: Pointer, image: Image, block: int) -> int:
    """A block's tokens and then its dropout mask, into the lanes. Returns how many samples it has."""
    first, cells, size = block * LANES, image.cells, image.cells * image.channels
    samples = min(LANES, image.batch - first)
    to_lanes(strips, image.tokens + first * cells, cells, samples, cells)
    if image.keep:
        to_lanes(strips + cells * LANES, image.keep + first * size, size, samples, size)
    return samples


@kernel
def splice(part: Part, images: Pointer, image: Image, strips: Pointer) -> None:
    """A part owns a run of blocks."""
    cells, channels = image.cells, image.channels
    for block in share(part, -(-image.batch // LANES)):
        _load(strips, image, block)
        for channel in range(channels):
            out = images + (block * cells * channels + channel) * LANES
            norm = image.norm + FIELDS * channel
            mean, gain, beta = norm[MEAN], norm[GAIN], norm[BETA]
            for cell in range(cells):
                x = (strips[whole(image.sources[channel * cells + cell] * LANES)] - mean) * gain + beta
                x = (
                    x * strips[whole(((1 + channel) * cells + cell) * LANES)] * image.keep_scale
                    if image.keep
                    else x
                )
                out[whole(cell * channels * LANES)] = x


@kernel
def unsplice(
    part: Part,
    d_tokens: Pointer,
    sums: Pointer,
    d_images: Pointer,
    image: Image,
    strips: Pointer,
    d_strip: Pointer,
) -> None:
    """The tokens' gradient were the statistics constant, and each channel's sums for β and γ."""
    cells, channels = image.cells, image.channels
    for place in range(2 * channels):
        sums[place] = 0.0
    for block in share(part, -(-image.batch // LANES)):
        samples = _load(strips, image, block)
        clear(d_strip, cells)
        for channel in range(channels):
            given = d_images + (block * cells * channels + channel) * LANES
            norm = image.norm + FIELDS * channel
            mean, gain = norm[MEAN], norm[GAIN]
            plain = weighted = full(0.0)
            for cell in range(cells):
                g = given[whole(cell * channels * LANES)]
                at = whole(image.sources[channel * cells + cell] * LANES)
                g = (
                    g * strips[whole(((1 + channel) * cells + cell) * LANES)] * image.keep_scale
                    if image.keep
                    else g
                )
                plain += g
                weighted += g * (strips[at] - mean)
                d_strip[at] += g * gain
            sums[2 * channel] += total(plain)
            sums[2 * channel + 1] += total(weighted)
        transpose(d_tokens + block * LANES * cells, cells, d_strip, LANES, cells, samples)


@kernel
def follow_statistics(part: Part, d_tokens: Pointer, image: Image) -> None:
    """Subtract what reaches the tokens through the batch's mean and variance."""
    count, mean, shift, tilt = image.batch * image.cells, image.norm[MEAN], 0.0, 0.0
    for channel in range(image.channels):
        shift, tilt = shift + image.norm[channel * FIELDS + SHIFT], tilt + image.norm[channel * FIELDS + TILT]
    for vector in share(part, -(-count // LANES)):
        at = cut(vector * LANES, count - vector * LANES)
        d_tokens[at] -= (image.tokens[at] - mean) * tilt + shift
