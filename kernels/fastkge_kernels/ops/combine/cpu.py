"""`combine` on a CPU: one pass each way, dropout included. A part of either kernel owns a run of rows."""

import math
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import (
    Part,
    Scratch,
    floats,
    helper,
    kernel,
    optional,
    parts_for,
    share,
)
from fastkge_kernels.common.cpu.pointers import Pointer, lanes, null
from fastkge_kernels.common.cpu.rows import dot
from fastkge_kernels.common.cpu.vectors import full, sqrt, total
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.combine.problem import SMOOTHING, Form, Problem

_FORMS = get_args(Form)
_PRODUCT, _COMPLEX, _SUM = map(_FORMS.index, ("product", "complex", "sum"))
_SHORTEST = 1e-12  # as in `F.normalize`


class _Rows(NamedTuple):
    entity: Pointer
    relation: Pointer
    answer: Pointer
    keep: Pointer
    keep_scale: float
    form: int
    batch: int
    width: int
    relation_width: int


def _rows(problem: Problem) -> _Rows:
    entity, relation, answer, keep, scale, form, _ = problem
    tensors = floats(entity), floats(relation), floats(answer), optional(keep, torch.bool)
    return _Rows(*tensors, scale, _FORMS.index(form), entity.shape[0], entity.shape[1], relation.shape[1])


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    batch, width = problem.entity.shape
    return [empty(batch, width), empty(batch, width if problem.form == "hyperplane" else 0), empty()]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    parts = parts_for(*problem.entity.shape)
    cubes = empty(parts if problem.penalised else 0)
    _combine[parts](*outputs[:2], cubes, _rows(problem))
    torch.sum(cubes, 0, out=outputs[2])


def backward(problem: Problem, grads: Gradients, saved: list[Tensor]) -> Gradients:
    found = [each if each is None else empty(*each.shape) for each in problem[:3]]
    batch, width = problem.entity.shape
    d_vectors = empty(batch, width).zero_() if grads[0] is None else floats(grads[0])
    d_penalty = float(grads[2]) if problem.penalised and grads[2] is not None else 0.0
    _differentiate[parts_for(batch, width)](
        *found, d_vectors, floats(grads[1]), d_penalty, Scratch(width), _rows(problem)
    )
    return found


@helper
def _cube(gradient: Pointer, scale: float, x: Pointer, width: int, is_complex: bool) -> Any:
    """A row's Σ |x|³. Its gradient times `scale` is added, if there is a place for it."""
    cubes, half = full(0.0), width // 2
    for at in lanes(half if is_complex else width):
        real, imaginary = x[at], (x + half)[at] if is_complex else full(0.0)
        squares = real * real + imaginary * imaginary
        modulus = sqrt(squares + SMOOTHING) if is_complex else abs(real)
        cubes += squares * modulus
        if gradient:
            gradient[at] += real * modulus * (3 * scale)
            if is_complex:
                (gradient + half)[at] += imaginary * modulus * (3 * scale)
    return total(cubes)


@helper
def _drop(out: Pointer, x: Pointer, rows: _Rows, row: int) -> None:
    keep = rows.keep + row * rows.width
    for at in lanes(rows.width):
        out[at] = x[at] * keep[at] * rows.keep_scale


@kernel
def _combine(part: Part, vectors: Pointer, normals: Pointer, cubes: Pointer, rows: _Rows) -> None:
    width, half, is_complex, penalty = rows.width, rows.width // 2, rows.form == _COMPLEX, 0.0
    for row in share(part, rows.batch):
        h, r, q = rows.entity + row * width, rows.relation + row * rows.relation_width, vectors + row * width
        if rows.form == _PRODUCT:
            for at in lanes(width):
                q[at] = h[at] * r[at]
        elif rows.form == _COMPLEX:
            for at in lanes(half):
                a, b, c, d = h[at], (h + half)[at], r[at], (r + half)[at]
                q[at], (q + half)[at] = a * c - b * d, a * d + b * c
        elif rows.form == _SUM:
            for at in lanes(width):
                q[at] = h[at] + r[at]
        else:
            n, w = r + width, normals + row * width
            shrink = 1 / max(math.sqrt(dot(n, n, width)), _SHORTEST)
            along = dot(h, n, width) * shrink
            for at in lanes(width):
                unit = n[at] * shrink
                w[at], q[at] = unit, h[at] - unit * along + r[at]
        if rows.keep:
            _drop(q, q, rows, row)
        if cubes:
            penalty += _cube(null(), 0.0, h, width, is_complex) + _cube(
                null(), 0.0, r, rows.relation_width, is_complex
            )
            penalty += (
                _cube(null(), 0.0, rows.answer + row * width, width, is_complex) if rows.answer else 0.0
            )
    if cubes:
        cubes[part.number] = penalty


@kernel
def _differentiate(
    part: Part,
    d_entity: Pointer,
    d_relation: Pointer,
    d_answer: Pointer,
    d_vectors: Pointer,
    d_normals: Pointer,
    d_penalty: float,
    kept: Pointer,
    rows: _Rows,
) -> None:
    width, half = rows.width, rows.width // 2
    for row in share(part, rows.batch):
        h = rows.entity + row * width
        r = rows.relation + row * rows.relation_width
        g = d_vectors + row * width
        dh, dr = d_entity + row * width, d_relation + row * rows.relation_width
        if rows.keep:
            _drop(kept, g, rows, row)
            g = kept
        if rows.form == _PRODUCT:
            for at in lanes(width):
                dh[at], dr[at] = g[at] * r[at], g[at] * h[at]
        elif rows.form == _COMPLEX:
            for at in lanes(half):
                a, b, c, d, x, y = h[at], (h + half)[at], r[at], (r + half)[at], g[at], (g + half)[at]
                dh[at], (dh + half)[at] = x * c + y * d, y * c - x * d
                dr[at], (dr + half)[at] = x * a + y * b, y * a - x * b
        elif rows.form == _SUM:
            for at in lanes(width):
                dh[at] = dr[at] = g[at]
        else:
            n, dn, dw = r + width, dr + width, d_normals + row * width
            length = math.sqrt(dot(n, n, width))
            shrink = 1 / max(length, _SHORTEST)
            along, g_along = dot(h, n, width) * shrink, dot(g, n, width) * shrink
            # The part of the unit normal's gradient that would only lengthen it.
            radial = (dot(dw, n, width) * shrink if d_normals else 0.0) - 2 * along * g_along
            radial = radial if length > _SHORTEST else 0.0
            for at in lanes(width):
                unit, given = n[at] * shrink, dw[at] if d_normals else full(0.0)
                dh[at], dr[at] = g[at] - unit * g_along, g[at]
                dn[at] = (given - g[at] * along - h[at] * g_along - unit * radial) * shrink
        for at in lanes(width if d_answer else 0):
            (d_answer + row * width)[at] = 0.0
        if d_penalty:
            _cube(dh, d_penalty, h, width, rows.form == _COMPLEX)
            _cube(dr, d_penalty, r, rows.relation_width, rows.form == _COMPLEX)
        if d_penalty and d_answer:
            _cube(d_answer + row * width, d_penalty, rows.answer + row * width, width, rows.form == _COMPLEX)
