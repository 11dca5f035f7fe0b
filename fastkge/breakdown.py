"""Metrics by direction, by relation and by the relations' classes."""

import numpy as np

from fastkge.data import Graph
from fastkge.evaluation import Metrics, Ranks, known_answers, rank_metrics
from fastkge_export.answers import Ids, split_keys

_CLASSES = ("1-1", "1-N", "N-1", "N-N")
# Bordes et al. (2013) call a side "N" when a query has this many answers on average.
_MANY = 1.5


def breakdown(ranks: Ranks, triples: Ids, graph: Graph) -> dict[str, dict[str, Metrics]]:
    """`ranks` are those of `RankingTask` for `triples`. Groups with no query are left out."""
    relations = np.tile(triples[:, 1].astype(np.int64), 2)
    groups = {
        "by_direction": (np.repeat([0, 1], len(triples)), ("tail", "head")),
        "by_class": (_relation_classes(graph)[relations], _CLASSES),
        "by_relation": (relations, graph.relations),
    }
    result = {}
    for title, (members, names) in groups.items():
        order = members.argsort(kind="stable")
        present, starts = np.unique(members[order], return_index=True)
        parts = np.split(ranks[order], starts[1:])
        result[title] = {
            names[int(group)]: rank_metrics(part) for group, part in zip(present, parts, strict=True)
        }
    return result


def _relation_classes(graph: Graph) -> Ids:
    index, count = known_answers(graph), len(graph.relations)
    _, relations = split_keys(index.keys)
    answers = np.bincount(relations, np.diff(index.offsets), 2 * count)
    many = (answers >= _MANY * np.bincount(relations, minlength=2 * count)).astype(np.int64)
    return 2 * many[count:] + many[:count]
