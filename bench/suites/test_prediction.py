"""The top 10 tails that are not known: from labels to labels for one query, and ids to ids for a batch.

The baseline always takes ids. It and `predictor` keep a lifted table widened; `fastkge` widens it each call.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import fastkge
from bench.baseline.ranking import Server
from bench.contenders import FLOAT32, is_product, skip_large_ranking
from bench.measure import Entry, Measure
from bench.roofline import ranking_cost
from bench.workloads import CLASSIC, MODELS, baseline_filter, baseline_model, product_model
from fastkge.prediction import top_answers

TOP = 10
_SERVED = ("sdformer", *CLASSIC, "lifted-complex")
WORKS = {
    **{f"{model}-{batch}": (model, batch) for model in _SERVED for batch in (1, 256)},
    "complex-width-200-37": ("complex-width-200", 37),
    "distmult-million-37": ("distmult-million", 37),
}
WORKS["tiny"] = "tiny", 1

Exporter = Callable[[str, fastkge.Graph], Path]


@pytest.fixture(scope="module")
def exported(tmp_path_factory: pytest.TempPathFactory) -> Exporter:
    @cache
    def export(model: str, graph: fastkge.Graph) -> Path:
        folder = tmp_path_factory.mktemp("export") / model
        fastkge.Run(product_model(MODELS[model], graph).eval(), graph).export(folder)
        return folder

    return export


@pytest.mark.parametrize("work", WORKS)
def test_top_10(work: str, graph: fastkge.Graph, measure: Measure, exported: Exporter) -> None:
    model, batch = WORKS[work]
    chosen = MODELS[model]
    heads, relations, _ = np.ascontiguousarray(graph.test[:batch].T, np.int64)
    labels: dict[str, Any] = {
        "head": graph.entities[int(heads[0])],
        "relation": graph.relations[int(relations[0])],
    }

    def enter(contender: str) -> Entry:
        skip_large_ranking(contender, chosen, batch, len(graph.entities))
        call: Callable[[], object]
        if contender == "predictor":
            for package in ("onnxscript", "onnxruntime"):
                pytest.importorskip(package, reason=f"{package} is not installed")
            from fastkge_export import Predictor

            predictor = Predictor(exported(model, graph), threads=torch.get_num_threads())
            measure.rows[contender]["provider"] = predictor.provider
            call = partial(predictor.predict, **labels, top=TOP)
            call = call if batch == 1 else partial(predictor.top_k, heads, relations, TOP)
        elif is_product(contender):
            run = fastkge.Run(product_model(chosen, graph, contender).eval(), graph)
            call = partial(run.predict, **labels, top=TOP)
            call = (
                call if batch == 1 else partial(top_answers, run.model, graph, heads, relations, TOP, False)
            )
        else:
            server = Server(baseline_model(chosen, graph), baseline_filter(graph))
            call = partial(server, torch.tensor(heads), torch.tensor(relations), TOP)
        return Entry(call)

    contenders = FLOAT32 + ["predictor"] * (model in (*_SERVED, "tiny"))
    measure.race(contenders, enter, ranking_cost(chosen, graph, batch, lifts=False), brief=False)
