"""The multi-scale convolution on a CPU, with a sample in each lane. Only the features are ever bf16."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.backends import product_dtype
from fastkge_kernels.common.batch_norm import BatchNorm
from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.convolution import filter_orders
from fastkge_kernels.common.cpu.launch import Own, Scratch, floats, optional, padded, parts_for, sums_for
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.multiscale_conv import reference
from fastkge_kernels.ops.multiscale_conv.cpu.image import (
    Image,
    follow_statistics,
    splice,
    token_moments,
    unsplice,
)
from fastkge_kernels.ops.multiscale_conv.cpu.maps import (
    FEATURES,
    GRADIENTS,
    MOMENTS,
    SUMS,
    Maps,
    Pass,
    convolve,
)
from fastkge_kernels.ops.multiscale_conv.cpu.norms import FIELDS, Sums, settle, settle_gradients
from fastkge_kernels.ops.multiscale_conv.layout import ConvLayout
from fastkge_kernels.ops.multiscale_conv.problem import Problem


class _Tables(NamedTuple):
    sources: Tensor
    orders: Tensor
    kernel_sizes: Tensor
    cells: Tensor  # of each channel of the image
    positions: Tensor  # of each map
    features: int


@cache
def _tables(layout: ConvLayout) -> _Tables:
    cells = torch.arange(2 * layout.dim, device="cpu")
    places = torch.arange(layout.taps * layout.filters, device="cpu").view(layout.taps, -1)
    orders = [filter_orders(places[each.taps].view(layout.channels, *each[:2], -1)) for each in layout.scales]
    positions = [each.positions for each in layout.scales for _ in range(layout.filters)]
    sizes, each_channel = cells.new_tensor(layout.kernel_sizes), cells.new_full([layout.channels], len(cells))
    sources = reference.splice(cells.view(1, 2 * layout.tokens, -1), layout).flatten()
    return _Tables(
        sources, torch.cat(orders, 1), sizes, each_channel, cells.new_tensor(positions), layout.features
    )


class _Launches:
    """What the kernels of one pass share."""

    def __init__(self, problem: Problem, images: Tensor, image_norm: Tensor, map_norm: Tensor) -> None:
        layout = problem.layout()
        self.tables = tables = _tables(layout)
        batch, cells, channels, maps = problem.tokens.shape[0], 2 * layout.dim, layout.channels, layout.maps
        self.parts = parts = parts_for(images.shape[0], LANES * tables.features)
        keeps = [optional(keep, torch.bool) for keep in (problem.image_keep, problem.map_keep)]
        tensors = floats(problem.tokens), tables.sources, image_norm, keeps[0]
        self.image = Image(*tensors, problem.image_scale, batch, cells, channels)
        self.strips = Scratch((1 + channels) * cells * LANES)
        self.image_sums, self.map_sums = (
            Sums(empty(parts, count, 2, dtype=torch.float64), parts, count, counts, batch)
            for count, counts in ((channels, tables.cells), (maps, tables.positions))
        )
        weights = floats(problem.weight).take(tables.orders)
        self.weight_sums, self._map_norm = sums_for(parts, weights.shape[1]), map_norm
        self._maps = Maps(
            images, weights, weights.shape[1], tables.kernel_sizes, len(layout.kernel_sizes), layout.filters,
            channels, layout.height, layout.width, keeps[1], problem.map_scale, batch, tables.features,
        )  # fmt: skip
        row = layout.width * layout.filters
        self._room = [Scratch(vectors * LANES) for vectors in (maps, 2 * maps, maps, row, 2 * row)]

    def convolve(self, kind: int, features: Tensor, d_images: Tensor | None = None) -> None:
        work = Pass(kind, features, self._map_norm, Own(self.map_sums.values), self.weight_sums, d_images)
        convolve[self.parts](work, self._maps, *self._room)


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The features, each block's image, and both batch norms as the kernels read them."""
    layout, batch = problem.layout(), problem.tokens.shape[0]
    return [
        empty(batch, layout.features, dtype=product_dtype(problem.precision)),
        empty(padded(batch) // LANES, layout.channels * 2 * layout.dim * LANES),
        empty(layout.channels, FIELDS),
        empty(layout.maps, FIELDS),
    ]


def _settle(out: Tensor, norm: BatchNorm, sums: Sums, training: bool) -> None:
    held = BatchNorm(*map(floats, norm))
    settle[1](out, held, sums, training)
    for running, updated in zip(norm[2:], held[2:], strict=True):
        if training and updated is not running:
            running.copy_(updated)


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    (features, images, image_norm, map_norm), training = outputs, problem.training
    run = _Launches(problem, images, image_norm, map_norm)
    if training:
        token_moments[run.parts](Own(run.image_sums.values), run.image)
    _settle(image_norm, problem.image_norm(), run.image_sums, training)
    splice[run.parts](images, run.image, run.strips)
    if training:
        run.convolve(MOMENTS, features)
    _settle(map_norm, problem.map_norm(), run.map_sums, training)
    run.convolve(FEATURES, features)


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    images, image_norm, map_norm = saved[0], saved[1].clone(), saved[2].clone()  # they get SHIFT and TILT
    grad, training = grads[0].contiguous(), problem.training
    run, d_images = _Launches(problem, images, image_norm, map_norm), empty(*images.shape)
    d_tokens, d_weight, *d_norms = [empty(*each.shape) for each in problem[:6]]
    run.convolve(SUMS, grad)
    settle_gradients[1](map_norm, *d_norms[2:], run.map_sums, training)
    run.convolve(GRADIENTS, grad, d_images)
    d_weight.view(-1).index_copy_(0, run.tables.orders[0], run.weight_sums.rows.sum(0)[: d_weight.numel()])
    d_strip = Scratch(run.image.cells * LANES)
    unsplice[run.parts](d_tokens, Own(run.image_sums.values), d_images, run.image, run.strips, d_strip)
    settle_gradients[1](image_norm, *d_norms[:2], run.image_sums, training)
    if training:
        follow_statistics[run.parts](d_tokens, run.image)
    return [d_tokens, d_weight, *d_norms]
