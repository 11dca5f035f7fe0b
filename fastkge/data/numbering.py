"""Turn streams of labelled triples into a graph whose ids follow the sorted order of the labels."""

from collections.abc import Iterable, Mapping

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from fastkge.data.graph import SPLITS, Graph
from fastkge.data.labels import Labels
from fastkge.data.rows import TEXT

_SHARDS = 128
_BACKLOG_BYTES = 2 << 20  # for each shard


class _Shard:
    """Numbers labels by first appearance, holding only the distinct ones and a bounded backlog of text."""

    def __init__(self) -> None:
        self.distinct = pa.array([], TEXT)
        self.ids = [np.empty(0, np.int32)]
        self._backlog: list[pa.Array] = []
        self._backlog_bytes = 0

    def add(self, labels: pa.Array) -> None:
        self._backlog.append(pa.concat_arrays([labels]))  # a copy: a slice would keep its whole batch alive
        self._backlog_bytes += self._backlog[-1].get_total_buffer_size()
        # Every flush hashes the distinct labels again. Waiting for as much new text keeps the work linear.
        if self._backlog_bytes > max(_BACKLOG_BYTES, self.distinct.get_total_buffer_size()):
            self.flush()

    def flush(self) -> None:
        encoded = pc.dictionary_encode(pa.concat_arrays([self.distinct, *self._backlog]))
        self.ids.append(encoded.indices[len(self.distinct) :].to_numpy().copy())
        self.distinct = encoded.dictionary
        self._backlog, self._backlog_bytes = [], 0


class _Numbering:
    """Deals labels out to shards. One hash table for millions of labels would keep missing the cache."""

    def __init__(self) -> None:
        self._shards = [_Shard() for _ in range(_SHARDS)]
        self._dealt: list[npt.NDArray[np.uint8]] = []

    def add(self, labels: pa.Array) -> None:
        dealt = _shard_of(labels)
        self._dealt.append(dealt)
        grouped, start = labels.take(np.argsort(dealt, kind="stable")), 0
        for shard, count in zip(self._shards, np.bincount(dealt, minlength=_SHARDS).tolist(), strict=True):
            if count:
                shard.add(grouped.slice(start, count))
                start += count

    def finish(self) -> tuple[Labels, list[npt.NDArray[np.int32]]]:
        """The sorted labels, and the ids for each call of `add`."""
        for shard in self._shards:
            shard.flush()
        distinct = pa.concat_arrays([shard.distinct for shard in self._shards])
        order = _sort_order(distinct)
        labels = Labels(distinct.take(order))
        final_ids = np.empty(len(order), np.int32)
        final_ids[order] = np.arange(len(order), dtype=np.int32)

        queues = []
        for shard in self._shards:
            queues.append(final_ids[np.concatenate(shard.ids)])
            final_ids, shard.ids = final_ids[len(shard.distinct) :], []
        results = []
        for dealt in self._dealt:
            counts = np.bincount(dealt, minlength=_SHARDS).tolist()
            ids = np.empty(len(dealt), np.int32)
            ids[np.argsort(dealt, kind="stable")] = np.concatenate(
                [q[:n] for q, n in zip(queues, counts, strict=True)]
            )
            queues = [queue[count:] for queue, count in zip(queues, counts, strict=True)]
            results.append(ids)
        return labels, results


def _shard_of(labels: pa.Array) -> npt.NDArray[np.uint8]:
    """A weak hash of each non-empty label, from its last, middle and first bytes. Skew costs only speed."""
    _, offsets, text = labels.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(labels) + 1, 8 * labels.offset)
    first, last = bounds[:-1], bounds[1:] - 1
    text = np.frombuffer(text, np.uint8)
    shards = np.zeros(len(labels), np.uint8)
    for place in (first, (first + last) // 2, np.maximum(first, last - 2), np.maximum(first, last - 1), last):
        shards = shards * np.uint8(11) + text[place]
    return shards % np.uint8(_SHARDS)


def _sort_order(labels: pa.Array) -> npt.NDArray[np.uint64]:
    keys = {"label": labels}
    if pc.all(pc.ascii_is_decimal(labels)).as_py():
        # By value, so that a graph which arrives as ids from 0 to N − 1 keeps them.
        keys = {"length": pc.binary_length(labels), **keys}
    order: npt.NDArray[np.uint64]
    order = pc.sort_indices(pa.record_batch(keys), [(key, "ascending") for key in keys]).to_numpy()
    return order


def number_triples(splits: Mapping[str, Iterable[pa.RecordBatch]]) -> Graph:
    """A graph from batches of whole triples, by split name. An absent split is empty."""
    entities, relations = _Numbering(), _Numbering()
    count, split_ends = 0, []
    for name in SPLITS:
        for batch in filter(len, splits.get(name, ())):
            entities.add(pa.concat_arrays([batch["head"], batch["tail"]]))
            relations.add(batch["relation"])
            count += len(batch)
        split_ends.append(count)

    entity_labels, entity_ids = entities.finish()
    relation_labels, relation_ids = relations.finish()
    triples, start = np.empty((count, 3), np.int32), 0
    for ends, middles in zip(entity_ids, relation_ids, strict=True):
        rows = triples[start : start + len(middles)]
        rows[:, ::2], rows[:, 1] = ends.reshape(2, -1).T, middles
        start += len(rows)
    return Graph(entity_labels, relation_labels, *np.split(triples, split_ends[:-1]))
