"""The working memory of `score_loss`, forward and backward at batch 2,048: its peak, less the gradients."""

import pytest
import torch

from bench.measure import Measure
from bench.roofline import TRAINING, Cost
from tests.harness.cases import make_inputs
from tests.harness.devices import DEVICE
from tests.kernels.cases.score_loss import case

BATCH, ENTITIES, WIDTH, NEGATIVES = 2048, 14_541, 256, 1000
WORKS = {"per-query": ("per-query", 1 + NEGATIVES), "all-entity": ("kvsall", ENTITIES)}


@pytest.mark.parametrize("contender", ["fastkge", "reference"])
@pytest.mark.parametrize("work", WORKS)
def test_score_loss(work: str, contender: str, measure: Measure) -> None:
    mode, candidates = WORKS[work]
    loss = case("dot", mode, "sigmoid", batch=BATCH, entities=ENTITIES, width=WIDTH, negatives=NEGATIVES)
    x = make_inputs(loss, DEVICE)
    leaves = [tensor for tensor in x.values() if tensor.requires_grad]
    gradients = sum(leaf.nbytes for leaf in leaves)
    backend = "reference" if contender == "reference" else "auto"
    cost = Cost(6 * BATCH * candidates * WIDTH, 2 * gradients, TRAINING)
    measure.repeated(lambda: torch.autograd.grad(loss.call(x, backend, TRAINING), leaves), cost)
    if "peak_bytes" in measure.row:
        measure.row["working_bytes"] = max(0, measure.row["peak_bytes"] - gradients)
