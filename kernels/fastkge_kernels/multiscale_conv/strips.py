"""Sums over patches as plain matrix products, for the torch backend.

A strip is the whole rows of a channels-last image [B, height, width, channels] that lie under one row of a
map. Working on strips takes more arithmetic than working on patches, but in shapes that a CPU multiplies at
full rate, and the strips are a fifth the size.
"""

import torch
from torch import Tensor

from fastkge_kernels.multiscale_conv.layout import ConvLayout, Scale
from fastkge_kernels.onednn import linear


def cut(image: Tensor, scale: Scale) -> Tensor:
    """The strips, [B × map rows, strip]."""
    row = image.shape[2] * image.shape[3]
    return image.flatten(1).unfold(1, scale.height * row, row).flatten(0, 1).contiguous()


def add_to(image: Tensor, strips: Tensor, scale: Scale) -> None:
    """The adjoint of `cut`, added to `image` in place."""
    rows = strips.to(image.dtype).view(len(image), scale.out_height, scale.height, *image.shape[2:])
    for row in range(scale.height):
        image[:, row : row + scale.out_height].add_(rows[:, :, row])


def patch_gram(image: Tensor, chunks: list[slice], layout: ConvLayout, scale: Scale) -> Tensor:
    """Σ ppᵀ in float32 over all patches p, each with a 1 appended: [taps + 1, taps + 1]."""
    places, size = _places(layout, scale)
    pairs = places[:, None] * size + places
    gram = torch.zeros(len(places) + 1, len(places) + 1, dtype=torch.float32)
    for chunk in chunks:
        columns = cut(image[chunk], scale).T
        gram[:-1, :-1] += linear(columns, columns).take(pairs).sum(-1, dtype=torch.float32)
    gram[-1, :-1] = gram[:-1, -1] = cut(image.sum(0, True, dtype=torch.float32), scale).sum(0)[places].sum(-1)
    gram[-1, -1].fill_(len(image) * scale.positions)
    return gram


def banded(filters: Tensor, layout: ConvLayout, scale: Scale) -> Tensor:
    """`filters` [taps, filters] as the matrix [strip, map columns × filters] that convolves a strip."""
    places, size = _places(layout, scale)
    matrix = filters.new_zeros(size, scale.out_width, layout.filters)
    matrix[places, torch.arange(scale.out_width)] = filters[:, None]
    return matrix.flatten(1)


def patch_map(matrix: Tensor, layout: ConvLayout, scale: Scale) -> tuple[Tensor, Tensor]:
    """A linear layer that applies `matrix` [taps, taps + 1] to a strip's patches, and adds up overlaps."""
    places, size = _places(layout, scale)
    pairs, entries = places[:, None] * size + places, matrix[..., None].expand(-1, -1, scale.out_width)
    weight = matrix.new_zeros(size * size).scatter_add_(0, pairs.flatten(), entries[:, :-1].flatten())
    return weight.view(size, size), matrix.new_zeros(size).scatter_add_(
        0, places.flatten(), entries[:, -1].flatten()
    )


def _places(layout: ConvLayout, scale: Scale) -> tuple[Tensor, int]:
    """Where in a strip each tap of each patch lies, [taps, map columns], and the strip's size."""
    size = scale.height * layout.width * layout.channels
    strip = torch.arange(size).view(scale.height, layout.width, layout.channels).permute(2, 0, 1)
    return strip.unfold(2, scale.out_width, 1).flatten(0, 2), size
