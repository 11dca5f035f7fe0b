import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import fastkge
from fastkge import batch_prediction, embeddings
from tests.harness.devices import DEVICE
from tests.harness.graphs import MODELS, build, ring, umls


def untrained(name, graph):
    return fastkge.Run(build(MODELS[name], graph).to(DEVICE).eval(), graph)


def read_tsv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, dialect="excel-tab"))


@pytest.mark.parametrize("side", ["head", "tail"])
@pytest.mark.parametrize("name", MODELS)
def test_predictions_are_the_best_scores_without_the_known_answers(name, side):
    graph = umls()
    run = untrained(name, graph)
    every = np.concatenate([graph.train, graph.valid, graph.test])[:, :: 1 if side == "head" else -1]
    entity, relation, _ = every[-1].tolist()
    known = set(every[(every[:, 0] == entity) & (every[:, 1] == relation), 2])
    asked = torch.tensor([[entity], [relation + 46 * (side == "tail")]], device=DEVICE)
    scores, order = (column.tolist() for column in run.model.scores(*asked)[0].sort(descending=True))
    query = {side: graph.entities[entity], "relation": graph.relations[relation]}

    found = run.predict(**query, top=5)
    assert [row["entity"] for row in found] == [graph.entities[i] for i in order if i not in known][:5]
    assert len(run.predict(**query, top=10**9)) == 135 - len(known)
    kept = run.predict(**query, top=135, keep_known=True)
    assert [row["score"] for row in kept] == pytest.approx(scores, abs=1e-4)
    assert {row["entity"] for row in kept if row["known"]} == {graph.entities[i] for i in known}


@pytest.mark.parametrize("name", ["sdformer", "transh-lifted"])
def test_a_triples_score_is_its_tails_score_in_a_prediction(name):
    run = untrained(name, umls())
    found = run.predict(head="alga", relation="isa", top=135, keep_known=True)
    scores = run.score([("alga", "isa", row["entity"]) for row in found])
    assert scores == pytest.approx([row["score"] for row in found], abs=1e-4)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"head": "Algae", "relation": "isa"}, "unknown entity 'Algae': did you mean 'alga'"),
        ({"tail": "alga", "relation": "is_a"}, "unknown relation 'is_a': did you mean 'isa'"),
        ({"relation": "isa"}, "either a head or a tail"),
        ({"head": "alga", "relation": "isa", "top": 0}, "top must be at least 1"),
    ],
)
def test_a_query_that_cannot_be_answered_says_why(query, message):
    with pytest.raises(fastkge.UserError, match=message):
        untrained("transe", umls()).predict(**query)


@pytest.mark.parametrize("suffix", [".tsv", ".parquet"])
def test_a_file_of_queries_is_answered_row_for_row(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(batch_prediction, "_ANSWERS_AT_ONCE", 6)
    run, out = untrained("complex", ring()), tmp_path / f"answers{suffix}"
    lines = [
        "e1\tplus1\t?",
        "nobody\tplus1\t?",
        "?\tplus2\te4",
        "",
        "e1\tplus1\te9",
        "e1\tminus\t",
        "?\tplus1\t?",
    ]
    (tmp_path / "queries.tsv").write_text("\n".join(["head\trelation\ttail", *lines]))
    assert run.predict_file(tmp_path / "queries.tsv", out, top=2, keep_known=True) == (7, 4)
    rows = read_tsv(out) if suffix == ".tsv" else pq.read_table(out).to_pylist()
    assert [bool(row["error"]) for row in rows] == [False, True, False, True, False, True, True]
    assert (rows[1]["head"], rows[1]["error"], rows[5]["error"]) == (
        "nobody",
        "unknown head",
        "unknown relation",
    )
    assert float(rows[4]["score"]) == pytest.approx(run.score([("e1", "plus1", "e9")])[0])
    for row, query in [(0, {"head": "e1", "relation": "plus1"}), (2, {"tail": "e4", "relation": "plus2"})]:
        second = run.predict(**query, top=2, keep_known=True)[1]
        assert (rows[row]["entity_2"], float(rows[row]["score_2"])) == (
            second["entity"],
            pytest.approx(second["score"]),
        )
        assert str(rows[row]["known_2"]).lower() == str(second["known"]).lower()


def test_no_label_becomes_a_spreadsheet_formula_or_breaks_a_row(tmp_path):
    labels = [
        "=1+1",
        "@sum",
        "-2",
        "+x",
        "'=a",
        "'hood",
        '5"',
        "a\tb",
        "two\nlines",
        "carriage\rreturn",
        "007",
    ]
    graph = fastkge.load_graph([(label, "r", "=1+1") for label in labels], split=(1, 0, 0))
    (tmp_path / "queries.tsv").write_text("=1+1\tr\t?\n")
    untrained("transe", graph).predict_file(
        tmp_path / "queries.tsv", tmp_path / "out.tsv", top=99, keep_known=True
    )
    (row,) = read_tsv(tmp_path / "out.tsv")
    assert row["head"] == "'=1+1"
    assert {row[f"entity_{place + 1}"] for place in range(11)} == {
        *(f"'{label}" for label in labels[:5]),
        *labels[5:],
    }


def test_a_failed_batch_keeps_the_files_that_were_there(tmp_path):
    run, out = untrained("transe", ring()), tmp_path / "out.tsv"
    out.write_text("e1\tplus1\t?\n")
    for queries, message in [(tmp_path / "missing.tsv", "missing.tsv"), (out, "is the file of queries")]:
        with pytest.raises(fastkge.UserError, match=message):
            run.predict_file(queries, out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["e1\tplus1\t?\n"]


@pytest.mark.parametrize("name", ["sdformer", "complex-lifted"])
def test_embeddings_are_written_with_their_labels(name, tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_ROWS", 7)
    run = untrained(name, ring())
    run.write_embeddings(tmp_path / "numpy")
    run.write_embeddings(tmp_path / "parquet", "parquet")
    rows = run.model.relation_rows(torch.arange(8, device=DEVICE))
    tables = {"entities": run.model.embed(), "relations": rows[:4], "inverse_relations": rows[4:]}
    for part, vectors in tables.items():
        table = pq.read_table(tmp_path / "parquet" / f"{part}.parquet").to_pydict()
        labels = list(ring().entities if part == "entities" else ring().relations)
        assert table["label"] == json.loads((tmp_path / "numpy" / f"{part}.json").read_text()) == labels
        for written in (table["embedding"], np.load(tmp_path / "numpy" / f"{part}.npy")):
            np.testing.assert_allclose(written, vectors.detach().cpu(), atol=1e-5)
    with pytest.raises(fastkge.UserError, match="already exists"):
        run.write_embeddings(tmp_path / "numpy")


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_predictions_follow_a_change_to_a_lifted_models_weights(kept_bytes, monkeypatch):
    monkeypatch.setattr("fastkge.prediction._KEPT_BYTES", kept_bytes)
    run = untrained("distmult-lifted", ring())
    for weight in run.model.entities.parameters():
        weight.data.normal_(std=0.3)
        (best,) = run.predict(head="e1", relation="plus1", top=1)
        assert best["score"] == pytest.approx(run.score([("e1", "plus1", best["entity"])])[0], abs=1e-4)
