"""Graphs from PyKEEN's triples factories and datasets, under PyKEEN's ids."""

from typing import Any

import numpy as np

from fastkge.data.graph import Graph
from fastkge.data.labels import Labels, labels_by_id
from fastkge.errors import UserError


def is_pykeen(source: object) -> bool:
    return any(kind.__module__.startswith("pykeen.") for kind in type(source).__mro__)


def graph_from_factories(train: Any, valid: Any = None, test: Any = None) -> Graph:
    """With `create_inverse_triples`, PyKEEN doubles `num_relations` but stores only the real triples."""
    if not hasattr(train, "mapped_triples"):
        raise UserError(f"Expected a PyKEEN TriplesFactory or Dataset, but got a {type(train).__name__}.")
    labels = []
    for mapping, count in (
        ("entity_to_id", train.num_entities),
        ("relation_to_id", train.real_num_relations),
    ):
        ids = getattr(train, mapping, None)
        if any(other is not None and getattr(other, mapping, None) != ids for other in (valid, test)):
            raise UserError(f"The PyKEEN splits differ in {mapping}. Build valid and test with train's.")
        if ids is None:
            labels.append(Labels(map(str, range(count))))
        else:
            labels.append(labels_by_id(list(map(str, ids)), list(ids.values()), f"PyKEEN's {mapping}"))
    splits = [
        np.empty((0, 3), np.int32) if f is None else f.mapped_triples.cpu().numpy()
        for f in (train, valid, test)
    ]
    return Graph(labels[0], labels[1], *splits)
