import numpy as np
import pytest
import torch
from pykeen.datasets import UMLS
from pykeen.evaluation import RankBasedEvaluator
from pykeen.evaluation.evaluator import create_sparse_positive_filter_, filter_scores_

import fastkge
from fastkge import evaluation
from tests.harness.devices import ALL, DEVICE
from tests.harness.graphs import MODELS, build, ring, umls

PYKEEN_NAMES = {
    "mrr": "inverse_harmonic_mean_rank",
    "mr": "arithmetic_mean_rank",
    **{f"hits@{k}": f"hits_at_{k}" for k in (1, 3, 10)},
}


def assert_same_metrics(ours, theirs, side="both", tolerance=1e-6):
    expected = {name: theirs.get_metric(f"{side}.realistic.{key}") for name, key in PYKEEN_NAMES.items()}
    assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("backend", ALL)
def test_metrics_equal_pykeens_on_the_same_scores_with_many_ties(backend):
    graph = umls()
    model = build({"model": "complex", "dim": 4, "backend": backend}, graph).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(torch.randint_like(weight, -2, 3))
    test = torch.from_numpy(graph.test).long()
    every = torch.from_numpy(np.concatenate([graph.train, graph.valid, graph.test])).long()
    evaluator = RankBasedEvaluator()
    for side, column, shift in [("tail", 2, 0), ("head", 0, len(graph.relations))]:
        scores = model.scores(test[:, 2 - column], test[:, 1] + shift)
        true = scores.gather(1, test[:, column, None])
        known, _ = create_sparse_positive_filter_(test, every, filter_col=column)
        filtered = filter_scores_(scores, known).scatter_(1, test[:, column, None], true)
        evaluator.process_scores_(test, side, filtered, true)
    theirs = evaluator.finalize()
    ours = fastkge.Run(model.to(DEVICE), graph).evaluate(details=True)
    assert ours["queries"] == 2 * 661
    assert_same_metrics(ours, theirs)
    assert_same_metrics(ours["by_direction"]["head"], theirs, "head")


@pytest.mark.parametrize("inverse", [False, True], ids=["derived", "learned"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TransE", {"scoring_fct_norm": 1}),
        ("TransE", {"scoring_fct_norm": 2}),
        ("TransH", {"scoring_fct_norm": 1}),
        ("TransH", {"scoring_fct_norm": 2}),
        ("DistMult", {}),
        ("ComplEx", {}),
    ],
    ids=str,
)
def test_given_pykeens_weights_the_plain_models_rank_as_pykeens_do(name, options, inverse):
    import pykeen.models

    dataset = UMLS(create_inverse_triples=inverse)
    model = getattr(pykeen.models, name)(
        triples_factory=dataset.training, embedding_dim=12, random_seed=0, **options
    )
    known = [dataset.training.mapped_triples, dataset.validation.mapped_triples]
    theirs = RankBasedEvaluator().evaluate(
        model, dataset.testing.mapped_triples, batch_size=256, additional_filter_triples=known, use_tqdm=False
    )
    # Other arithmetic may swap two scores that agree to six digits.
    assert_same_metrics(fastkge.evaluate_pykeen(model, dataset), theirs, tolerance=1e-4)


def test_a_pykeen_model_of_another_kind_or_graph_is_refused():
    from pykeen.datasets import Nations
    from pykeen.models import DistMult, RotatE

    factory = UMLS().training
    with pytest.raises(fastkge.UserError, match="not RotatE"):
        fastkge.evaluate_pykeen(RotatE(triples_factory=factory, random_seed=0), UMLS())
    with pytest.raises(fastkge.UserError, match="135 entities"):
        fastkge.evaluate_pykeen(DistMult(triples_factory=factory, random_seed=0), Nations())


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("name", ["sdformer", "transh-lifted", "transe-l1-lifted", "complex"])
def test_a_constant_model_scores_as_chance(name, backend):
    model = build(MODELS[name] | {"backend": backend}, ring()).requires_grad_(False)
    model.entities.rows[:] = model.entities.rows[0].clone()
    # Each query of the ring has one answer, so nothing is filtered.
    assert fastkge.Run(model.to(DEVICE), ring()).evaluate()["mr"] == (24 + 1) / 2


def test_a_nan_score_is_an_error():
    model = build(MODELS["distmult"], ring()).requires_grad_(False)
    model.entities.rows[7, 0] = torch.nan
    with pytest.raises(fastkge.UserError, match="NaN scores"):
        fastkge.Run(model, ring()).evaluate()


def test_ranks_do_not_depend_on_how_queries_are_grouped(monkeypatch):
    model = build(MODELS["transh-lifted"], umls())
    whole = evaluation.RankingTask(umls().test, umls(), model.device).ranks(model)
    monkeypatch.setattr(evaluation, "_BLOCK", 300)
    np.testing.assert_array_equal(
        evaluation.RankingTask(umls().test, umls(), model.device).ranks(model), whole
    )
    assert model.training


def test_details_group_the_queries_by_relation_and_by_its_class():
    pairs = {
        "one": [("a", "b"), ("c", "d")],
        "fans out": [("a", "b"), ("a", "c"), ("a", "d")],
        "fans in": [("a", "b"), ("c", "b"), ("d", "b"), ("e", "b")],
        "many": [("a", "b"), ("a", "c"), ("d", "b"), ("d", "c"), ("e", "b")],
    }
    whole = fastkge.load_graph([(h, name, t) for name in pairs for h, t in pairs[name]], split=(1, 0, 0))
    graph = fastkge.Graph(whole.entities, whole.relations, whole.train, whole.valid, whole.train)
    found = fastkge.Run(build(MODELS["transe"], graph), graph).evaluate(details=True)
    assert {name: row["queries"] for name, row in found["by_class"].items()} == {
        "1-1": 4,
        "1-N": 6,
        "N-1": 8,
        "N-N": 10,
    }
    assert found["by_relation"]["fans in"] == found["by_class"]["N-1"]
