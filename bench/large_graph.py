"""A seeded graph of any size, with skewed degrees and a structure that can be learned.

Entities belong to communities. A relation sends each community to another, and a tail is drawn from there,
popular entities first. `python -m bench.large_graph FOLDER` writes one of Wikidata5M's size.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from fastkge.data import Graph, Labels

_COMMUNITIES = 64
_HELD_OUT = 5000


def large_graph(entities: int, triples: int, relations: int = 822, seed: int = 0) -> Graph:
    """`triples` in train, with repeats, naming all entities if they can; up to 5,000 in valid and test."""
    random = np.random.default_rng(seed)
    count = triples + 2 * _HELD_OUT

    def skewed(choices: int) -> NDArray[np.int64]:
        """Zipf's law: choice k comes about 1 / (k + 1) as often as the first."""
        return ((choices + 1) ** random.random(count)).astype(np.int64) - 1

    heads, kinds = skewed(entities), skewed(relations)
    named = min(entities, triples)
    heads[:named] = np.arange(named)
    shifts = random.integers(_COMMUNITIES, size=relations)
    tails = skewed(entities // _COMMUNITIES) * _COMMUNITIES + (heads + shifts[kinds]) % _COMMUNITIES
    rows = np.stack([heads, kinds, tails], axis=1, dtype=np.int32)
    # A held-out triple that also stands in train could be learned by heart.
    keys = (heads * relations + kinds) * entities + tails
    train_keys = np.sort(keys[:triples])
    unseen = train_keys.searchsorted(keys[triples:]) == train_keys.searchsorted(keys[triples:], "right")
    valid, test = np.array_split(rows[triples:][unseen], 2)
    labels = (Labels(pa.array(np.arange(size))) for size in (entities, relations))
    return Graph(next(labels), next(labels), rows[:triples], valid, test)


def write(graph: Graph, folder: Path) -> None:
    folder.mkdir(parents=True)
    options = csv.WriteOptions(include_header=False, delimiter="\t")
    for split in ("train", "valid", "test"):
        table = pa.table(list(getattr(graph, split).T), names=["head", "relation", "tail"])
        csv.write_csv(table, folder / f"{split}.tsv", options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.large_graph", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--entities", type=int, default=4_600_000)
    parser.add_argument("--triples", type=int, default=20_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    write(large_graph(options.entities, options.triples, seed=options.seed), options.folder)


if __name__ == "__main__":
    main()
