"""The working memory of `score_loss`, forward and backward at batch 2,048: its peak, less the gradients."""

import pytest
import torch

from bench.measure import Entry, Measure
from bench.roofline import TRAINING, Cost, stock
from tests.harness.cases import make_inputs
from tests.harness.devices import DEVICE
from tests.kernels.cases.score_loss import case

WORKS = {
    "per-query": ("per-query", 2048, 14_541, 256, 1000),
    "all-entity": ("kvsall", 2048, 14_541, 256, 0),
    "tiny": ("per-query", 4, 30, 8, 5),
}


@pytest.mark.parametrize("work", WORKS)
def test_score_loss(work: str, measure: Measure) -> None:
    mode, batch, entities, width, negatives = WORKS[work]
    loss = case("dot", mode, "sigmoid", batch=batch, entities=entities, width=width, negatives=negatives)
    x = make_inputs(loss, DEVICE)
    leaves = [tensor for tensor in x.values() if tensor.requires_grad]
    gradients = sum(leaf.nbytes for leaf in leaves)

    def enter(contender: str) -> Entry:
        how = ("reference", stock(TRAINING)) if contender == "reference" else ("auto", TRAINING)
        return Entry(lambda: torch.autograd.grad(loss.call(x, *how), leaves))

    flops = 6 * batch * (1 + negatives if negatives else entities) * width
    measure.race(["fastkge", "reference"], enter, Cost(flops, 2 * gradients, TRAINING))
    for row in measure.rows.values():
        if "peak_bytes" in row:
            row["working_bytes"] = max(0, row["peak_bytes"] - gradients)
