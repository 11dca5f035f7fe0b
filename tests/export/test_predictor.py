import numpy as np
import pytest
import torch

import fastkge
from fastkge.runs.run import Run
from fastkge_export import ExportError, Predictor
from fastkge_export.vocabulary import Vocabulary
from tests.export.exports import NAMES, STORED, exported, random_queries
from tests.harness.graphs import build


def assert_same_answers(found, expected):
    assert found == [answer | {"score": pytest.approx(answer["score"], abs=1e-4)} for answer in expected]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("keep_known", [False, True])
def test_answers_are_those_of_the_run(name, keep_known):
    run, _, predictor = exported(name)
    for query in (
        {"head": "0", "relation": "0"},
        {"tail": "0", "relation": "4"},
        {"head": "149", "relation": "3"},
    ):
        assert_same_answers(
            predictor.predict(**query, keep_known=keep_known), run.predict(**query, keep_known=keep_known)
        )


def test_a_batch_longer_than_one_run_keeps_its_order():
    run, _, predictor = exported("complex")
    entities, relations = random_queries(300)
    tails, relations = entities.astype(str).tolist(), (relations % 5).astype(str).tolist()
    batch = predictor.predict_batch(tails=tails, relations=relations, top=3)
    for answers, tail, relation in zip(batch, tails, relations, strict=True):
        assert_same_answers(answers, run.predict(tail=tail, relation=relation, top=3))


def test_an_empty_batch_has_no_answers():
    predictor = exported("complex").predictor
    assert predictor.predict_batch(heads=[], relations=[]) == []
    assert predictor.scores([], []).shape == (0, 150)


def test_thousands_of_known_answers_are_left_out_and_ties_go_to_the_lower_id(tmp_path):
    triples = [(0, 0, tail) for tail in range(3000) if tail not in (7, 1500, 2999)]
    graph = fastkge.Graph(
        [f"é{i}" for i in range(3000)], ["r"], triples[:2000], triples[2000:2500], triples[2500:]
    )
    run = Run(build({"model": "distmult", "dim": 4}, graph), graph)
    torch.nn.init.ones_(run.model.entities.rows)
    run.export(tmp_path / "out")
    predictor = Predictor(tmp_path / "out", threads=1)
    hub, other = predictor.predict_batch(heads=["é0", "é1"], relations=["r", "r"], top=5)
    assert [answer["entity"] for answer in hub] == ["é7", "é1500", "é2999"]
    assert_same_answers(hub, run.predict(head="é0", relation="r", top=5))
    assert_same_answers(other, run.predict(head="é1", relation="r", top=5))
    scores, ids = predictor.top_k([0], [0], top=10**6)
    assert ids.tolist() == [[7, 1500, 2999] + [-1] * 2997]
    assert (scores[0, 3:] == -np.inf).all()


@pytest.mark.parametrize("name", ["complex-lifted", "transh-lifted", "transe-l1-lifted", "transh-l1"])
def test_a_table_that_is_not_cached_gives_the_same_scores(name):
    _, folder, predictor = exported(name)
    narrow, queries = Predictor(folder, "cpu", threads=1, max_cached_bytes=0), random_queries(7)
    np.testing.assert_allclose(narrow.scores(*queries), predictor.scores(*queries), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.predict(head="Pariss", relation="in"), "unknown entity 'Pariss': did you mean 'Paris'"),
        (lambda p: p.predict(tail="Paris", relation="NEER"), "unknown relation 'NEER': did you mean 'near'"),
        (lambda p: p.predict(head="zzz", relation="in"), "unknown entity 'zzz'$"),
        (lambda p: p.predict(head=3, relation="in"), "entity labels are strings, not 3"),
        (lambda p: p.predict(relation="in"), "either a head or a tail"),
        (lambda p: p.predict(head="Paris", tail="Paris", relation="in"), "either a head or a tail"),
        (lambda p: p.predict(head="Paris", relation="in", top=0), "at least 1, not 0"),
        (lambda p: p.predict_batch(heads=["Paris"], relations="in"), "not the one string 'in'"),
        (lambda p: p.predict_batch(heads=["Paris"], relations=["in", "in"]), "1 entities and 2 relations"),
        (lambda p: p.top_k([-1], [0]), "entity ids run from 0 to 5, and -1"),
        (lambda p: p.scores([6], [0]), "entity ids run from 0 to 5, and 6"),
        (lambda p: p.top_k([0], [4]), "relation ids run from 0 to 3, and 4"),
        (lambda p: p.top_k([0.5], [0]), "must be integers"),
        (lambda p: p.scores([[0]], [0]), r"shape \[B\]"),
    ],
)
def test_a_bad_query_is_a_clear_error(call, message):
    with pytest.raises(ExportError, match=message):
        call(Predictor(STORED, threads=1))


def test_a_close_label_is_found_among_many():
    labels = [f"http://example.org/Q{i}" for i in range(20_000)] + ["http://example.org/Zanzibar"]
    with pytest.raises(ExportError, match=r"did you mean 'http://example\.org/Zanzibar'"):
        Vocabulary("entity", labels).ids(["htp://example.org/Zanzibar"])
