"""Turn streams of labelled triples into a graph whose ids follow the sorted order of the labels."""

from collections.abc import Iterable, Mapping

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from fastkge.data.graph import SPLITS, Graph
from fastkge.data.labels import Labels

_PENDING_BYTES = 1 << 28


class _Numbering:
    """Numbers labels as they arrive, holding only the distinct ones and a bounded backlog of text."""

    def __init__(self) -> None:
        self._distinct = pa.array([], pa.large_string())
        self._pending: list[pa.Array] = []
        self._pending_bytes = 0
        self._ids = [np.empty(0, np.int32)]

    def add(self, labels: pa.Array) -> None:
        self._pending.append(labels.cast(pa.large_string()))
        self._pending_bytes += self._pending[-1].nbytes
        # Every flush hashes the distinct labels again. Waiting for as much new text keeps the work linear.
        if self._pending_bytes > max(_PENDING_BYTES, self._distinct.nbytes):
            self._flush()

    def _flush(self) -> None:
        chunks = pc.dictionary_encode(pa.chunked_array([self._distinct, *self._pending])).chunks
        if chunks:
            ids = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
            self._ids.append(ids[len(self._distinct) :])
            self._distinct = chunks[-1].dictionary
        self._pending, self._pending_bytes = [], 0

    def finish(self) -> tuple[Labels, npt.NDArray[np.int32]]:
        """The sorted labels, and the id of every label that was added."""
        self._flush()
        keys = {"label": self._distinct}
        if pc.all(pc.ascii_is_decimal(self._distinct)).as_py():
            # By value, so that a graph which arrives as ids from 0 to N − 1 keeps them.
            keys = {"length": pc.binary_length(self._distinct), **keys}
        order = pc.sort_indices(pa.record_batch(keys), [(key, "ascending") for key in keys]).to_numpy()
        position = np.empty(len(order), np.int32)
        position[order] = np.arange(len(order), dtype=np.int32)
        return Labels(self._distinct.take(order)), np.concatenate([position[ids] for ids in self._ids])


def number_triples(splits: Mapping[str, Iterable[pa.RecordBatch]]) -> Graph:
    """A graph from batches of (head, relation, tail) strings, by split name. An absent split is empty."""
    entities, relations = _Numbering(), _Numbering()
    batch_sizes, split_ends = [], []
    for name in SPLITS:
        for batch in splits.get(name, ()):
            entities.add(batch["head"])
            entities.add(batch["tail"])
            relations.add(batch["relation"])
            batch_sizes.append(len(batch))
        split_ends.append(sum(batch_sizes))

    entity_labels, entity_ids = entities.finish()
    relation_labels, relation_ids = relations.finish()
    triples = np.empty((len(relation_ids), 3), np.int32)
    triples[:, 1] = relation_ids
    start = 0
    for size in batch_sizes:
        triples[start : start + size, ::2] = entity_ids[2 * start : 2 * (start + size)].reshape(2, size).T
        start += size
    return Graph(entity_labels, relation_labels, *np.split(triples, split_ends[:-1]))
