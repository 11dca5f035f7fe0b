"""Exports that the tests share, since tracing is slow."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
import torch

from fastkge.models import BilinearModel
from fastkge.runs.run import Run
from fastkge_export import Predictor
from fastkge_export.writer import graphs
from tests.harness.graphs import MODELS, SMALL_SDFORMER, build, random_graph

STORED = Path(__file__).parent / "stored" / "format-1"
GRAPH = random_graph(entities=150, relations=5, train=900, held_out=60)
_SETTINGS = MODELS | {"sdformer-chequer": {**SMALL_SDFORMER, "layers": 0, "splicing": "alternate-chequer"}}
NAMES = [*_SETTINGS, "custom"]

_SCRATCH = tempfile.TemporaryDirectory()


class Gated(BilinearModel):
    """A user's own model, with a layer of its own."""

    def __init__(self, *sizes, **settings):
        super().__init__(*sizes, **settings)
        self.gate = torch.nn.Linear(self.settings.dim, self.settings.dim)

    def combine(self, entity, relation):
        return entity * self.gate(relation).sigmoid() + relation


class Exported(NamedTuple):
    run: Run
    folder: Path
    predictor: Predictor


@cache
def exported(name):
    torch.manual_seed(0)
    model = Gated(150, 5, dim=12) if name == "custom" else build(_SETTINGS[name], GRAPH)
    # Fresh biases and running statistics are 0 or 1, which would hide a wrong fold.
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    run, folder = Run(model, GRAPH), Path(_SCRATCH.name, name)
    # Several chunks of entities, the last one short.
    with mock.patch.object(graphs, "_CHUNK_NUMBERS", 64 * model.entities.width):
        run.export(folder)
    model.eval()
    return Exported(run, folder, Predictor(folder, "cpu", threads=1))


def random_queries(count, seed=0):
    random = np.random.default_rng(seed)
    return random.integers(150, size=count), random.integers(10, size=count)


def nodes(path):
    """Every node of a file, those inside loops too."""

    def walk(graph):
        for node in graph.node:
            yield node
            for attribute in node.attribute:
                yield from walk(attribute.g)

    return list(walk(onnx.load(path, load_external_data=False).graph))
