"""`score_loss` on a CPU.

A query's own candidates are scored pair by pair, and shared ones by a plain product. One kernel turns a row
of scores into its loss and its gradients. If all rows fit a buffer, the backward pass multiplies those.
Otherwise the forward pass does, a chunk of queries at a time, so that no product is computed twice.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision, product_dtype
from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Own, Scratch, floats, optional, parts_for
from fastkge_kernels.common.cpu.products import multiply
from fastkge_kernels.common.cpu.rows import checked_run, fetch_rows, grouped
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.score_loss.cpu.gradients import (
    LISTED,
    Table,
    finish_queries,
    finish_table,
    pull_signs,
)
from fastkge_kernels.ops.score_loss.cpu.losses import Candidates, Labels, Products, losses, prepare
from fastkge_kernels.ops.score_loss.cpu.roles import drawn_for
from fastkge_kernels.ops.score_loss.problem import Problem
from fastkge_kernels.scoring.cpu.known import known_of
from fastkge_kernels.scoring.cpu.pairs import Partners, asked_of, cached_rows, pair_scores
from fastkge_kernels.scoring.types import Queries

CHUNK_SCORES = 1 << 22
_LEAST_CHUNK = 64  # fewer queries would leave the products waiting for the table to stream by


class _Plan(NamedTuple):
    batch: int
    width: int
    own: int
    shared: int
    chunk: int  # queries
    precision: Precision
    dtype: torch.dtype


class _Buffers(NamedTuple):
    """What the passes hand on. Gradients are those of the undivided loss."""

    rows: Tensor  # this and the next as in `Candidates`
    own_gradients: Tensor
    row_sums: Tensor
    column_sums: Tensor
    rounded_vectors: Tensor
    rounded_rows: Tensor
    # The products of one chunk or, if the forward pass has multiplied them already, the three pulls.
    last: list[Tensor]


def _buffers(tensors: list[Tensor]) -> _Buffers:
    return _Buffers._make([*tensors[:6], tensors[6:]])


def _plan(problem: Problem) -> _Plan:
    negatives, count, (batch, width) = problem.negatives, problem.candidate_count(), problem.vectors.shape
    own = 0 if negatives is None else 1 if negatives.ndim == 1 else count
    chunk = max(_LEAST_CHUNK, CHUNK_SCORES // (count - own)) if count > own else max(1, batch)
    # A bf16 product's result is rounded too, which would swamp a small distance between long vectors.
    rounds = problem.precision == "bf16" and (problem.metric != "dot" or count == own)
    precision = "int16" if rounds else problem.precision
    return _Plan(batch, width, own, count - own, chunk, precision, product_dtype(precision))


def _new_products(problem: Problem, plan: _Plan) -> list[Tensor]:
    queries, projected = min(plan.batch, plan.chunk), problem.metric == "l2" and problem.normals is not None
    return [empty(queries, plan.shared, dtype=plan.dtype), empty(queries if projected else 0, plan.shared)]


def _new_pulls(problem: Problem, plan: _Plan) -> list[Tensor]:
    """For the queries, their normals and the shared rows. The last stays in float32 if chunks add to it."""
    queries = plan.batch if plan.shared else 0
    first = [
        empty(count, plan.width, dtype=plan.dtype)
        for count in (queries, 0 if problem.normals is None else queries)
    ]
    return [
        *first,
        empty(plan.shared, plan.width, dtype=plan.dtype if plan.batch <= plan.chunk else torch.float32),
    ]


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The loss, then the `_Buffers`."""
    batch, width, own, shared, chunk, precision, _ = plan = _plan(problem)
    summed = saving and (problem.bias is not None or problem.metric == "l2")
    return [
        empty(),
        empty(batch * own + shared, dtype=torch.int64),
        empty(batch, own),
        empty(batch if saving else 0, 3),
        empty(shared if summed else 0),
        *(
            empty(count if precision == "bf16" else 0, width, dtype=torch.bfloat16)
            for count in (batch, shared)
        ),
        *(_new_pulls if saving and batch > chunk else _new_products)(problem, plan),
    ]


def _operands(problem: Problem, plan: _Plan, buffers: _Buffers, table: Tensor) -> tuple[Queries, Tensor]:
    """The two sides of the product. A step's negatives are a run of rows that it has fetched already."""
    if plan.precision == "bf16":
        return Queries(buffers.rounded_vectors), buffers.rounded_rows
    queries = Queries(floats(problem.vectors), problem.metric, floats(problem.normals))
    negatives = problem.negatives
    if negatives is None or not plan.shared:
        return queries, table
    first = checked_run("negatives", negatives, table.shape[0])
    if first is None:
        return queries, fetch_rows(table, negatives, empty(plan.shared, plan.width))
    return queries, table[first : first + plan.shared]


def _list_rows(problem: Problem, plan: _Plan, rows: Tensor) -> None:
    targets, negatives = problem.targets, problem.negatives
    checked_run("targets", targets, problem.entities.shape[0])
    checked_run("negatives", negatives, problem.entities.shape[0])
    if targets is None or negatives is None:
        torch.arange(plan.shared, out=rows)
    elif negatives.ndim == 1:
        torch.cat([targets, negatives], out=rows)
    else:
        torch.cat([targets[:, None], negatives], 1, out=rows.view(plan.batch, plan.own))


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    plan, asked, table = _plan(problem), asked_of(problem.queries()), floats(problem.entities)
    buffers, count = _buffers(outputs[1:]), plan.own + plan.shared
    _list_rows(problem, plan, buffers.rows)
    candidates = Candidates(
        table, floats(problem.bias), problem.margin, optional(problem.entity_ids, torch.int64),
        buffers.rows, plan.own, plan.shared, buffers.own_gradients, empty(plan.shared),
    )  # fmt: skip
    parts = parts_for(buffers.rows.shape[0], plan.width)
    prepare[parts](asked, candidates, buffers.rounded_vectors, buffers.rounded_rows)

    (queries, rows), pulling = _operands(problem, plan, buffers, table), saving and plan.batch > plan.chunk
    products = _new_products(problem, plan) if pulling else buffers.last
    labels = Labels(
        optional(problem.targets, torch.int64), known_of(problem.known()), problem.loss == "softmax",
        problem.negative_weight(), problem.smoothing, problem.label_floor(),
    )  # fmt: skip
    parts, total = parts_for(min(plan.batch, plan.chunk), count), 0.0
    sums, column_sums = empty(parts, dtype=torch.float64), empty(parts, buffers.column_sums.shape[0])
    room = drawn_for(count - 1 if plan.own else 0), Scratch(count), Scratch(count)
    for first in range(0, max(1, plan.batch), plan.chunk):
        run, some = slice(first, min(first + plan.chunk, plan.batch)), queries
        if plan.batch > plan.chunk:
            some, products = queries.select(run), [each[: run.stop - first] for each in products]
        if plan.shared:
            _score_shared(plan, some, rows, *products)
        given = Products(first, run.stop, products[0], products[1], Own(column_sums), buffers.row_sums)
        losses[parts](sums, asked, candidates, given, labels, *room)
        total += sum(sums.tolist())
        if column_sums.numel():
            torch.add(column_sums.sum(0), buffers.column_sums if first else 0, out=buffers.column_sums)
        if pulling:
            _pull(
                plan,
                some,
                rows,
                products,
                [buffers.last[0][run], buffers.last[1][run], buffers.last[2]],
                first > 0,
            )
    outputs[0].fill_(total / problem.divisor())


def _score_shared(plan: _Plan, queries: Queries, rows: Tensor, products: Tensor, projections: Tensor) -> None:
    if queries.metric == "l1":
        pair_scores(queries, rows, products)
        return
    multiply(queries.vectors, rows.T, plan.precision, products)
    if queries.normals is not None:
        multiply(queries.normals, rows.T, plan.precision, projections)


def _pull(
    plan: _Plan, queries: Queries, rows: Tensor, products: list[Tensor], pulls: list[Tensor], add: bool
) -> None:
    """Store the pulls of some queries and of their normals, and store or `add` that of the shared rows."""
    gradients, projected = products
    if queries.metric != "l1":
        multiply(gradients, rows, plan.precision, pulls[0])
        multiply(gradients.T, queries.vectors, plan.precision, pulls[2], add)
        if queries.normals is not None:
            multiply(projected, rows, plan.precision, pulls[1])
            multiply(projected.T, queries.normals, plan.precision, pulls[2], add=True)
        return
    asked, no_rows = asked_of(queries), optional(None, torch.int64)
    batch, count, block = asked.batch, plan.shared, cached_rows(asked.width)
    candidates = Partners(rows, no_rows, count, gradients, 1, 1.0)
    pull_signs[parts_for(batch, rows.numel())](
        *pulls[:2], asked.vectors, batch, count, asked, candidates, block, False
    )
    askers = Partners(asked.vectors, no_rows, batch, gradients, count, 1.0)
    pull_signs[parts_for(count, batch * asked.width)](
        pulls[2], None, rows, count, 1, asked, askers, block, add
    )


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    plan, asked, table = _plan(problem), asked_of(problem.queries()), floats(problem.entities)
    buffers, count = _buffers(saved), table.shape[0]
    pulls = buffers.last if plan.batch > plan.chunk else _new_pulls(problem, plan)
    if plan.batch <= plan.chunk and plan.shared:
        _pull(plan, *_operands(problem, plan, buffers, table), buffers.last, pulls, False)

    found = [None if weight is None else empty(*weight.shape) for weight in problem.weights()]
    own = Partners(
        table, buffers.rows, plan.own, buffers.own_gradients, 1, float(grads[0]) / problem.divisor()
    )
    parts = parts_for(plan.batch, (1 + plan.own) * plan.width)
    finish_queries[parts](*found[:2], *pulls[:2], buffers.row_sums, asked, own)
    rows = Table(table, count, found[2], found[3], grouped(buffers.rows, count))
    parts = parts_for(count, plan.width * (1 + plan.batch * plan.own // count))
    finish_table[parts](
        rows, pulls[2], buffers.column_sums, asked, own, Scratch(LISTED, torch.int64), Scratch(LISTED)
    )
    return found
