import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from fastkge.data import load_graph, numbering, tables
from fastkge.errors import UserError
from tests.data.graphs import HEADER, TRIPLES, joined, labelled, load_whole, read_back, write

SPLITS = {"train": TRIPLES[:3], "valid": TRIPLES[3:4], "test": [("Leo", "knows", "Newcomer")]}


def write_folder(folder, names):
    folder.mkdir(parents=True)
    for name, triples in zip(names, SPLITS.values(), strict=True):
        if name:
            write(folder, joined(triples), name)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("TRAIN.TSV", "dev.tsv", "test"),
        ("g_train.csv", "g_val.csv", "g_test.csv"),
    ],
)
def test_a_folder_keeps_its_splits(tmp_path, names):
    folder = write_folder(tmp_path / "graph", names)
    write(folder, "not a split", "negative_test.txt")
    graph = load_graph(folder)
    assert {name: labelled(graph, name) for name in SPLITS} == SPLITS
    assert graph == load_graph(SPLITS)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_reads_like_its_folder(tmp_path, kind):
    folder = write_folder(tmp_path / "root" / "graph", ("train.txt", "valid.txt", "test.txt"))
    write(folder, b"\0\5", "._train.txt")
    assert load_graph(shutil.make_archive(tmp_path / "graph", kind, folder.parent)) == load_graph(SPLITS)


def test_a_folder_may_lack_a_split(tmp_path, caplog):
    graph = load_graph(write_folder(tmp_path / "graph", ("train.txt", None, "test.txt")), seed=3)
    assert (len(graph.train), graph.valid.shape, len(graph.test)) == (3, (0, 3), 1)
    assert "already split" in caplog.text


def test_a_folder_with_only_train_is_split(tmp_path):
    triples = labelled(load_graph())
    write(tmp_path, joined(triples), "train.txt")
    assert load_graph(tmp_path) == load_graph(triples)
    assert len(load_graph(tmp_path).test) == round(len(triples) / 10)


def test_unusable_paths_are_refused(tmp_path):
    for source, message in [
        (write_folder(tmp_path / "a", (None, "valid.txt", "test.txt")), "no train file"),
        (write_folder(tmp_path / "b", ("train.txt", "valid.txt", "dev.txt")), "several valid files"),
        (write(tmp_path, "PK", "graph.xlsx"), "Save it as TSV"),
        (write(tmp_path, "text", "graph.parquet"), "as Parquet"),
        (write(tmp_path, "text", "graph.zip"), "Cannot read"),
        ("fb15k237", "Did you mean fb15k-237"),
        ("", "no file, folder or known graph"),
    ]:
        with pytest.raises(UserError, match=message):
            load_graph(source)


@pytest.fixture
def openke(tmp_path):
    write(tmp_path, "3\nNew York\t2\n007\t0\nb\t1\n", "entity2id.txt")
    write(tmp_path, "2\nz 0\ny 1\n", "relation2id.txt")
    write(tmp_path, "2\r\n2 0 1\r\n1\t2\t0\r\n", "train2id.txt")
    write(tmp_path, "1\n0 1 1\n", "test2id.txt")
    return tmp_path


def test_openke_keeps_its_ids_and_has_the_relation_last(openke):
    graph = load_graph(openke)
    assert (list(graph.entities), list(graph.relations)) == (["007", "b", "New York"], ["z", "y"])
    assert (graph.train.tolist(), graph.test.tolist()) == ([[2, 1, 0], [1, 0, 2]], [[0, 1, 1]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train2id.txt", "3\n2 0 1\n", "promises 3 rows, but 1"),
        ("train2id.txt", "1\n2 1 2\n", "line 2: the relation '2' is not an id"),
        ("train2id.txt", "1\n-1 1 0\n", "line 2: the head '-1' is not an id"),
        ("train2id.txt", "2 0 1\n", "line 1: .*count"),
        ("entity2id.txt", "3\na 0\nb 1\nc 3\n", "no gap"),
        ("entity2id.txt", "3\na 0\nb 1\na 2\n", "'a' has two ids"),
    ],
)
def test_a_faulty_openke_file_is_named(openke, name, text, message):
    write(openke, text, name)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_graph(openke)


def test_turtle_gives_the_same_labels_at_every_load(tmp_path):
    text = '\ufeff@prefix x: <urn:x:> . <a> x:r "5", 5, "5"@en, _:b, [ x:r <#c> ] .'
    triples = read_back(write(tmp_path, text, "graph.ttl"))
    integer = '"5"^^<http://www.w3.org/2001/XMLSchema#integer>'
    assert {tail for _, _, tail in triples} == {'"5"', integer, '"5"@en', "_:b", "_:graph.ttl#0", "#c"}
    assert triples[0] == ("a", "urn:x:r", '"5"')


def test_faulty_rdf_and_a_missing_extra_are_explained(tmp_path, monkeypatch):
    path = write(tmp_path, "<urn:a> <urn:r> <urn:b> .\n<urn:a> <urn:r> b .\n", "graph.nt")
    with pytest.raises(UserError, match="line 2"):
        load_graph(path)
    monkeypatch.setitem(sys.modules, "pyoxigraph", None)
    with pytest.raises(UserError, match=r"fastkge\[rdf\]"):
        load_graph(path)


def test_tables_in_memory_are_read_by_their_column_names(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_ROWS", 2)
    frame = pd.DataFrame(TRIPLES, columns=["Subject", "Predicate", "Object"], index=[9, 3, 5, 1, 7])
    wide = frame.assign(weight=0.5).iloc[:, ::-1]
    pd.DataFrame(frame.to_numpy(), columns=list("xyz"), index=frame.index).to_parquet(tmp_path / "g.parquet")
    for source in (
        wide,
        wide.astype({"Subject": "category", "Object": object}),
        wide.to_dict("records"),
        wide.to_records(index=False),
        pa.Table.from_pandas(wide),
        pd.DataFrame(TRIPLES),
        [row[::-1] for row in [HEADER, *TRIPLES]],
        tmp_path / "g.parquet",
    ):
        assert read_back(source) == TRIPLES
    assert read_back(wide, columns=["object", 3, "Subject"]) == [row[::-1] for row in TRIPLES]


def test_a_frame_that_took_a_triple_for_its_header_is_pointed_out(caplog):
    load_whole(pd.DataFrame(TRIPLES[1:], columns=TRIPLES[0]))
    assert "look like a triple" in caplog.text


def test_integers_become_their_digits_and_dense_ids_are_kept():
    ids = np.array([[i, i % 2, 11 - i] for i in range(12)])
    for source in (ids, torch.tensor(ids), ids.tolist(), list(ids), pd.DataFrame(ids)):
        assert load_whole(source).train.tolist() == ids.tolist()
    assert read_back(pd.DataFrame([(2**63 + 1, "r", 7), (1, "r", "007")])) == [
        ("9223372036854775809", "r", "7"),
        ("1", "r", "007"),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame([("a", "r", "b"), ("a", "r", None)]), "row 2: the tail is missing"),
        (pd.DataFrame([(1, "r", 2), (1, "r", None)]), "type double and lacks 1"),
        (pd.DataFrame([(1, "r", 2), (1, "r", None)]).convert_dtypes(), "row 2: the tail is missing"),
        (pa.table({"head": ["a"], "relation": [None], "tail": ["b"]}), "row 1: the relation is missing"),
        ([("a", "r", "b"), (float("nan"), "r", "b")], "row 2: the head is missing"),
        ([("a", "r", 7.0)], "row 1: 7.0 is a float"),
        ([("a", "r", True)], "True is a bool"),
        (np.ones((2, 3)), "type double"),
        ([("a", "r", "b"), ("a", "r", "b", "c")], "row 2: expected 3 values"),
        (["abc"], r"row 1: expected a \(head, relation, tail\)"),
        ([{"head": "a", "relation": "r", "tail": "b"}, ("a", "r", "b")], "first row's keys"),
        ([], "no triples"),
        ({"training": TRIPLES}, "`train`"),
        (7, "Cannot load"),
    ],
)
def test_values_that_are_not_labels_are_refused(source, message):
    with pytest.raises(UserError, match=message):
        load_graph(source)


def test_ids_do_not_depend_on_batches_backlogs_or_row_order(monkeypatch):
    triples = labelled(load_graph())[:400]
    monkeypatch.setattr(tables, "BATCH_ROWS", 37)
    monkeypatch.setattr(numbering, "_BACKLOG_BYTES", 0)
    graph = load_whole(triples[::-1])
    assert labelled(graph) == triples[::-1]
    assert list(graph.entities) == sorted({label for row in triples for label in row[::2]})


@pytest.mark.parametrize("inverses", [False, True])
def test_pykeen_keeps_its_ids_and_adds_no_inverse_relations(inverses):
    from pykeen.datasets import EagerDataset
    from pykeen.triples import CoreTriplesFactory, TriplesFactory

    ids = {
        "entity_to_id": {"Zoë": 0, "Leo": 1, "007": 2, "Ada Berg": 3},
        "relation_to_id": {"son_of": 0, "knows": 1},
    }
    train = TriplesFactory.from_labeled_triples(np.array(TRIPLES[:4]), create_inverse_triples=inverses, **ids)
    test = TriplesFactory.from_labeled_triples(np.array(TRIPLES[4:]), **ids)
    graph = load_graph(EagerDataset(train, test))
    assert (list(graph.entities), list(graph.relations)) == tuple(map(list, ids.values()))
    assert graph.train.tolist() == train.mapped_triples.tolist()
    assert (sorted(labelled(graph)), labelled(graph, "test")) == (sorted(TRIPLES[:4]), TRIPLES[4:])
    assert labelled(load_whole(train)) == labelled(graph)

    bare = CoreTriplesFactory(train.mapped_triples, 4, 2, create_inverse_triples=inverses)
    assert list(load_whole(bare).relations) == ["0", "1"]
    with pytest.raises(UserError, match="differ in entity_to_id"):
        load_graph({"train": train, "test": TriplesFactory.from_labeled_triples(np.array(TRIPLES[4:]))})


def test_loading_imports_neither_torch_nor_an_optional_package(tmp_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'pooch', 'pyoxigraph', 'pykeen']));"
        "from fastkge.data import load_graph, summarize; print(summarize(load_graph(sys.argv[1])).entities)"
    )
    command = [sys.executable, "-c", code, write(tmp_path, joined(TRIPLES))]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "4\n"
