"""The multi-scale convolution on Triton kernels: five launches each way."""

import torch
import triton
from torch import Tensor

from fastkge_kernels.common.backends import product_dtype
from fastkge_kernels.common.batch_norm import BatchNorm, contiguous_norm
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.ops.multiscale_conv.problem import Problem
from fastkge_kernels.ops.multiscale_conv.triton import image as image_kernels
from fastkge_kernels.ops.multiscale_conv.triton import maps as map_kernels
from fastkge_kernels.ops.multiscale_conv.triton.geometry import PARTS, Geometry, geometry


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The features, the image that the filters read, and the statistics of both batch norms."""
    tokens, layout = problem.tokens, problem.layout()
    features = tokens.new_empty(tokens.shape[0], layout.features, dtype=product_dtype(problem.precision))
    statistics = (_floats(tokens.device, 2, size) for size in (layout.channels, layout.maps))
    return [features, features.new_empty(tokens.shape[0], layout.channels, 2 * layout.dim), *statistics]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    with contiguous_norm(problem.image_norm()) as image_norm, contiguous_norm(problem.map_norm()) as map_norm:
        _forward(problem, image_norm, map_norm, outputs)


def _forward(problem: Problem, image_norm: BatchNorm, map_norm: BatchNorm, outputs: list[Tensor]) -> None:
    features, image, image_statistics, map_statistics = outputs
    tokens, weight, training = problem.tokens.contiguous(), problem.weight.contiguous(), problem.training
    batch, device, shape = len(tokens), tokens.device, geometry(problem.layout(), problem.precision == "bf16")
    image_parts, map_grid = _grids(batch, shape, device)

    moments = _floats(device, image_parts, 3, shape.channels)
    if training:
        launch(image_kernels.image_moments, (image_parts,), device, tokens, moments, batch, shape.constant)
    launch(
        image_kernels.image_splice, (image_parts,), device,
        tokens, moments, *image_norm, problem.image_keep, image_statistics, image,
        problem.image_scale, batch, training, shape.constant,
    )  # fmt: skip

    moments = _floats(device, map_grid[0], 3, shape.maps)
    if training:
        launch(map_kernels.map_moments, map_grid, device, image, weight, moments, batch, shape.constant)
    launch(
        map_kernels.map_statistics, _reduction_grid(shape), device,
        moments, map_norm.running_mean, map_norm.running_var, map_statistics,
        map_grid[0], shape.maps, training,
    )  # fmt: skip
    launch(
        map_kernels.map_features, map_grid, device,
        image, weight, map_statistics, map_norm.weight, map_norm.bias, problem.map_keep, features,
        problem.map_scale, batch, shape.constant,
    )  # fmt: skip


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    (image, image_statistics, map_statistics), training = saved, problem.training
    grad_features, tokens, weight, image_gamma, _, map_gamma, map_beta = (
        each.contiguous() for each in (grads[0], *problem[:6])
    )
    batch, device, shape = len(tokens), tokens.device, geometry(problem.layout(), problem.precision == "bf16")
    image_parts, map_grid = _grids(batch, shape, device)
    map_parts = map_grid[0]

    recomputed = grad_features, image, weight, map_statistics, map_gamma, map_beta, problem.map_keep
    sums = _floats(device, map_parts, 2, shape.maps)
    grad_map_norm = [_floats(device, shape.maps) for _ in range(2)]
    grad_patches = image.new_empty(batch, shape.filter_blocks, shape.taps, shape.cells)
    weight_sums = _floats(device, map_parts, *weight.shape)
    launch(
        map_kernels.map_gradient_sums,
        map_grid,
        device,
        *recomputed,
        sums,
        problem.map_scale,
        batch,
        shape.constant,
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
        *recomputed, *grad_map_norm, grad_patches, weight_sums,
        problem.map_scale, batch, training, shape.constant,
        maxnreg=168 if shape.bf16 else None,  # three programs a multiprocessor
    )  # fmt: skip

    grad_normed = _floats(device, shape.channels, batch, shape.cells)
    sums = _floats(device, image_parts, 2, shape.channels)
    grad_image_norm = [_floats(device, shape.channels) for _ in range(2)]
    grads = [torch.empty_like(tokens), _floats(device, *weight.shape), *grad_image_norm]
    launch(
        image_kernels.image_fold, (image_parts, shape.channels), device,
        grad_patches, tokens, image_statistics, problem.image_keep, grad_normed, sums,
        problem.image_scale, batch, shape.constant,
        num_warps=8,
    )  # fmt: skip
    launch(
        image_kernels.image_backward, (image_parts,), device,
        grad_normed, tokens, image_statistics, image_gamma, sums, weight_sums,
        *grads, batch, map_parts, training, problem.image_keep is not None, shape.constant,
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
