"""Filtered ranks of test triples in both directions, at float32 accuracy. Indexing answers is not timed."""

from functools import partial

import numpy as np
import pytest
import torch

import fastkge
from bench.baseline.ranking import Evaluator
from bench.contenders import FLOAT32, is_product, skip_large_ranking
from bench.measure import Entry, Measure
from bench.roofline import ranking_cost
from bench.workloads import CLASSIC, MODELS, baseline_filter, baseline_model, baseline_twin, product_model
from fastkge.evaluation import RankingTask
from fastkge_export.answers import both_directions
from tests.harness.devices import DEVICE

_SAMPLED = ("sdformer", *CLASSIC, "transe-l1", "lifted-complex", "lifted-transh", "complex-width-200")
WORKS: dict[str, tuple[str, int | None]] = {
    "trained-distmult-whole-test": ("distmult", None),
    **{f"{model}-1000-queries": (model, 500) for model in _SAMPLED},
    "distmult-million-100-queries": ("distmult-million", 50),
    **{f"{model}-32-queries": (model, 16) for model in CLASSIC},
    "tiny-trained": ("tiny", None),
}


def _pykeen(name: str, graph: fastkge.Graph, count: int | None) -> Entry:
    """PyKEEN has no index to build ahead: its time includes finding the answers to filter."""
    pytest.importorskip("pykeen", reason="PyKEEN is not installed")
    from pykeen import evaluation, models, triples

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
    return Entry(partial(evaluate, test), first=partial(evaluate, test[:1]))


@pytest.mark.parametrize("work", WORKS)
def test_evaluation(work: str, graph: fastkge.Graph, measure: Measure, compiled: list[str]) -> None:
    name, count = WORKS[work]
    chosen, triples, entries = MODELS[name], graph.test[:count], {}
    trained = fastkge.train(graph, **chosen, epochs=2, evaluate=False).model if "trained" in work else None

    def enter(contender: str) -> Entry:
        if contender == "pykeen":
            return _pykeen(name, graph, count)
        skip_large_ranking(contender, chosen, 2 * len(triples), len(graph.entities))
        if is_product(contender):
            model = trained if trained and contender == "fastkge" else product_model(chosen, graph, contender)
            entries[contender] = Entry(partial(RankingTask(triples, graph, DEVICE).ranks, model.eval()))
        else:
            theirs = baseline_twin(trained, graph) if trained else baseline_model(chosen, graph)
            asked, known = torch.tensor(triples, device=DEVICE), baseline_filter(graph)
            entries[contender] = Entry(
                Evaluator(theirs, asked, known, compiled=contender.endswith("compiled"))
            )
        return entries[contender]

    distinct = np.unique(both_directions(triples, len(graph.relations))[:, :2], axis=0)
    others = [each for each in compiled if "fp32" in each] + ["pykeen"] * work.endswith("-32-queries")
    measure.race(FLOAT32 + others, enter, ranking_cost(chosen, graph, len(distinct)))
    if trained:  # float32 sums in another order swap a few near ties
        ours, theirs = (np.asarray(entries[each].call()) for each in ("fastkge", "baseline-fp32-eager"))
        measure.rows["fastkge"] |= {"ranks": len(ours), "other_ranks": int((ours != theirs).sum())}
        assert np.abs(ours - theirs).max() <= 2
