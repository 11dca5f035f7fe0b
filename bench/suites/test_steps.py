"""Whole training steps, from drawing the batch to Adam. The baseline is compiled for the main targets."""

import pytest

import fastkge
from bench.contenders import COMPILED, EAGER, UNGRAPHED, baseline_step, is_product, skip_large_step
from bench.measure import Measure
from bench.roofline import step_cost
from bench.targets import is_main
from bench.workloads import MODELS, SDFORMER, product_model
from fastkge.training.step import Step

WORKS = {
    **{
        f"sdformer-{batch}-{mode}": SDFORMER | {"batch_size": batch, "candidates": mode}
        for batch in (128, 2048)
        for mode in ("per-query", "shared")
    },
    **{name: chosen for name, chosen in MODELS.items() if name != "sdformer"},
    "sdformer-batch-37": SDFORMER | {"batch_size": 37},
    "lifted-transh-batch-37": MODELS["lifted-transh"] | {"batch_size": 37},
}
ROWS = [
    (work, contender)
    for work in WORKS
    for contender in (EAGER + UNGRAPHED + COMPILED if is_main("steps", work) else EAGER)
]


@pytest.mark.parametrize(("work", "contender"), ROWS)
def test_step(work: str, contender: str, graph: fastkge.Graph, measure: Measure) -> None:
    chosen = WORKS[work]
    skip_large_step(contender, chosen)
    if is_product(contender):
        step = Step(product_model(chosen, graph, contender), graph)
        step.begin_epoch(0, step.batches.per_epoch)
    else:
        step = baseline_step(contender, chosen, graph)  # type: ignore[assignment]
    measure.repeated(step, step_cost(chosen, graph), graphed=step.graphed)
    assert step.loss_sum.isfinite()
