"""Bias, dropout, batch norm and ReLU after the product, and their gradients.

In every kernel a program owns BLOCK_D columns of every `parts`-th block of rows. Sums over the batch go
through a buffer with one row a part, which the next launch reduces.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.batch_norm import BatchNorm
from fastkge_kernels.common.triton.batch_norm import (
    load_channels,
    observe,
    settle_statistics,
    store_moments,
    sum_parts,
)
from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.common.triton.tiles import to_storage

BLOCK_B = tl.constexpr(8)
BLOCK_D = tl.constexpr(32)
PARTS = tl.constexpr(64)


@triton.jit
def _columns():
    return tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)


@triton.jit
def _tile(block, column, batch, dim):
    """Offsets into [B, d], and which of them exist."""
    row = tl.cast(block, tl.int64) * BLOCK_B + tl.arange(0, BLOCK_B)[:, None]
    return row * dim + column[None, :], (row < batch) & (column < dim)[None, :]


@triton.jit
def _dropout_factor(keep, keep_scale, at, valid):
    if keep is not None:
        valid = valid & tl.load(keep + at, valid, 0)
    return tl.where(valid, keep_scale, 0.0)


@triton.jit(do_not_specialize=["batch", "splits"])
def projection_moments(products, bias, keep, hidden, moments, keep_scale, batch, dim, splits):
    column = _columns()
    shift = tl.load(bias + column, column < dim, 0.0).to(tl.float32)
    counts = tl.zeros((BLOCK_B, BLOCK_D), tl.float32)
    means, squares = tl.zeros_like(counts), tl.zeros_like(counts)
    for block in range(tl.program_id(0), tl.cdiv(batch, BLOCK_B), tl.num_programs(0)):
        at, valid = _tile(block, column, batch, dim)
        total = tl.zeros_like(counts)
        # Several splits at a time, so that their loads are in flight together.
        for first in range(0, splits, 16):
            split = first + tl.arange(0, 16)[:, None, None]
            split_at = split.to(tl.int64) * batch * dim + at[None, :, :]
            total += tl.sum(tl.load(products + split_at, (split < splits) & valid[None, :, :], 0.0), axis=0)
        total = (total + shift[None, :]) * _dropout_factor(keep, keep_scale, at, valid)
        tl.store(hidden + at, total, valid)
        counts, means, squares = observe(total, valid, counts, means, squares)
    store_moments(moments, tl.program_id(0), dim, column, counts, means, squares)


@triton.jit(do_not_specialize=["batch"])
def projection_activate(
    hidden, moments, gamma, beta, running_mean, running_var, statistics, queries, batch, dim,
    TRAINING: tl.constexpr,
):  # fmt: skip
    part, parts, column = tl.program_id(0), tl.num_programs(0), _columns()
    mean, rstd = settle_statistics(
        moments, parts, running_mean, running_var, statistics, dim, column, part == 0, TRAINING, PARTS
    )
    gain, shift = load_channels(gamma, beta, dim, column)
    for block in range(part, tl.cdiv(batch, BLOCK_B), parts):
        at, valid = _tile(block, column, batch, dim)
        normed = (tl.load(hidden + at, valid, 0.0) - mean[None, :]) * (rstd * gain)[None, :] + shift[None, :]
        tl.store(queries + at, tl.where(normed < 0, 0.0, normed), valid)


@triton.jit
def _upstream(grad_queries, queries, hidden, mean, rstd, at, valid):
    """The gradient before the ReLU, and the standardised input of the batch norm."""
    grad = tl.load(grad_queries + at, valid, 0.0).to(tl.float32)
    grad = tl.where(tl.load(queries + at, valid, 0.0) > 0, grad, 0.0)
    return grad, (tl.load(hidden + at, valid, 0.0) - mean[None, :]) * rstd[None, :]


@triton.jit(do_not_specialize=["batch"])
def projection_gradient_sums(grad_queries, queries, hidden, statistics, keep, sums, keep_scale, batch, dim):
    """With gradient g, standardised x and dropout factor k: Σg, Σgx, and for the bias Σkg, Σk and Σkx."""
    column = _columns()
    mean, rstd = load_channels(statistics, statistics + dim, dim, column)
    g = tl.zeros((BLOCK_B, BLOCK_D), tl.float32)
    gx, kg, k, kx = tl.zeros_like(g), tl.zeros_like(g), tl.zeros_like(g), tl.zeros_like(g)
    for block in range(tl.program_id(0), tl.cdiv(batch, BLOCK_B), tl.num_programs(0)):
        at, valid = _tile(block, column, batch, dim)
        grad, standard = _upstream(grad_queries, queries, hidden, mean, rstd, at, valid)
        factor = _dropout_factor(keep, keep_scale, at, valid)
        g += grad
        gx += grad * standard
        kg += factor * grad
        k += factor
        kx += factor * standard
    sums += tl.program_id(0) * 5 * dim + column
    tl.store(sums, tl.sum(g, axis=0), column < dim)
    tl.store(sums + dim, tl.sum(gx, axis=0), column < dim)
    tl.store(sums + 2 * dim, tl.sum(kg, axis=0), column < dim)
    tl.store(sums + 3 * dim, tl.sum(k, axis=0), column < dim)
    tl.store(sums + 4 * dim, tl.sum(kx, axis=0), column < dim)


@triton.jit(do_not_specialize=["batch"])
def projection_activate_backward(
    grad_queries, queries, hidden, statistics, gamma, keep, sums,
    grad_product, grad_bias, grad_gamma, grad_beta, keep_scale, batch, dim, TRAINING: tl.constexpr,
):  # fmt: skip
    part, parts, column = tl.program_id(0), tl.num_programs(0), _columns()
    mean, rstd = load_channels(statistics, statistics + dim, dim, column)
    gain = rstd * tl.load(gamma + column, column < dim, 0.0).to(tl.float32)
    g = sum_parts(sums, parts, 5 * dim, dim, column, PARTS)
    gx = sum_parts(sums + dim, parts, 5 * dim, dim, column, PARTS)
    if part == 0:
        kg = sum_parts(sums + 2 * dim, parts, 5 * dim, dim, column, PARTS)
        if TRAINING:
            if keep is None:
                # The batch mean absorbs the bias. Adam would amplify the rounding error of the formula.
                kg = tl.zeros_like(kg)
            else:
                k = sum_parts(sums + 3 * dim, parts, 5 * dim, dim, column, PARTS)
                kx = sum_parts(sums + 4 * dim, parts, 5 * dim, dim, column, PARTS)
                kg -= (g * k + gx * kx) / batch
        tl.store(grad_bias + column, gain * kg, column < dim)
        tl.store(grad_gamma + column, gx, column < dim)
        tl.store(grad_beta + column, g, column < dim)
    for block in range(part, tl.cdiv(batch, BLOCK_B), parts):
        at, valid = _tile(block, column, batch, dim)
        grad, standard = _upstream(grad_queries, queries, hidden, mean, rstd, at, valid)
        if TRAINING:
            grad -= (g / batch)[None, :] + standard * (gx / batch)[None, :]
        grad *= gain[None, :] * _dropout_factor(keep, keep_scale, at, valid)
        tl.store(grad_product + at, to_storage(grad, grad_product), valid)


def activate(
    products: Tensor, bias: Tensor, norm: BatchNorm, keep: Tensor | None, keep_scale: float, training: bool,
    queries: Tensor, hidden: Tensor, statistics: Tensor,
) -> None:  # fmt: skip
    """From partial products [splits, B, d], fill the queries, the batch norm's input, and its statistics."""
    (splits, batch, dim), device = products.shape, products.device
    grid = _grid(batch, dim, device)
    moments = products.new_empty(grid[0], 3, dim)
    launch(
        projection_moments,
        grid,
        device,
        products,
        bias,
        keep,
        hidden,
        moments,
        keep_scale,
        batch,
        dim,
        splits,
    )
    launch(
        projection_activate, grid, device, hidden, moments, *norm, statistics, queries, batch, dim, training
    )


def activate_backward(
    grad_queries: Tensor, queries: Tensor, hidden: Tensor, statistics: Tensor, gamma: Tensor,
    keep: Tensor | None, keep_scale: float, training: bool, dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the product (in `dtype`), the bias, and the batch norm's weight and bias."""
    (batch, dim), device = hidden.shape, hidden.device
    grid = _grid(batch, dim, device)
    sums = hidden.new_empty(grid[0], 5, dim)
    grads = (
        torch.empty_like(hidden, dtype=dtype),
        hidden.new_empty(dim),
        hidden.new_empty(dim),
        hidden.new_empty(dim),
    )
    saved = grad_queries, queries, hidden, statistics
    launch(projection_gradient_sums, grid, device, *saved, keep, sums, keep_scale, batch, dim)
    launch(
        projection_activate_backward,
        grid,
        device,
        *saved,
        gamma,
        keep,
        sums,
        *grads,
        keep_scale,
        batch,
        dim,
        training,
        maxnreg=128,  # left to itself, ptxas spills on sm_80 to stay at 56
    )
    return grads


def _grid(batch: int, dim: int, device: torch.device) -> tuple[int, int]:
    parts = min(triton.cdiv(batch, BLOCK_B.value), PARTS.value, device_limits(device).multiprocessors)
    return parts, triton.cdiv(dim, BLOCK_D.value)
