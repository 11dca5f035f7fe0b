"""The launches of the forward and the backward pass, five each. All tensors are contiguous."""

import torch
import triton
from torch import Tensor

from fastkge_kernels.batch_norm import BatchNorm
from fastkge_kernels.launch import device_limits, launch
from fastkge_kernels.multiscale_conv.kernels import image as image_kernels
from fastkge_kernels.multiscale_conv.kernels import maps as map_kernels
from fastkge_kernels.multiscale_conv.kernels.geometry import PARTS, Geometry

Dropout = tuple[Tensor | None, float]


def forward(
    tokens: Tensor, weight: Tensor, image_norm: BatchNorm, map_norm: BatchNorm,
    image_dropout: Dropout, map_dropout: Dropout, training: bool, shape: Geometry,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The features, the image that the filters read, and the statistics of both batch norms."""
    batch, device = len(tokens), tokens.device
    (image_keep, image_scale), (map_keep, map_scale) = image_dropout, map_dropout
    image_parts, map_grid = _grids(batch, shape, device)
    dtype = torch.bfloat16 if shape.bf16 else torch.float32

    image = tokens.new_empty(batch, shape.channels, shape.cells, dtype=dtype)
    moments = _floats(device, image_parts, 3, shape.channels)
    image_statistics = _floats(device, 2, shape.channels)
    if training:
        launch(image_kernels.image_moments, (image_parts,), device, tokens, moments, batch, shape.constant)
    launch(
        image_kernels.image_splice, (image_parts,), device,
        tokens, moments, *image_norm, image_keep, image_statistics, image,
        image_scale, batch, training, shape.constant,
    )  # fmt: skip

    features = image.new_empty(batch, shape.positions * shape.filters)
    moments, map_statistics = _floats(device, map_grid[0], 3, shape.maps), _floats(device, 2, shape.maps)
    if training:
        launch(map_kernels.map_moments, map_grid, device, image, weight, moments, batch, shape.constant)
    launch(
        map_kernels.map_statistics, _reduction_grid(shape), device,
        moments, map_norm.running_mean, map_norm.running_var, map_statistics,
        map_grid[0], shape.maps, training,
    )  # fmt: skip
    launch(
        map_kernels.map_features, map_grid, device,
        image, weight, map_statistics, map_norm.weight, map_norm.bias, map_keep, features,
        map_scale, batch, shape.constant,
    )  # fmt: skip
    return features, image, image_statistics, map_statistics


def backward(
    grad_features: Tensor, tokens: Tensor, weight: Tensor,
    image_gamma: Tensor, map_gamma: Tensor, map_beta: Tensor,
    image: Tensor, image_statistics: Tensor, map_statistics: Tensor,
    image_dropout: Dropout, map_dropout: Dropout, training: bool, shape: Geometry,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the tokens, the weight, and each batch norm's weight and bias."""
    batch, device = len(tokens), tokens.device
    (image_keep, image_scale), (map_keep, map_scale) = image_dropout, map_dropout
    image_parts, map_grid = _grids(batch, shape, device)
    map_parts = map_grid[0]

    recomputed = grad_features, image, weight, map_statistics, map_gamma, map_beta, map_keep
    sums = _floats(device, map_parts, 2, shape.maps)
    grad_map_norm = [_floats(device, shape.maps) for _ in range(2)]
    grad_patches = image.new_empty(batch, shape.filter_blocks, shape.taps, shape.cells)
    weight_sums = _floats(device, map_parts, *weight.shape)
    launch(
        map_kernels.map_gradient_sums, map_grid, device, *recomputed, sums, map_scale, batch, shape.constant
    )
    launch(
        map_kernels.map_norm_gradients,
        _reduction_grid(shape),
        device,
        sums,
        *grad_map_norm,
        map_parts,
        shape.maps,
    )
    launch(
        map_kernels.map_backward, map_grid, device,
        *recomputed, *grad_map_norm, grad_patches, weight_sums, map_scale, batch, training, shape.constant,
        maxnreg=168 if shape.bf16 else None,  # three programs a multiprocessor
    )  # fmt: skip

    grad_normed = _floats(device, shape.channels, batch, shape.cells)
    sums = _floats(device, image_parts, 2, shape.channels)
    grad_image_norm = [_floats(device, shape.channels) for _ in range(2)]
    grads = [torch.empty_like(tokens), _floats(device, *weight.shape), *grad_image_norm]
    launch(
        image_kernels.image_fold, (image_parts, shape.channels), device,
        grad_patches, tokens, image_statistics, image_keep, grad_normed, sums,
        image_scale, batch, shape.constant,
        num_warps=8,
    )  # fmt: skip
    launch(
        image_kernels.image_backward, (image_parts,), device,
        grad_normed, tokens, image_statistics, image_gamma, sums, weight_sums,
        *grads, batch, map_parts, training, image_keep is not None, shape.constant,
    )  # fmt: skip
    return [*grads, *grad_map_norm]


def _grids(batch: int, shape: Geometry, device: torch.device) -> tuple[int, tuple[int, int, int]]:
    """How many programs share the image, and the grid of the convolutions."""
    multiprocessors = device_limits(device).multiprocessors
    image_parts = min(
        triton.cdiv(batch * shape.cells, image_kernels.BLOCK.value), 2 * multiprocessors, PARTS.value
    )
    # In bf16, three programs fit a multiprocessor's registers together, so the grid is one wave.
    map_parts = max(1, 3 * multiprocessors // (shape.sizes * shape.filter_blocks))
    return image_parts, (min(batch * shape.tiles, map_parts, PARTS.value), shape.sizes, shape.filter_blocks)


def _reduction_grid(shape: Geometry) -> tuple[int]:
    return (triton.cdiv(shape.maps, map_kernels.BLOCK_M.value),)


def _floats(device: torch.device, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=device)
