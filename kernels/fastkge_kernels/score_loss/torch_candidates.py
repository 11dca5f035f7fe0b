"""Inner products between a chunk of queries and their candidates, whether shared or each query's own.

For a matrix `a` [b, d] with a row for each query, candidates `e`, and a gradient `g` [b, C]:

    inner(a)         a_i · e_ij; `exact` keeps the low bits, for a product that cancels against norms
    backward(g, a)   returns Σ_j g_ij e_ij, and adds g_ij a_i to the table's gradient for e_ij
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from fastkge_kernels.onednn import linear

# A product with the whole table beats gathering up to this many entities a candidate. Gathering is slower
# for inner products than for weighted sums, which have `embedding_bag`.
_DENSE_INNER = {torch.float32: 10, torch.bfloat16: 40}
_DENSE_SUMS = {torch.float32: 3, torch.bfloat16: 8}


class Table:
    """The float32 entities [M, d], and the gradients that chunks of queries add up for them."""

    def __init__(self, entities: Tensor, dtype: torch.dtype) -> None:
        self.entities, self.dtype = entities, dtype
        self.score_grads = entities.new_zeros(len(entities))  # summed over queries: the bias's gradient
        self._grad: Tensor | None = None

    @cached_property
    def operands(self) -> Tensor:
        return self.entities.to(self.dtype)

    @property
    def grad(self) -> Tensor:
        if self._grad is None:
            self._grad = torch.zeros_like(self.entities)
        return self._grad

    def add_grad(self, grad: Tensor) -> None:
        """Add to the gradient of the last `len(grad)` rows."""
        if self._grad is None and len(grad) == len(self.entities):
            self._grad = grad.float()
        else:
            self.grad[len(self.entities) - len(grad) :] += grad

    def products(self, a: Tensor, first: int, exact: bool) -> list[Tensor]:
        """Terms that sum to `a @ entities[first:].T`."""
        a, rows = a.to(self.dtype), self.operands[first:]
        product = linear(a, rows)
        if self.dtype == torch.float32 or not exact:
            return [product]
        # PyTorch rounds a bf16 product's float32 sums to bf16. A second product recovers what was cut off.
        return [product, torch.addmm(product, a, rows.T, beta=-1)]

    def is_small_for(self, candidates: int) -> bool:
        return len(self.entities) <= _DENSE_INNER[self.dtype] * candidates


class Shared:
    """Every query meets the table's rows from `first` on."""

    rows = None

    def __init__(self, table: Table, first: int) -> None:
        self.table, self.first = table, first

    def pick(self, values: Tensor) -> Tensor:
        return values[self.first :]

    def inner(self, a: Tensor, exact: bool = False) -> Tensor:
        return _sum(self.table.products(a, self.first, exact))

    def backward(self, g: Tensor, a: Tensor) -> Tensor:
        g = g.to(self.table.dtype)
        self.table.add_grad(g.T @ a.to(g.dtype))
        return (g @ self.table.operands[self.first :]).float()

    def add_score_grads(self, g: Tensor) -> None:
        self.table.score_grads[self.first :] += g.sum(0)


class Own:
    """Query i meets the table's `rows[i]`. Nothing here is [b, X, d]."""

    first = 0

    def __init__(self, table: Table, rows: Tensor) -> None:
        self.table, self.rows = table, rows.contiguous()

    def pick(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.rows.view(-1)).view_as(self.rows)

    def inner(self, a: Tensor, exact: bool = False) -> Tensor:
        batch, count = self.rows.shape
        if self.table.is_small_for(count):
            return _sum([term.gather(1, self.rows) for term in self.table.products(a, 0, exact)])
        # The gradient of `embedding_bag` for its weights is the only gathered inner product PyTorch has.
        queries = torch.arange(batch, device=a.device)
        products: Tensor = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            a, self.table.entities, self.rows.view(-1), queries * count, queries.repeat_interleave(count), 0
        )
        return products.view(batch, count)

    def backward(self, g: Tensor, a: Tensor) -> Tensor:
        table, count = self.table, self.rows.shape[1]
        if len(table.entities) <= _DENSE_SUMS[table.dtype] * count:
            scattered = g.new_zeros(len(g), len(table.entities)).scatter_add_(1, self.rows, g)
            return Shared(table, 0).backward(scattered, a)
        order, queries, offsets = self._by_entity
        weights = g.reshape(-1).index_select(0, order)
        table.add_grad(functional.embedding_bag(queries, a, offsets, per_sample_weights=weights, mode="sum"))
        return functional.embedding_bag(self.rows, table.entities, per_sample_weights=g, mode="sum")

    def add_score_grads(self, g: Tensor) -> None:
        self.table.score_grads.scatter_add_(0, self.rows.view(-1), g.reshape(-1))

    @cached_property
    def _by_entity(self) -> tuple[Tensor, Tensor, Tensor]:
        """The pairs in the order of their entities, their queries, and where each entity's pairs start."""
        rows = self.rows.view(-1)
        order = rows.int().argsort(stable=True)
        counts = torch.bincount(rows, minlength=len(self.table.entities))
        queries = torch.arange(len(self.rows), device=rows.device).repeat_interleave(self.rows.shape[1])
        return order, queries.index_select(0, order), counts.cumsum(0) - counts


class Paired(Own):
    """Each query meets one row, and `rows` [b, 1] are consecutive."""

    def __init__(self, table: Table, rows: Tensor) -> None:
        super().__init__(table, rows)
        self._span = slice(int(rows[0]), int(rows[0]) + len(rows))

    def inner(self, a: Tensor, exact: bool = False) -> Tensor:
        return (a * self.table.entities[self._span]).sum(1, keepdim=True)

    def backward(self, g: Tensor, a: Tensor) -> Tensor:
        self.table.grad[self._span].addcmul_(g, a)
        return g * self.table.entities[self._span]


Candidates = Shared | Own


def _sum(terms: list[Tensor]) -> Tensor:
    total = terms[0].float()
    for term in terms[1:]:
        total += term
    return total
