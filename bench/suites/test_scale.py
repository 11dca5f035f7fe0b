"""Large graphs, each in a process of its own. A plain evaluator's table of 5 million rows would be 10 GB."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from bench.measure import Measure

RANKED = {"rank-5-million-entities": 5_000_000, "tiny": 600}
TRIPLES = 20_000_000


@pytest.mark.parametrize("work", RANKED)
def test_ranking(work: str, measure: Measure) -> None:
    measure.process(["-m", "bench.jobs", "rank", str(RANKED[work])], rounds=1)


@pytest.mark.parametrize("work", ["load-20-million-triples"])
def test_loading(work: str, measure: Measure, tmp_path: Path) -> None:
    """Reading, numbering and splitting one TSV file of 2 million entities, drawn uniformly."""
    path, random = tmp_path / "triples.tsv", np.random.default_rng(0)
    entities = pa.array([f"entity/{number}" for number in range(TRIPLES // 10)])
    relations = pa.array([f"relation/{number}" for number in range(500)])
    columns = [
        labels.take(random.integers(len(labels), size=TRIPLES)) for labels in (entities, relations, entities)
    ]
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    csv.write_csv(pa.table(columns, names=["head", "relation", "tail"]), path, options)
    try:
        measure.process(["-c", "import sys, fastkge; fastkge.load_graph(sys.argv[1])", str(path)], rounds=1)
    finally:
        path.unlink()  # 850 MB, and pytest keeps its last temporary folders
