"""L1 distances and their gradients in PyTorch, a cache-sized block of differences at a time.

`vectors` and `normals` are [B, d] and `entities` is [N, d], all float32. Each query meets every entity, or
with `rows` [B, X] only its own.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastkge_kernels.onednn import linear

_CPU_BLOCK, _ACCELERATOR_BLOCK = 1 << 17, 1 << 25  # differences held at once


def distances(vectors: Tensor, normals: Tensor | None, entities: Tensor, rows: Tensor | None) -> Tensor:
    """‖q − e + (w·e) w‖₁, as [B, N] or [B, X]."""
    result = vectors.new_empty(len(vectors), len(entities) if rows is None else rows.shape[1])
    for queries, columns, _, _, differences in _blocks(vectors, normals, entities, rows):
        result[queries, columns] = differences.abs_().sum(-1)
    return result


def add_gradients(
    grad: Tensor,
    vectors: Tensor,
    normals: Tensor | None,
    entities: Tensor,
    rows: Tensor | None,
    totals: tuple[Tensor, Tensor | None, Tensor],
) -> None:
    """Add the gradients of `(grad * distances).sum()` to `totals`: for vectors, normals and entities."""
    grad_vectors, grad_normals, grad_entities = totals
    for queries, columns, block, projections, differences in _blocks(vectors, normals, entities, rows):
        pulls = differences.sign_().mul_(grad[queries, columns, None])
        grad_vectors[queries] += pulls.sum(1)
        if normals is not None and grad_normals is not None and projections is not None:
            slopes = pulls @ normals[queries, :, None]
            grad_normals[queries] += (projections.mT @ pulls + slopes.mT @ block)[:, 0]
            pulls.addcmul_(slopes, normals[queries, None], value=-1)
        if rows is None:
            grad_entities[columns] -= pulls.sum(0)
        else:
            grad_entities.index_add_(0, rows[queries, columns].flatten(), pulls.flatten(0, 1).neg_())


def _blocks(
    vectors: Tensor, normals: Tensor | None, entities: Tensor, rows: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor, Tensor | None, Tensor]]:
    """For each block: its queries, its columns, its entities, w·e [b, x, 1], and q − P e [b, x, d]."""
    count = len(entities) if rows is None else rows.shape[1]
    pairs = max(1, (_CPU_BLOCK if vectors.is_cpu else _ACCELERATOR_BLOCK) // vectors.shape[1])
    column_step = max(1, min(count, pairs // 8))
    query_step = pairs // column_step
    for first_column in range(0, count, column_step):
        columns = slice(first_column, first_column + column_step)
        for first_query in range(0, len(vectors), query_step):
            queries = slice(first_query, first_query + query_step)
            block = (
                entities[columns] if rows is None else functional.embedding(rows[queries, columns], entities)
            )
            differences = vectors[queries, None] - block
            projections = None
            if normals is not None:
                own = normals[queries]
                projections = linear(own, block)[:, :, None] if rows is None else block @ own[:, :, None]
                differences.addcmul_(projections, normals[queries, None])
            yield queries, columns, block, projections, differences


@torch.library.custom_op("fastkge::l1_distances", mutates_args=())
def differentiable_distances(vectors: Tensor, normals: Tensor | None, entities: Tensor) -> Tensor:
    """`distances` to every entity, with a backward pass that recomputes the differences."""
    with torch.autocast(vectors.device.type, enabled=False):
        return distances(vectors, normals, entities, None)


@differentiable_distances.register_fake
def _(vectors: Tensor, normals: Tensor | None, entities: Tensor) -> Tensor:
    return vectors.new_empty(vectors.shape[0], entities.shape[0])


@torch.library.custom_op("fastkge::l1_distances_backward", mutates_args=())
def _gradients(
    grad: Tensor, vectors: Tensor, normals: Tensor | None, entities: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    totals = torch.zeros_like(vectors), torch.zeros_like(vectors), torch.zeros_like(entities)
    with torch.autocast(vectors.device.type, enabled=False):
        add_gradients(grad, vectors, normals, entities, None, totals)
    return totals


@_gradients.register_fake
def _(
    grad: Tensor, vectors: Tensor, normals: Tensor | None, entities: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(vectors), torch.empty_like(vectors), torch.empty_like(entities)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor | None, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    vectors, normals, entities = ctx.saved_tensors
    grad_vectors, grad_normals, grad_entities = _gradients(grad, vectors, normals, entities)
    return grad_vectors, None if normals is None else grad_normals, grad_entities


differentiable_distances.register_autograd(_backward, setup_context=_save_inputs)
