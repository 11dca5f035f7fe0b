"""The graphs and settings that the suites share, and each contender's model for them."""

from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
import torch

import fastkge
from bench.baseline import models as baseline
from bench.baseline.ranking import Filter
from bench.baseline.recipe import Recipe
from fastkge.defaults import fit_to_graph
from fastkge.models import build_model
from fastkge.presets import PRESETS
from fastkge.settings import parse_settings
from tests.harness.devices import DEVICE
from tests.harness.graphs import random_graph

Chosen = dict[str, Any]

SDFORMER: Chosen = PRESETS["sdformer-paper-fb15k-237"]
CLASSIC = ("transe", "transh", "distmult", "complex")
MODELS: dict[str, Chosen] = {
    "sdformer": SDFORMER,
    **{name: {"model": name, "dim": 512} for name in CLASSIC},
    **{f"lifted-{name}": {"model": name, "lift": 16, "batch_size": 1024} for name in ("sdformer", *CLASSIC)},
    "transe-l1": {"model": "transe", "dim": 512, "distance": "l1"},
    "light-sdformer": PRESETS["sdformer-fb15k-237"],
    "light-wordnet-sdformer": PRESETS["sdformer-wn18rr"],
    "light-lifted-sdformer": PRESETS["ln-sdformer-fb15k-237"],
    "sdformer-width-200": SDFORMER | {"dim": 200, "tokens": 2},
    "sdformer-8-tokens": SDFORMER | {"tokens": 8},
    "complex-width-200": {"model": "complex", "dim": 200},
    "distmult-width-96": {"model": "distmult", "dim": 96, "batch_size": 300, "negatives": 2500},
    "lifted-complex-linear": {"model": "complex", "lift": 24, "dim": 160, "lift_kind": "linear"},
    "tiny": {"model": "distmult", "dim": 8, "batch_size": 16, "negatives": 9},
    "distmult-million": {"model": "distmult", "dim": 64},
    "lifted-distmult-million": {"model": "distmult", "lift": 16},
}
"""What a user would choose. `as_trained` adds the rest."""


def as_trained(chosen: Chosen, graph: fastkge.Graph) -> Chosen:
    """With the masking, smoothing, dropout, weight decay and N3 that `train` picks for the graph."""
    return fit_to_graph(chosen, graph).model_dump()


@cache
def fb15k_237() -> tuple[fastkge.Graph, str]:
    """The graph and its name, or a random one of its size where it can be neither found nor downloaded."""
    try:
        return fastkge.load_graph("fb15k-237"), "FB15k-237"
    except fastkge.UserError:
        return random_graph(14_541, 237, 272_115, 20_466), "random, of FB15k-237's size"


@cache
def million() -> tuple[fastkge.Graph, str]:
    return random_graph(1_000_000, 237, 500_000, 1_000), "random, of a million entities"


def graph_for(work: str) -> tuple[fastkge.Graph, str]:
    if work.startswith("tiny"):
        return random_graph(60, 3, 200, 20), "tiny"
    return million() if "million" in work else fb15k_237()


def product_model(chosen: Chosen, graph: fastkge.Graph, contender: str = "fastkge") -> fastkge.Model:
    how = {"backend": "reference" if contender == "reference" else "auto"}
    how |= {"precision": "fp32"} if contender == "fastkge-fp32" else {}
    settings = parse_settings(chosen | how | {"cuda_graph": contender != "fastkge-ungraphed"})
    return build_model(settings, len(graph.entities), len(graph.relations)).to(DEVICE)


def recipe(chosen: Chosen) -> Recipe:
    settings = parse_settings(chosen)
    layers = settings.lift_plan.layers if settings.lift_plan else []
    shared = settings.model_dump(include={field.name for field in fields(Recipe)})
    return Recipe(**shared, lift_shapes=tuple(layer.weight_shape[:3] for layer in layers))


def baseline_model(chosen: Chosen, graph: fastkge.Graph) -> baseline.Model:
    model = baseline.MODELS[chosen["model"]]
    return model(recipe(chosen), len(graph.entities), len(graph.relations)).to(DEVICE)


def baseline_twin(model: fastkge.Model, graph: fastkge.Graph) -> baseline.Model:
    """The baseline with the weights of a plain classic model."""
    twin = baseline_model(model.settings.model_dump(), graph)
    twin.load_state_dict({"entities.weight": model.entities.rows, "relations.weight": model.relations})
    return twin


def baseline_filter(graph: fastkge.Graph) -> Filter:
    triples = np.concatenate([graph.train, graph.valid, graph.test])
    return Filter(torch.tensor(triples, device=DEVICE), len(graph.relations))
