"""Work that needs a process of its own: `python -m bench.jobs NAME [ARGUMENT]`."""

import sys

import numpy as np
import pyarrow as pa
import torch

import fastkge
from bench.workloads import MODELS, SDFORMER, product_model
from fastkge.models import build_model
from fastkge.settings import parse_settings
from fastkge.training.step import Step
from tests.harness.capture import capture
from tests.harness.graphs import random_graph


def rank(entities: str) -> None:
    """Evaluate lifted DistMult on 500 triples, which make 1,000 queries."""
    sizes = [int(entities), 237, int(entities)]
    labels = [pa.array(np.arange(count)).cast(pa.string()) for count in sizes[:2]]
    random = np.random.default_rng(0)
    graph = fastkge.Graph(
        *labels, *(random.integers(sizes, size=(n, 3), dtype=np.int32) for n in (100_000, 500, 500))
    )
    print(fastkge.Run(product_model(MODELS["lifted-distmult"], graph), graph).evaluate())


def launches(candidates: str) -> None:
    """Print the launches of an SDFormer step on the Triton backend. Needs TRITON_INTERPRET=1."""
    settings = parse_settings(SDFORMER | {"candidates": candidates, "backend": "triton", "precision": "bf16"})
    step = Step(build_model(settings, 14_541, 237), random_graph(14_541, 237, 1000, 10))
    step.begin_epoch(0, 1)
    with capture(execute=False) as names:
        step()
    print(len(names))


if __name__ == "__main__":
    torch.manual_seed(0)
    {"rank": rank, "launches": launches}[sys.argv[1]](sys.argv[2])
