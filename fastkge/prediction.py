"""The best answers of queries, and the scores of given triples."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from fastkge.data import Graph, Labels
from fastkge.errors import UserError
from fastkge.evaluation import encode_in_batches, evaluating, known_answers
from fastkge.models import Model
from fastkge_export.answers import Ids
from fastkge_kernels import EntityRows, KnownAnswers, scores, top_k

# Triples are scored as the diagonal of a square of this size, by the same code as all other scores.
_SQUARE = 128
# A lifted table up to this size is widened once and kept; a larger one is lifted in chunks at every call.
_KEPT_BYTES = 1 << 28

_widened: WeakKeyDictionary[Model, tuple[list[torch.Tensor], torch.Tensor]] = WeakKeyDictionary()


def top_answers(
    model: Model, graph: Graph, entities: Ids, relations: Ids, top: int, keep_known: bool
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Scores and ids, both [B, min(top, N)] and best first. Where answers run out: −inf and −1."""
    if top < 1:
        raise UserError(f"top must be at least 1, not {top}")
    known = None
    if not keep_known:
        index = known_answers(graph)
        arrays = *index.ranges(entities, relations), index.answers
        known = KnownAnswers(*(torch.from_numpy(array).to(model.device) for array in arrays))
    with evaluating(model):
        queries = encode_in_batches(
            model, *(torch.from_numpy(ids).to(model.device) for ids in (entities, relations))
        )
        k = min(top, model.num_entities)
        best, ids = top_k(queries, _candidates(model), k, bias=model.bias, known=known, backend=model.backend)
    return _numbers(best), ids.cpu().numpy()


def triple_scores(model: Model, triples: NDArray[np.int64]) -> NDArray[np.float32]:
    parts = []
    with evaluating(model):
        for part in torch.from_numpy(triples).to(model.device).split(_SQUARE):
            heads, relations, tails = part.unbind(1)
            bias = None if model.bias is None else model.bias[tails]
            parts.append(scores(model.queries(heads, relations), model.embed(tails), bias=bias).diagonal())
    return _numbers(torch.cat(parts))


def predict(
    model: Model, graph: Graph, head: str | None, relation: str, tail: str | None, top: int, keep_known: bool
) -> list[dict[str, Any]]:
    given = [label for label in (head, tail) if label is not None]
    if len(given) != 1:
        raise UserError("give either a head or a tail; the other is predicted")
    entities = _ids("entity", given, graph.entities)
    relations = _ids("relation", [relation], graph.relations) + (len(graph.relations) if head is None else 0)
    best, ids = top_answers(model, graph, entities, relations, top, keep_known)
    found = ids[0][ids[0] >= 0]
    answers: list[dict[str, Any]] = [
        {"entity": label, "score": score}
        for label, score in zip(graph.entities.array.take(found).to_pylist(), best[0].tolist(), strict=False)
    ]
    if keep_known:
        marks = known_answers(graph).holds(entities, relations, found[None])[0].tolist()
        return [answer | {"known": mark} for answer, mark in zip(answers, marks, strict=True)]
    return answers


def score_labels(model: Model, graph: Graph, triples: Iterable[Sequence[str]]) -> list[float]:
    rows = list(triples)
    if any(isinstance(row, str) or len(row) != 3 for row in rows):
        raise UserError("expected a list of (head, relation, tail) labels")
    if not rows:
        return []
    heads, relations, tails = zip(*rows, strict=True)
    columns = [
        _ids("entity", heads, graph.entities),
        _ids("relation", relations, graph.relations),
        _ids("entity", tails, graph.entities),
    ]
    found: list[float] = triple_scores(model, np.stack(columns, axis=1)).tolist()
    return found


def _candidates(model: Model) -> torch.Tensor | EntityRows:
    table = model.candidates()
    if isinstance(table, torch.Tensor) or 4 * table.count * table.width > _KEPT_BYTES:
        return table
    # Weights can change without a trace, so they are compared: they are a thirtieth of what scoring reads.
    weights = list(model.entities.parameters())
    sources, wide = _widened.get(model, ([], None))
    if wide is None or wide.device != model.device or not all(map(torch.equal, sources, weights)):
        wide = model.embed()
        _widened[model] = [weight.clone() for weight in weights], wide
    return wide


def _ids(kind: str, wanted: Sequence[str], labels: Labels) -> NDArray[np.int64]:
    ids = labels.ids(wanted)
    if (ids < 0).any():
        label = wanted[int(ids.argmin())]
        close = " or ".join(map(repr, labels.close_to(label or "")))
        raise UserError(f"unknown {kind} {label!r}" + (f": did you mean {close}?" if close else ""))
    return ids


def _numbers(found: torch.Tensor) -> NDArray[np.float32]:
    numbers = found.cpu().numpy()
    if np.isnan(numbers).any():
        raise UserError("the model gives NaN scores")
    return numbers
