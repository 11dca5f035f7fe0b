"""A lifted DistMult step as the entity table grows, with row-wise updates and with dense Adam."""

from functools import lru_cache

import pytest

from bench.large_graph import large_graph
from bench.measure import Measure
from bench.roofline import step_cost
from bench.workloads import MODELS, product_model
from fastkge.training.step import Step

_graph = lru_cache(1)(large_graph)


@pytest.mark.parametrize("contender", ["fastkge", "dense-adam"])
@pytest.mark.parametrize("work", [f"{count}-entities" for count in (30_000, 100_000, 1_000_000, 5_000_000)])
def test_step(work: str, contender: str, measure: Measure) -> None:
    graph = _graph(int(work.split("-")[0]), 1_000_000)
    chosen = MODELS["lifted-distmult"] | {"row_updates": contender == "fastkge"}
    step = Step(product_model(chosen, graph), graph)
    step.begin_epoch(0, step.batches.per_epoch)
    measure.repeated(step, step_cost(chosen, graph), graphed=step.graphed)
    assert step.loss_sum.isfinite()
