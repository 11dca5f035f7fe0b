"""Whole training steps, from drawing the batch to Adam, with the settings that `train` would use."""

import pytest

import fastkge
from bench.contenders import EAGER, UNGRAPHED, UNROUNDED, step_entry
from bench.measure import Measure
from bench.roofline import step_cost
from bench.targets import is_main
from bench.workloads import MODELS, SDFORMER, as_trained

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


@pytest.mark.parametrize("work", WORKS)
def test_step(work: str, graph: fastkge.Graph, measure: Measure, compiled: list[str]) -> None:
    chosen = as_trained(WORKS[work], graph)
    contenders = EAGER + (UNGRAPHED + UNROUNDED + compiled if is_main("steps", work) else [])
    measure.race(contenders, lambda name: step_entry(name, chosen, graph), step_cost(chosen, graph))
