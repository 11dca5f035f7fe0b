from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from fastkge.data import GRAPH_FILES, Graph, Labels, graph_from_files, graph_to_files, load_graph, summarize
from fastkge.errors import UserError
from tests.data.graphs import load_whole

GRAPH = Graph(
    Labels(["b", "é", "a"]), Labels(["r"]), np.array([[0, 0, 1], [1, 0, 2]]), np.array([[2, 0, 0]]), []
)


def test_labels_are_a_sequence_of_strings():
    labels = GRAPH.entities
    assert (list(labels), labels[-1], labels[np.int32(1)], labels[1:]) == (
        ["b", "é", "a"],
        "a",
        "é",
        ["é", "a"],
    )
    assert "é" in labels
    assert "c" not in labels
    assert labels == Labels(pa.chunked_array([["b"], ["é", "a"]])) != Labels(["a", "b", "é"])
    with pytest.raises(IndexError):
        labels[3]


@pytest.mark.parametrize("labels", [["a", "b", "a"], ["a", "a"], ["a", None], [1], "abc"])
def test_labels_must_be_distinct_text(labels):
    with pytest.raises(UserError):
        Labels(labels)


@pytest.mark.parametrize("arrange", [sorted, list])
def test_one_label_or_many_give_the_same_ids(arrange):
    names = arrange(f"{sign}{i}" for i in range(300) for sign in ("é", "z", "😀", "\uffee"))
    labels, wanted = Labels(names), [*names[::50], "", "zz", "😀😀", None]
    expected = [*range(0, len(names), 50), -1, -1, -1, -1]
    assert labels.ids(pa.array(wanted)).tolist() == [labels.ids([label])[0] for label in wanted] == expected
    assert labels.ids([]).dtype == np.int64


@pytest.mark.parametrize("others", [0, 5000])
def test_suggestions_cover_typos_case_and_parts_of_labels(others):
    known = ["Ada_Berg", "00260881", "http://example.org/resource/Lisbon"]
    labels = Labels([*(f"Q{i}x" for i in range(others)), *known])
    assert [labels.close_to(text)[0] for text in ("ada breg", "260881", "lisbon")] == known
    assert labels.close_to("~~~~") == labels.close_to("") == []


@pytest.mark.parametrize(
    ("triples", "message"),
    [
        ([[0, 0, 0], [0, 0, 3]], "Row 1 of test has the tail id 3"),
        ([[0, 1, 0]], "relation id 1"),
        ([[-1, 0, 0]], "head id -1"),
        ([[2**32, 0, 0]], "head id 4294967296"),
        ([[0.0, 0.0, 0.0]], "integer ids"),
        ([[0, 0]], "shape"),
    ],
)
def test_a_graph_refuses_ids_without_a_label(triples, message):
    with pytest.raises(UserError, match=message):
        replace(GRAPH, test=np.array(triples))


def test_the_fingerprint_follows_labels_triples_and_splits():
    others = [
        replace(GRAPH, entities=Labels(["bé", "", "a"])),
        replace(GRAPH, relations=Labels(["s"])),
        replace(GRAPH, train=GRAPH.train[::-1]),
        replace(GRAPH, valid=GRAPH.test, test=GRAPH.valid),
    ]
    assert len({graph.fingerprint() for graph in [GRAPH, *others]}) == 5
    assert replace(GRAPH, entities=Labels(pa.array(["x", "b", "é", "a"], pa.large_string())[1:])) == GRAPH
    assert load_graph(GRAPH) is GRAPH


def test_the_stored_form_gives_the_graph_back():
    files = graph_to_files(GRAPH)
    assert tuple(files) == GRAPH_FILES
    assert graph_from_files(files) == GRAPH
    for name in GRAPH_FILES:
        with pytest.raises(UserError, match=name):
            graph_from_files({**files, name: files[name][:-5]})


def test_the_summary_counts_each_flaw():
    ab, bc = ("a", "r", "b"), ("b", "r", "c")
    splits = {
        "train": [ab, ab, ab, bc],
        "valid": [bc, ("a", "r", "x")],
        "test": [ab, ab, ("x", "r", "y"), ("y", "s", "a"), ("b", "r", "a")],
    }
    summary = summarize(load_graph(splits))
    assert (summary.entities, summary.relations, summary.train, summary.valid, summary.test) == (
        5,
        2,
        4,
        2,
        5,
    )
    assert (summary.duplicates, summary.valid_in_train, summary.test_in_train) == (3, 1, 2)
    assert (summary.unseen_entities, summary.valid_with_unseen, summary.test_with_unseen) == (2, 1, 2)
    assert summary.unseen_relations == 1
    assert len(summary.notes()) == 4
    assert summarize(load_graph()).notes() == []


def test_labels_that_only_look_alike_are_kept_apart_and_reported():
    graph = load_whole([("Zo\xeb", "r", "Zoe\u0308"), ("a b", "r ", "a\xa0b"), ("e\u0301", "r", "x")])
    summary = summarize(graph)
    assert (summary.entities, summary.relations, summary.lookalike_labels) == (6, 2, 3)
