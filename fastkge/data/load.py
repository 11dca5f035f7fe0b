"""`load_graph`: a graph from a name, a file, a folder or an archive."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from fastkge.data.downloads import DOWNLOADS, fetch
from fastkge.data.family import family_triples
from fastkge.data.graph import ROLES, SPLITS, Graph
from fastkge.data.numbering import number_triples
from fastkge.data.split import DEFAULT_SPLIT, check_split, split_graph
from fastkge.errors import UserError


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
    """Load a known graph, or a folder of tab-separated train, valid and test files."""
    if isinstance(source, Graph):
        return source
    check_split(split, seed)
    name = str(source).lower()
    if name == "family":
        batch = pa.record_batch([list(c) for c in zip(*family_triples(), strict=True)], names=ROLES)
        return split_graph(number_triples({"train": [batch]}), split, seed)
    if name in DOWNLOADS:
        with tempfile.TemporaryDirectory() as folder:
            shutil.unpack_archive(fetch(name), folder, filter="data")
            return load_graph(folder)
    files = {name: path for name in SPLITS for path in Path(source).glob(f"{name}.*")}
    if "train" not in files:
        raise UserError(f"{source} is no known graph, and no folder with a train file.")
    options = (
        pyarrow.csv.ReadOptions(column_names=ROLES, encoding=encoding),
        pyarrow.csv.ParseOptions(delimiter=delimiter or "\t", quote_char=False),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(ROLES, pa.string())),
    )
    return number_triples({name: pyarrow.csv.open_csv(path, *options) for name, path in files.items()})
