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
from fastkge.models import build_model
from fastkge.presets import PRESETS
from fastkge.settings import parse_settings
from tests.harness.devices import DEVICE
from tests.harness.graphs import random_graph

Chosen = dict[str, Any]

SDFORMER: Chosen = PRESETS["sdformer-paper-fb15k-237"]
CLASSIC = ("transe", "transh", "distmult", "complex")
_SAMPLED: Chosen = {"batch_size": 1024, "negatives": 1024, "entity_lr_factor": 2.0, "schedule": "constant"}
MODELS: dict[str, Chosen] = {
    "sdformer": SDFORMER,
    **{name: _SAMPLED | {"model": name, "dim": 512} for name in CLASSIC},
    **{f"lifted-{name}": _SAMPLED | {"model": name, "lift": 16} for name in ("sdformer", *CLASSIC)},
    "sdformer-width-200": SDFORMER | {"dim": 200, "tokens": 2},
    "sdformer-8-tokens": SDFORMER | {"tokens": 8},
    "complex-width-200": _SAMPLED | {"model": "complex", "dim": 200},
    "distmult-million": _SAMPLED | {"model": "distmult", "dim": 64},
    "lifted-distmult-million": _SAMPLED | {"model": "distmult", "lift": 16},
}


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


def product_model(chosen: Chosen, graph: fastkge.Graph, contender: str = "fastkge") -> fastkge.Model:
    how = {"backend": "reference" if contender == "reference" else "auto"}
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


def baseline_filter(graph: fastkge.Graph) -> Filter:
    triples = np.concatenate([graph.train, graph.valid, graph.test])
    return Filter(torch.tensor(triples, device=DEVICE), len(graph.relations))
