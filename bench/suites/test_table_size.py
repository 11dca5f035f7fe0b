"""A lifted DistMult step as the entity table grows, with row-wise updates and with dense Adam."""

import pytest

from bench.contenders import step_entry
from bench.large_graph import large_graph
from bench.measure import Entry, Measure
from bench.roofline import step_cost
from bench.workloads import MODELS, as_trained

WORKS = {f"{count}-entities": (count, 1_000_000) for count in (30_000, 100_000, 1_000_000, 5_000_000)}
WORKS["tiny"] = 2000, 20_000


@pytest.mark.parametrize("work", WORKS)
def test_step(work: str, measure: Measure) -> None:
    graph = large_graph(*WORKS[work])
    chosen = as_trained(MODELS["lifted-distmult"] | {"row_updates": True}, graph)

    def enter(contender: str) -> Entry:
        return step_entry("fastkge", chosen | {"row_updates": contender == "fastkge"}, graph)

    measure.race(["fastkge", "dense-adam"], enter, step_cost(chosen, graph))
