"""A `ConvLayout` and its tiles, as the one compile-time constant that every kernel takes.

A position is the flat index of a patch's top left cell. Positions run over the whole image, and those whose
patch would leave it are masked, so each tap lies a fixed distance from its position.
"""

from dataclasses import astuple, dataclass
from functools import cache, cached_property

import triton
import triton.language as tl

from fastkge_kernels.common.triton.tiles import INTERPRETED
from fastkge_kernels.ops.multiscale_conv.layout import ConvLayout

PARTS = tl.constexpr(256)  # the most programs that share one sum over the batch
MAX_TAPS = 256


@dataclass(frozen=True)
class Geometry:
    channels: int
    height: int
    width: int
    cells: int
    token_width: int
    alternate_channel: int  # -1 where no channel is spliced that way
    chequer_channel: int
    filters: int
    maps: int
    taps: int
    positions: int  # unmasked ones, over all kernel sizes
    sizes: int
    heights: tuple[int, ...]  # this and the next three have an entry for each kernel size
    widths: tuple[int, ...]
    first_taps: tuple[int, ...]
    first_positions: tuple[int, ...]
    block_p: int  # a tile's positions, taps and filters
    block_t: int
    block_f: int
    tiles: int  # of positions, in one image
    filter_blocks: int
    bf16: bool

    @cached_property
    def constant(self) -> "Geometry":
        """The form that kernels take: Triton 3.6 does not treat a constant's attributes as constants."""
        if INTERPRETED:
            return self
        return Geometry(
            *(tuple(map(tl.constexpr, x)) if isinstance(x, tuple) else tl.constexpr(x) for x in astuple(self))
        )


@cache
def geometry(layout: ConvLayout, bf16: bool) -> Geometry:
    scales, cells = layout.scales, 2 * layout.dim
    taps = max(scale.taps.stop - scale.taps.start for scale in scales)
    if taps > MAX_TAPS:
        raise ValueError(
            f"the triton backend takes filters of at most {MAX_TAPS} weights (channels × height × width), "
            f"not {taps}: use the torch backend"
        )
    block_t = max(16, triton.next_power_of_2(taps))
    block_f = 32 if layout.filters > 16 and block_t <= 64 else 16
    # tf32x3 holds each operand twice, at twice the width.
    block_p = max(16, (4096 if bf16 else 2048) // max(block_t, 2 * block_f))
    channel_of = {pattern: channel for channel, pattern in enumerate(layout.patterns)}
    return Geometry(
        channels=layout.channels,
        height=layout.height,
        width=layout.width,
        cells=cells,
        token_width=layout.dim // layout.tokens,
        alternate_channel=channel_of.get("alternate", -1),
        chequer_channel=channel_of.get("chequer", -1),
        filters=layout.filters,
        maps=layout.maps,
        taps=layout.taps,
        positions=layout.features // layout.filters,
        sizes=len(scales),
        heights=tuple(scale.height for scale in scales),
        widths=tuple(scale.width for scale in scales),
        first_taps=tuple(scale.taps.start for scale in scales),
        first_positions=tuple(scale.features.start // layout.filters for scale in scales),
        block_p=block_p,
        block_t=block_t,
        block_f=block_f,
        tiles=triton.cdiv(cells, block_p),
        filter_blocks=triton.cdiv(layout.filters, block_f),
        bf16=bf16,
    )


@triton.jit
def tap_distance(tap, height, width, G: tl.constexpr):
    """How far into a sample's [channels, cells] image a tap lies from its position."""
    return tap // (height * width) * G.cells + tap // width % height * G.width + tap % width
