"""`load_graph`: a graph from a name, a path or an object in memory."""

import difflib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastkge.data import openke
from fastkge.data.downloads import DOWNLOADS, fetch
from fastkge.data.family import family_triples
from fastkge.data.files import File, files_in, is_archive
from fastkge.data.folders import split_files
from fastkge.data.from_pykeen import graph_from_factories, is_pykeen
from fastkge.data.graph import SPLITS, Graph
from fastkge.data.layout import TableOptions
from fastkge.data.numbering import number_triples
from fastkge.data.reading import place_in, read_file, table_options, whole_triples
from fastkge.data.split import DEFAULT_SPLIT, check_split, split_graph
from fastkge.data.tables import read_memory
from fastkge.errors import UserError

logger = logging.getLogger(__name__)

KNOWN_GRAPHS = ("family", *DOWNLOADS)


def load_graph(
    source: Any = "family",
    *,
    columns: str | Sequence[str | int] | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    header: bool | None = None,
    split: Sequence[float] = DEFAULT_SPLIT,
    seed: int = 0,
) -> Graph:
    """Load a graph, and split it if it has neither valid nor test triples.

    Args:
        source: One of `KNOWN_GRAPHS` in any letter case; the path of a file, folder or archive; a DataFrame,
            Arrow table, array or list of triples; a dict of paths or tables under `train`, `valid` and
            `test`; a PyKEEN factory or dataset; or a `Graph`, which is returned as it is.
        columns: The head, relation and tail columns, by name or by position from 1.
        encoding: Of text files.
        delimiter: One character or its name. By default, the file's start decides.
        header: Whether a text file's first row names the columns. By default, that row decides.
        split: The shares of train, valid and test.
        seed: Of the split.
    """
    if isinstance(source, Graph):
        return source
    check_split(split, seed)
    graph = _read(source, table_options(columns, encoding, delimiter, header))
    if not len(graph.train):
        raise UserError(f"There are no triples to train on in {_describe(source)}.")
    if not (len(graph.valid) or len(graph.test)):
        return split_graph(graph, split, seed)
    if tuple(split) != DEFAULT_SPLIT or seed:
        logger.warning("--split and --split-seed have no effect: %s is already split.", _describe(source))
    return graph


def _describe(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"


def _read(source: Any, options: TableOptions) -> Graph:
    if isinstance(source, str) and source.lower() in KNOWN_GRAPHS:
        if Path(source).exists():
            logger.warning(
                "Loading the known graph %s. For the path of that name, write ./%s", source, source
            )
        name = source.lower()
        return _read(family_triples() if name == "family" else fetch(name), TableOptions(header=False))
    if is_pykeen(source):
        if hasattr(source, "training"):
            return graph_from_factories(source.training, source.validation, source.testing)
        return graph_from_factories(source)
    if isinstance(source, Mapping):
        if "train" not in source or not set(source) <= set(SPLITS):
            raise UserError(
                "A dict holds a graph's splits: `train`, and `valid` and `test` if there are any."
            )
        if is_pykeen(source["train"]):
            return graph_from_factories(**source)
        return number_triples(
            {name: _triples(part, options) for name, part in source.items() if part is not None}
        )
    if isinstance(source, str | os.PathLike) and ((path := _existing(source)).is_dir() or is_archive(path)):
        with files_in(path) as files:
            by_name = {file.name: file for file in files}
            if openke.TRAIN_FILE in by_name:
                return openke.read_openke(by_name, options.encoding)
            return _read(split_files(path, files), options)
    return number_triples({"train": _triples(source, options)})


def _triples(source: Any, options: TableOptions) -> Iterator[pa.RecordBatch]:
    if isinstance(source, str | os.PathLike):
        source = File.at(_existing(source))
    if isinstance(source, File):
        return whole_triples(read_file(source, options), place_in(source), options.header)
    where = f"The {type(source).__name__}"
    return whole_triples(read_memory(source, options, where), f"{where}, row", options.header)


def _existing(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if not os.fspath(source) or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on long names)
        close = difflib.get_close_matches(os.fspath(source).lower(), KNOWN_GRAPHS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The known graphs are {', '.join(KNOWN_GRAPHS)}."
        raise UserError(f"There is no file, folder or known graph called {os.fspath(source)[:300]!r}. {hint}")
    return path
