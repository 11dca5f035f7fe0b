"""Filtered ranks of test triples in both directions, at float32 accuracy. Indexing answers is not timed."""

from functools import partial

import numpy as np
import pytest
import torch

import fastkge
from bench.baseline.ranking import Evaluator
from bench.contenders import FLOAT32, is_product, skip_large_ranking
from bench.measure import Measure
from bench.roofline import lap, ranking_cost
from bench.workloads import CLASSIC, MODELS, baseline_filter, baseline_model, product_model
from fastkge.evaluation import RankingTask
from fastkge_export.answers import both_directions
from tests.harness.devices import DEVICE

_SAMPLED = ("sdformer", *CLASSIC, "lifted-complex", "lifted-transh", "complex-width-200")
WORKS: dict[str, tuple[str, int | None]] = {
    "distmult-whole-test": ("distmult", None),
    **{f"{model}-1000-queries": (model, 500) for model in _SAMPLED},
    "distmult-million-100-queries": ("distmult-million", 50),
    **{f"{model}-32-queries": (model, 16) for model in CLASSIC},
}
ROWS = [(work, contender) for work in WORKS for contender in FLOAT32]
ROWS.insert(len(FLOAT32), ("distmult-whole-test", "baseline-fp32-compiled"))


@pytest.mark.parametrize(("work", "contender"), ROWS)
def test_evaluation(work: str, contender: str, graph: fastkge.Graph, measure: Measure) -> None:
    model, count = WORKS[work]
    chosen, triples = MODELS[model], graph.test[:count]
    skip_large_ranking(contender, chosen, 2 * len(triples), len(graph.entities))
    distinct = np.unique(both_directions(triples, len(graph.relations))[:, :2], axis=0)
    cost = ranking_cost(chosen, graph, len(distinct))
    if is_product(contender):
        task = RankingTask(triples, graph, DEVICE)
        measure.repeated(partial(task.ranks, product_model(chosen, graph, contender).eval()), cost)
    else:
        theirs, compiled = baseline_model(chosen, graph), contender.endswith("compiled")
        evaluator = Evaluator(
            theirs, torch.tensor(triples, device=DEVICE), baseline_filter(graph), compiled=compiled
        )
        measure.repeated(evaluator, cost)


@pytest.mark.parametrize("contender", ["pykeen"])
@pytest.mark.parametrize("work", [work for work in WORKS if work.endswith("-32-queries")])
def test_pykeen(work: str, contender: str, graph: fastkge.Graph, measure: Measure) -> None:
    """PyKEEN has no index to build ahead: its time includes finding the answers to filter."""
    pytest.importorskip("pykeen", reason="PyKEEN is not installed")
    from pykeen import evaluation, models, triples

    name, count = WORKS[work]
    known = torch.tensor(np.concatenate([graph.train, graph.valid, graph.test])).long()
    factory = triples.CoreTriplesFactory.create(known, len(graph.entities), len(graph.relations))
    norm = {"scoring_fct_norm": 2} if name.startswith("trans") else {}
    model = models.model_resolver.make(
        name, triples_factory=factory, embedding_dim=MODELS[name]["dim"], random_seed=0, **norm
    ).to(DEVICE)
    evaluate = partial(
        evaluation.RankBasedEvaluator().evaluate,
        model,
        additional_filter_triples=known,
        batch_size=8,
        use_tqdm=False,
    )
    test = torch.tensor(graph.test[:count]).long()
    measure.row["first_seconds"] = lap(partial(evaluate, test[:1]))
    measure.once(partial(evaluate, test), ranking_cost(MODELS[name], graph, 2 * len(test)))
