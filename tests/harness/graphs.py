"""Graphs and small settings that tests share."""

import importlib.util
from functools import cache
from pathlib import Path

import numpy as np

import fastkge
from fastkge.data import Labels
from fastkge.models import build_model

SMALL_SDFORMER = {
    "dim": 32,
    "tokens": 2,
    "heads": 2,
    "layers": 1,
    "image_height": 8,
    "kernel_sizes": "1x3,2x2",
    "filters": 3,
}
MODELS = {
    "sdformer": {"model": "sdformer", **SMALL_SDFORMER},
    "sdformer-lifted": {"model": "sdformer", **SMALL_SDFORMER, "dim": 128, "lift": 16},
    "transe": {"model": "transe", "dim": 20},
    "transe-l1-lifted": {"model": "transe", "dim": 128, "lift": 16, "distance": "l1", "reciprocal": False},
    "transh-l1": {"model": "transh", "dim": 20, "distance": "l1"},
    "transh-lifted": {"model": "transh", "dim": 128, "lift": 16, "reciprocal": False},
    "distmult": {"model": "distmult", "dim": 20, "reciprocal": False},
    "distmult-lifted": {"model": "distmult", "dim": 128, "lift": 16},
    "complex": {"model": "complex", "dim": 20},
    "complex-lifted": {"model": "complex", "dim": 128, "lift": 16, "reciprocal": False},
}


@cache
def umls():
    """UMLS (Bodenreider, 2004), from the files that PyKEEN ships."""
    package = Path(importlib.util.find_spec("pykeen").origin).parent
    return fastkge.load_graph(package / "datasets" / "umls")


def ring_triples(entities=24):
    """Entities on a ring, with a relation for each of four distances: small, and easy to learn."""
    return [
        (f"e{i}", f"plus{step}", f"e{(i + step) % entities}")
        for i in range(entities)
        for step in (1, 2, 3, 5)
    ]


@cache
def ring():
    return fastkge.load_graph(ring_triples())


def random_graph(entities, relations, train, held_out, seed=0):
    """Random triples of a given size, whose skewed degrees make queries repeat as in real graphs."""
    random = np.random.default_rng(seed)
    sizes = np.array([entities, relations, entities])
    splits = [
        (random.random((count, 3)) ** 4 * sizes).astype(np.int32) for count in (train, held_out, held_out)
    ]
    labels = [Labels(np.arange(count).astype(str)) for count in (entities, relations)]
    return fastkge.Graph(*labels, *splits)


def build(settings, graph):
    return build_model(fastkge.Settings(**settings), len(graph.entities), len(graph.relations))


def whole_gradients(step):
    """The last step's gradient of each weight, by name, as one tensor."""
    pairs = zip(step.optimizer.named.items(), step.gradients, strict=True)
    return {name: gradient.summed(weight.detach()) for (name, weight), gradient in pairs}
