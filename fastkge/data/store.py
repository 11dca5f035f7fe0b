"""The form in which a run folder keeps its graph: labels as Parquet, triples as safetensors."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from fastkge.data.graph import SPLITS, Graph
from fastkge.data.labels import Labels
from fastkge.errors import UserError

_ENTITIES, _RELATIONS, _TRIPLES = "entities.parquet", "relations.parquet", "triples.safetensors"
GRAPH_FILES = (_ENTITIES, _RELATIONS, _TRIPLES)


def graph_to_files(graph: Graph) -> dict[str, bytes]:
    """The contents of each of `GRAPH_FILES`."""
    return {
        _ENTITIES: _labels_to_parquet(graph.entities),
        _RELATIONS: _labels_to_parquet(graph.relations),
        _TRIPLES: safetensors.numpy.save({name: getattr(graph, name) for name in SPLITS}),
    }


def graph_from_files(files: Mapping[str, bytes]) -> Graph:
    """The inverse of `graph_to_files`. Other files in `files` are ignored."""
    name = _TRIPLES
    try:
        tensors = safetensors.numpy.load(bytes(files[name]))
        splits = [tensors[split] for split in SPLITS]
        labels = []
        for name in (_ENTITIES, _RELATIONS):
            labels.append(Labels(pq.ParquetFile(pa.BufferReader(files[name])).read()["label"]))
    except (KeyError, OSError, pa.ArrowException, safetensors.SafetensorError) as error:
        raise UserError(f"The graph's file {name} is missing or damaged: {error}") from error
    return Graph(labels[0], labels[1], *splits)


def _labels_to_parquet(labels: Labels) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"label": labels.array}), sink, compression="zstd", use_dictionary=False)
    return bytes(sink.getvalue())
