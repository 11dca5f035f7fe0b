"""`python -m bench.biggraph TRIPLES WORKERS`: the seconds of an epoch of PyTorch-BigGraph's ComplEx.

The width is 512 and 1,000 negatives serve each 1,000 triples. Its own recipe draws them anew for every 50,
which is slower. Reading and writing its files is not counted.
"""

import logging
import re
import sys
import tempfile
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, get_args

from torchbiggraph import schema
from torchbiggraph.config import parse_config
from torchbiggraph.converters.import_from_tsv import convert_input_data
from torchbiggraph.train import train


def _unpack_optional(kind: Any) -> Any:
    """Its own compares types with `is`, which fails once `typing`'s cache has dropped them."""
    if get_args(kind)[1:] != (type(None),):
        raise TypeError("Not an optional type")
    return get_args(kind)[0]


schema.unpack_optional = _unpack_optional


def epoch_seconds(triples: Path, workers: int, folder: Path) -> float:
    config = parse_config(
        {
            "entity_path": str(folder),
            "edge_paths": [str(folder / "edges")],
            "checkpoint_path": str(folder / "model"),
            "entities": {"all": {"num_partitions": 1}},
            "relations": [{"name": "all", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}],
            "dynamic_relations": True,
            "dimension": 512,
            "global_emb": False,
            "comparator": "dot",
            "loss_fn": "softmax",
            "batch_size": 1000,
            "num_batch_negs": 0,
            "num_uniform_negs": 1000,
            "lr": 0.1,
            "num_epochs": 1,
            "eval_fraction": 0,
            "workers": workers,
            "hogwild_delay": 0,
        }
    )
    paths = config.entity_path, config.edge_paths, [triples]
    convert_input_data(config.entities, config.relations, *paths, 0, 2, 1, dynamic_relations=True)
    log, logger = BufferingHandler(1 << 20), logging.getLogger("torchbiggraph")
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    train(config)
    (seconds,) = re.findall(r"edges in ([\d.]+) s", " ".join(record.getMessage() for record in log.buffer))
    return float(seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(epoch_seconds(Path(sys.argv[1]), int(sys.argv[2]), Path(scratch)))
