"""From the scores' gradients to those of the queries and of the table. Each number is written once.

A *pull* is a sum over the shared candidates or over the queries: a product with the scores' gradients or, for
L1, the same sum of signs.
"""

from typing import NamedTuple

from fastkge_kernels.common.cpu.launch import Part, kernel, share
from fastkge_kernels.common.cpu.pointers import Pointer, lanes, null
from fastkge_kernels.common.cpu.rows import Groups
from fastkge_kernels.common.cpu.vectors import full
from fastkge_kernels.scoring.cpu.pairs import L2, Asked, Partners, add_gradient

LISTED = 64
"""The pairs of one entity that are taken at a time."""


@kernel
def pull_signs(
    part: Part, out: Pointer, d_normals: Pointer, owns: Pointer, count: int, own_step: int,
    asked: Asked, others: Partners, block: int, add: int,
) -> None:  # fmt: skip
    """A part owns a run of `owns`, the queries or the candidates. `others` is the other side."""
    width, mine = asked.width, share(part, count)
    for at in lanes(0 if add else (mine.stop - mine.start) * width):
        (out + mine.start * width)[at] = 0.0
        if d_normals:
            (d_normals + mine.start * width)[at] = 0.0
    for first in range(0, others.size, block):
        for own in mine:
            factors, start = others.factors + (own * own_step + first * others.step), own * width
            some = Partners(
                others.table + first * width,
                others.rows,
                min(block, others.size - first),
                factors,
                others.step,
                1.0,
            )
            d_normal, normals = (
                (d_normals + start, asked.normals + start)
                if d_normals
                else (d_normals, asked.normals + first * width)
            )
            add_gradient(out + start, d_normal, owns + start, normals, asked, some)


@kernel
def finish_queries(
    part: Part, d_vectors: Pointer, d_normals: Pointer, pulls: Pointer, normal_pulls: Pointer,
    row_sums: Pointer, asked: Asked, own: Partners,
) -> None:  # fmt: skip
    """A part owns a run of queries. `own` is the first query's own candidates."""
    width, expanded = asked.width, asked.metric == L2
    scale = own.scale * (2 if expanded else 1)
    for query in share(part, asked.batch):
        start, sums = query * width, row_sums + 3 * query
        q, w, d_q, d_w = asked.vectors + start, asked.normals + start, d_vectors + start, d_normals + start
        plain, once, twice = (sums[0] * 1.0, sums[1] * 1.0, sums[2] * 1.0) if expanded else (0.0, 0.0, 0.0)
        for at in lanes(width):
            pull = (pulls + start)[at] if pulls else full(0.0)
            pull = pull - q[at] * plain if expanded else pull
            if d_normals:
                normal_pull = (normal_pulls + start)[at] if normal_pulls else full(0.0)
                d_w[at] = (normal_pull - q[at] * once - w[at] * twice) * scale
                pull -= w[at] * once
            d_q[at] = pull * scale
        first = query * own.size
        mine = Partners(own.table, own.rows + first, own.size, own.factors + first, 1, own.scale)
        add_gradient(d_q, d_w if d_normals else d_normals, q, w, asked, mine)


class Table(NamedTuple):
    rows: Pointer
    size: int
    d_rows: Pointer
    d_bias: Pointer
    groups: Groups  # of all queries' own candidates, then of the shared ones


@kernel
def finish_table(
    part: Part, table: Table, pulls: Pointer, column_sums: Pointer, asked: Asked, own: Partners,
    queries: Pointer, factors: Pointer,
) -> None:  # fmt: skip
    """A part owns a run of the table's rows."""
    width, groups, pairs = asked.width, table.groups, asked.batch * own.size
    scale = own.scale * (2 if asked.metric == L2 else 1)
    for row in share(part, table.size):
        e, d_e, listed, sums = table.rows + row * width, table.d_rows + row * width, 0, 0.0
        for at in lanes(width):
            d_e[at] = 0.0
        for member in range(groups.starts[row], groups.starts[row + 1]):
            place = groups.order[member]
            if place < pairs:
                queries[listed], factors[listed] = place // own.size, own.factors[place]
                sums += factors[listed]
                listed += 1
            else:
                pull = pulls + (place - pairs) * width
                plain = column_sums[place - pairs] if column_sums else 0.0
                sums += plain
                for at in lanes(width):
                    d_e[at] += (pull[at] - e[at] * plain if asked.metric == L2 else pull[at]) * scale
            if listed == LISTED or member + 1 == groups.starts[row + 1]:
                add_gradient(
                    d_e,
                    null(),
                    e,
                    asked.normals,
                    asked,
                    Partners(asked.vectors, queries, listed, factors, 1, own.scale),
                )
                listed = 0
        if table.d_bias:
            table.d_bias[row] = sums * own.scale
