"""From a query's similarities to its loss, and to the gradient of each score, in one visit of its row."""

import math
from typing import Any, NamedTuple

from fastkge_kernels.common.cpu.launch import Part, helper, kernel, share
from fastkge_kernels.common.cpu.layouts import clear
from fastkge_kernels.common.cpu.maths import exp, sigmoid_and_softplus
from fastkge_kernels.common.cpu.pointers import Pointer, lanes, prefetch, whole
from fastkge_kernels.common.cpu.rows import dot
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import full, largest, maximum, total, where
from fastkge_kernels.ops.score_loss.cpu.roles import Drawn, assign_roles, draw
from fastkge_kernels.scoring.cpu.known import Known
from fastkge_kernels.scoring.cpu.pairs import L2, Asked, score_rows


class Candidates(NamedTuple):
    """A query has `own` of them, its target and any negatives drawn for it, and then `shared` ones."""

    table: Pointer
    bias: Pointer
    margin: float
    entity_ids: Pointer
    rows: Pointer  # of the table: [B, own], then [shared]
    own: int
    shared: int
    own_scores: Pointer  # [B, own]; `losses` overwrites them with their gradients
    offsets: Pointer  # [shared]: margin + bias, less ‖e‖² for L2


class Products(NamedTuple):
    """Of a run of queries with the shared candidates. Gradients overwrite them, if there are `row_sums`."""

    first: int
    end: int
    values: Pointer  # q·e, or the similarity itself for L1
    projections: Pointer  # w·e, for L2 with normals
    column_sums: Pointer  # a part's own sums of each candidate's gradients
    row_sums: Pointer  # [B, 3] for L2: Σg, Σg p and Σg p², with p = w·e


class Labels(NamedTuple):
    targets: Pointer
    known: Known
    softmax: int
    negative_weight: float
    smoothing: float
    floor: float


@kernel
def prepare(
    part: Part, asked: Asked, candidates: Candidates, rounded_vectors: Pointer, rounded_rows: Pointer
) -> None:
    """Fill `own_scores` and `offsets`, and on the way round the product's operands, if it wants that."""
    table, bias, margin, _, rows, own, shared, own_scores, offsets = candidates
    width = asked.width
    for query in share(part, asked.batch):
        scores, mine = own_scores + query * own, rows + query * own
        score_rows(scores, asked, query, table, mine, own)
        for column in range(own):
            scores[column] += bias[mine[column]] + margin if bias else margin
        for at in lanes(width if rounded_vectors else 0):
            (rounded_vectors + query * width)[at] = (asked.vectors + query * width)[at]
    for column in share(part, shared):
        row = rows[asked.batch * own + column]
        e = table + row * width
        offsets[column] = (bias[row] + margin if bias else margin) - (
            dot(e, e, width) if asked.metric == L2 else 0.0
        )
        for at in lanes(width if rounded_rows else 0):
            (rounded_rows + column * width)[at] = e[at]


@helper
def _sigmoid_loss(scores: Pointer, roles: Pointer, count: int, labels: Labels) -> Any:
    """Overwrites the scores with their gradients, as the softmax does."""
    sums = full(0.0)
    for first in range(0, count, LANES):
        at = whole(first)
        score, role = scores[at], roles[at]
        probability, softplus = sigmoid_and_softplus(score)
        label = where(role < 0.0, 1 - labels.smoothing + labels.floor, labels.floor)
        sums += where(role != 0.0, softplus - label * where(label > 0.0, score, 0.0), 0.0)
        scores[at] = where(role != 0.0, probability - label, 0.0)
    return total(sums)


@helper
def _softmax_loss(scores: Pointer, roles: Pointer, count: int, labels: Labels) -> Any:
    peaks = full(-math.inf)
    positives = positive_sums = weights = weighted_sums = sums = full(0.0)
    for first in range(0, count, LANES):
        score, role = scores[whole(first)], roles[whole(first)]
        peaks = maximum(peaks, where(role != 0.0, score, -math.inf))
        positives += where(role < 0.0, 1.0, 0.0)
        positive_sums += where(role < 0.0, score, 0.0)
        weights += abs(role)
        weighted_sums += where(role != 0.0, score, 0.0) * abs(role)
    if total(positives) == 0:
        clear(scores, -(-count // LANES))
        return 0.0
    peak = largest(peaks)
    for first in range(0, count, LANES):
        role = roles[whole(first)]
        scores[whole(first)] = power = where(role != 0.0, exp(scores[whole(first)] - peak), 0.0) * abs(role)
        sums += power
    confidence, smoothing = (1 - labels.smoothing) / total(positives), labels.smoothing / total(weights)
    shrink = 1 / total(sums)
    for first in range(0, count, LANES):
        role = roles[whole(first)]
        label = where(role < 0.0, confidence, 0.0) + abs(role) * smoothing
        scores[whole(first)] = scores[whole(first)] * shrink - label
    expected = confidence * total(positive_sums) + (smoothing * total(weighted_sums) if smoothing else 0.0)
    return math.log(total(sums)) + (peak - expected)


@kernel
def losses(
    part: Part, sums: Pointer, asked: Asked, candidates: Candidates, run: Products, labels: Labels,
    drawn: Drawn, scores: Pointer, roles: Pointer,
) -> None:  # fmt: skip
    """A part owns some queries of the run, and its own sum of their losses."""
    own, shared, ids, width = candidates.own, candidates.shared, candidates.entity_ids, asked.width
    count, expanded, mine = own + shared, asked.metric == L2, share(part, run.end - run.first)
    common, loss = scores + own, 0.0
    for at in lanes(shared if run.column_sums else 0):
        run.column_sums[at] = 0.0
    for place in mine:
        query = run.first + place
        products = run.values + place * shared
        projections = run.projections + place * shared
        q = asked.vectors + query * width
        w = asked.normals + query * width
        own_scores = candidates.own_scores + query * own
        for column in range(own):
            scores[column] = own_scores[column]
        # −‖q − P e‖² = 2 q·e − q·q − e·e + p (a + b p)
        square = dot(q, q, width) if expanded else 0.0
        a, b = (-2.0 * dot(q, w, width), 2.0 - dot(w, w, width)) if run.projections else (0.0, 0.0)
        for at in lanes(shared):
            prefetch(products + shared + at)
            score = products[at] * (2.0 if expanded else 1.0) + (candidates.offsets[at] - square)
            common[at] = score + projections[at] * (projections[at] * b + a) if run.projections else score

        target = labels.targets[query] if labels.targets else -1
        if own > 1 or (own and place == mine.start):
            negatives = candidates.rows + (query * own + 1 if own > 1 else asked.batch)
            draw(drawn, negatives, count - 1, ids, place > mine.start)
        assign_roles(
            roles,
            count,
            labels.negative_weight,
            labels.known,
            query,
            ids[target] if ids else target,
            drawn,
            own > 0,
        )
        loss += (
            _softmax_loss(scores, roles, count, labels)
            if labels.softmax
            else _sigmoid_loss(scores, roles, count, labels)
        )
        if not run.row_sums:
            continue

        for column in range(own):
            own_scores[column] = scores[column]
        plain = once = twice = full(0.0)
        for at in lanes(shared):
            products[at] = g = common[at]
            plain += g
            if run.column_sums:
                run.column_sums[at] += g
            if run.projections:
                p = projections[at]
                once, twice = once + g * p, twice + g * p * p
                projections[at] = g * (p * b + a / 2)  # halved, as the products' gradient is
        terms = run.row_sums + 3 * query
        terms[0], terms[1], terms[2] = total(plain), total(once), total(twice)
    sums[part.number] = loss
