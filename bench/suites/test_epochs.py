"""An epoch through the training loop, with shuffling and without validation."""

from dataclasses import replace

import pytest

import fastkge
from bench.contenders import EAGER, ON_GPU, baseline_step, is_product, skip_large_step
from bench.measure import Measure
from bench.roofline import lap, step_cost
from bench.workloads import CLASSIC, MODELS, product_model
from fastkge.training.loop import Trainer

# An SDFormer epoch of the whole graph takes minutes on a CPU. There, all but one run on its first triples.
WORKS: dict[str, tuple[str, int | None]] = {"lifted-distmult-whole-graph": ("lifted-distmult", None)}
for name, triples in {"sdformer": 1024, **{f"lifted-{model}": 8192 for model in CLASSIC}}.items():
    WORKS[f"{name}-whole-graph" if ON_GPU else f"{name}-{triples}-triples"] = (
        name,
        None if ON_GPU else triples,
    )


@pytest.mark.parametrize("contender", EAGER)
@pytest.mark.parametrize("work", WORKS)
def test_epoch(work: str, contender: str, graph: fastkge.Graph, measure: Measure) -> None:
    model, triples = WORKS[work]
    chosen, graph = (
        MODELS[model] | {"epochs": 1, "validate_every": 0},
        replace(graph, train=graph.train[:triples]),
    )
    skip_large_step(contender, chosen)
    if contender == "reference" and triples is None:
        pytest.skip("a whole epoch of the reference is slow, and its step is timed")
    cost = step_cost(chosen, graph, -(-2 * len(graph.train) // chosen["batch_size"]))
    if is_product(contender):
        trainer = Trainer(product_model(chosen, graph, contender), graph, None)
        trainer.step.begin_epoch(0, 1)
        measure.row["first_seconds"] = lap(trainer.step)
        measure.once(trainer.fit, cost)
        return
    step = baseline_step(contender, chosen, graph)

    def epoch() -> None:
        step.begin_epoch()
        for _ in range(step.per_epoch):
            step()
        assert step.loss_sum.isfinite()

    measure.row["first_seconds"] = lap(step)
    measure.once(epoch, cost)
