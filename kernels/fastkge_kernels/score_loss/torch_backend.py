"""The loss in PyTorch, a chunk of queries at a time.

The forward pass turns each chunk's scores into gradients while they are in cache, so that no scores are kept
and the backward pass only scales.
"""

from typing import Any

import torch
from torch import Tensor

from fastkge_kernels.backend import product_dtype
from fastkge_kernels.score_loss.problem import SCHEMA, WEIGHTS, Problem
from fastkge_kernels.score_loss.torch_candidates import Candidates, Own, Paired, Shared, Table
from fastkge_kernels.score_loss.torch_labels import positives_and_masked
from fastkge_kernels.score_loss.torch_losses import sigmoid_loss, softmax_loss
from fastkge_kernels.score_loss.torch_metrics import add_gradients, similarities

_CHUNK_SCORES = 1 << 22
_LEAST_CHUNK = 32  # fewer queries would leave the products waiting for the table to stream by


def score_loss(problem: Problem) -> Tensor:
    if problem.targets is not None and problem.negatives is not None and problem.negatives.ndim == 1:
        problem = _with_touched_rows(problem, problem.targets, problem.negatives)
    differentiate = torch.is_grad_enabled() and any(
        weight is not None and weight.requires_grad for weight in problem.weights()
    )
    total: Tensor = _sum_and_gradients(*problem, differentiate)[0]
    return total / problem.divisor()


def _with_touched_rows(problem: Problem, targets: Tensor, negatives: Tensor) -> Problem:
    """The same problem on a table of the B targets followed by the X shared negatives."""
    rows = torch.cat([targets, negatives])
    places = torch.arange(rows.shape[0], device=rows.device)
    if (
        rows.is_cpu
        and not torch.compiler.is_compiling()
        and len(rows) == len(problem.entities)
        and rows.equal(places)
    ):
        return problem
    return problem._replace(
        entities=problem.entities.index_select(0, rows).float(),
        bias=None if problem.bias is None else problem.bias.index_select(0, rows),
        targets=places[: targets.shape[0]],
        negatives=places[targets.shape[0] :],
        entity_ids=problem.ids_of(rows),
    )


@torch.library.custom_op(
    "fastkge::score_loss_chunked", mutates_args=(), schema=f"({SCHEMA}, bool differentiate) -> Tensor[]"
)
def _sum_and_gradients(*arguments: Any) -> list[Tensor]:
    """The undivided loss and, if asked, its gradient for each weight that is given."""
    problem = Problem(*arguments[:-1])
    _check_rows(problem)
    with torch.autocast(problem.vectors.device.type, enabled=False):
        return _run_chunks(problem, differentiate=arguments[-1])


def _check_rows(problem: Problem) -> None:
    """The gathered inner product does not check its indices."""
    for name, rows in ("targets", problem.targets), ("negatives", problem.negatives):
        if rows is not None and rows.numel():
            lowest, highest = map(int, rows.aminmax())
            if lowest < 0 or highest >= len(problem.entities):
                raise IndexError(f"{name} span {lowest} to {highest}, outside {len(problem.entities)} rows")


def _run_chunks(problem: Problem, differentiate: bool) -> list[Tensor]:
    dtype, squared = product_dtype(problem.precision), problem.metric == "l2"

    def operand(weight: Tensor) -> Tensor:
        """Norms must come from the same rounded numbers as the products that they cancel against."""
        return (weight.to(dtype) if squared else weight).float().contiguous()

    vectors, table = operand(problem.vectors), Table(operand(problem.entities), dtype)
    normals = None if problem.normals is None else operand(problem.normals)
    offsets = vectors.new_full((len(table.entities),), problem.margin)
    if problem.bias is not None:
        offsets += problem.bias
    if squared:
        offsets -= torch.linalg.vecdot(table.entities, table.entities)
    total, grad_vectors = vectors.new_zeros(()), torch.zeros_like(vectors)
    grad_normals = None if normals is None else torch.zeros_like(normals)
    loss = sigmoid_loss if problem.loss == "sigmoid" else softmax_loss

    step = _chunk_size(problem, table)
    for first in range(0, len(vectors), step):
        chunk = slice(first, first + step)
        q, w = vectors[chunk], None if normals is None else normals[chunk]
        groups = _candidates(problem, table, chunk)
        scored = [similarities(problem.metric, q, w, group) for group in groups]
        widths = [values.shape[1] for values, _ in scored]
        scores = scored[0][0] if len(groups) == 1 else q.new_empty(len(q), sum(widths))
        for group, (values, _), part in zip(groups, scored, scores.split(widths, 1), strict=True):
            torch.add(values, group.pick(offsets), out=part)
        chunk_total, grad = loss(problem, scores, *positives_and_masked(problem, chunk))
        total += chunk_total
        if not differentiate:
            continue
        totals = grad_vectors[chunk], None if grad_normals is None else grad_normals[chunk]
        for group, g, (_, projections) in zip(groups, grad.split(widths, 1), scored, strict=True):
            add_gradients(problem.metric, q, w, group, projections, g, *totals)
            if squared or problem.bias is not None:
                group.add_score_grads(g)

    if not differentiate:
        return [total]
    if squared:
        table.grad.addcmul_(table.score_grads[:, None], table.entities, value=-2)
    gradients = grad_vectors, grad_normals, table.grad, None if problem.bias is None else table.score_grads
    return [total, *(gradient for gradient in gradients if gradient is not None)]


def _chunk_size(problem: Problem, table: Table) -> int:
    columns = problem.candidate_count()
    if table.is_small_for(columns) and problem.negatives is not None and problem.negatives.ndim == 2:
        columns = max(columns, len(table.entities))
    return max(_LEAST_CHUNK, _CHUNK_SCORES // columns)


def _candidates(problem: Problem, table: Table, chunk: slice) -> list[Candidates]:
    """The groups whose scores, side by side, make the chunk's columns."""
    targets, negatives = problem.targets, problem.negatives
    if negatives is None or targets is None:
        return [Shared(table, 0)]
    if negatives.ndim == 1:
        return [Paired(table, targets[chunk, None]), Shared(table, len(targets))]
    return [Own(table, torch.cat([targets[chunk, None], negatives[chunk]], 1))]


@_sum_and_gradients.register_fake
def _(*arguments: Any) -> list[Tensor]:
    problem = Problem(*arguments[:-1])
    shapes = [weight.shape for weight in problem.weights() if weight is not None and arguments[-1]]
    return [problem.vectors.new_empty(shape, dtype=torch.float32) for shape in [(), *shapes]]


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.given = [weight is not None for weight in inputs[:WEIGHTS]] + [False] * (len(inputs) - WEIGHTS)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    gradients = iter(ctx.saved_tensors)
    return tuple(next(gradients) * grads[0] if given else None for given in ctx.given)


_sum_and_gradients.register_autograd(_scale_gradients, setup_context=_save_gradients)
