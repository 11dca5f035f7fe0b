import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastkge.data import load_graph, summarize
from fastkge.errors import UserError
from tests.data.graphs import TRIPLES, labelled

SPLITS = ("train", "valid", "test")
RANDOM_TRIPLES = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=80
)


@given(triples=RANDOM_TRIPLES, seed=st.integers(0, 2**64 - 1))
def test_a_split_loses_nothing_leaks_nothing_and_ignores_row_order(triples, seed):
    graph = load_graph(triples, split=(0.5, 0.25, 0.25), seed=seed)
    train, valid, test = parts = [labelled(graph, name) for name in SPLITS]
    assert sorted(train + valid + test) == sorted(tuple(map(str, row)) for row in triples)
    assert sum(len(set(part)) for part in parts) == len(set(triples))
    summary = summarize(graph)
    assert summary.unseen_entities == summary.unseen_relations == 0
    backwards = load_graph(triples[::-1], split=(0.5, 0.25, 0.25), seed=seed)
    assert [labelled(backwards, name)[::-1] for name in SPLITS] == parts


def test_the_shares_are_met_and_the_seed_matters(caplog):
    graph = load_graph(split=(0.7, 0.05, 0.25), seed=1)
    sizes = [len(getattr(graph, name)) for name in SPLITS]
    assert sizes == pytest.approx([share * sum(sizes) for share in (0.7, 0.05, 0.25)], abs=1)
    assert graph != load_graph(split=(0.7, 0.05, 0.25), seed=2)
    assert not caplog.records


def test_a_sparse_graph_says_that_it_cannot_meet_the_shares(caplog):
    graph = load_graph([("hub", "r", f"leaf{i}") for i in range(50)])
    assert len(graph.train) == 50
    assert "--split 0.8,0.1,0.1" in caplog.text
    assert "50 train, 0 valid and 0 test" in caplog.text


@pytest.mark.parametrize(
    "split", [(80, 10, 10), (0.8, 0.2), (0, 0.5, 0.5), (1.1, -0.1, 0), (float("nan"), 0, 0), "x"]
)
def test_impossible_shares_are_refused(split):
    with pytest.raises(UserError, match="--split takes"):
        load_graph(TRIPLES, split=split)


def test_a_negative_seed_is_refused():
    with pytest.raises(UserError, match="--split-seed"):
        load_graph(TRIPLES, seed=-1)


def test_family_and_its_split_are_the_same_everywhere():
    graph = load_graph("Family")
    assert graph.fingerprint() == "1b26d4fa4a9c064a5d0c6dcca2577e23dddb5444e2a21d2fc3128e370ca9310f"


def test_family_obeys_the_rules_of_kinship():
    triples = labelled(load_graph(split=(1, 0, 0)))

    def pairs(*relations):
        return {(head, tail) for head, relation, tail in triples if relation in relations}

    parents = pairs("mother_of", "father_of")
    assert parents == {(parent, child) for child, parent in pairs("daughter_of", "son_of")}
    grandparents = {(a, d) for a, b in parents for c, d in parents if b == c}
    assert grandparents == pairs("grandmother_of", "grandfather_of")
    assert not pairs("wife_of") & pairs("sister_of", "cousin_of")
