"""Write a random graph in each form, and read the same graph back."""

import csv
import gzip
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastkge.data.dialect import Dialect, Shape
from tests.data.graphs import HEADER, as_csv, joined, labelled, load_whole, read_back, write

AWKWARD = st.sampled_from(["nan", "NULL", "NA", "007", "1e5", '5"', "a,b", "x_inverse", "a b", "韩"])


def graphs(alphabet):
    label = AWKWARD | st.text(alphabet, min_size=1, max_size=6).filter(lambda text: text == text.strip())
    return st.lists(st.tuples(label, label, label), min_size=1, max_size=12)


ANY_TEXT = graphs("ab0 ,;|\t\n\"'\\#é😀")
ONE_LINE = graphs("ab0 ,;|'\\#é😀")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.mark.parametrize("delimiter", ",;| ")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@given(triples=ANY_TEXT, order=st.permutations(range(3)))
def test_quoted_text(folder, delimiter, quoting, triples, order):
    if delimiter == " ":  # there a bare tab separates cells too
        triples = [tuple(cell.replace("\t", "_") for cell in row) for row in triples]
    rows = [[row[place] for place in order] for row in [HEADER, *triples]]
    assert read_back(write(folder, as_csv(rows, delimiter=delimiter, quoting=quoting))) == triples


@given(triples=ONE_LINE)
def test_gzipped_tsv_without_a_header(folder, triples):
    assert read_back(write(folder, gzip.compress(joined(triples).encode()), "graph.tsv.gz")) == triples


@given(triples=ANY_TEXT)
def test_tables(folder, triples):
    frame = pd.DataFrame(triples, columns=HEADER)
    table = pa.Table.from_pandas(frame)
    pq.write_table(table, folder / "graph.parquet")
    for source in (triples, iter(triples), np.array(triples), frame, table, folder / "graph.parquet"):
        assert read_back(source) == triples


@pytest.mark.parametrize("suffix", ["nt", "ttl"])
@given(triples=ANY_TEXT)
def test_rdf(folder, suffix, triples):
    iris = [tuple(f"urn:x:{quote(label)}" for label in row) for row in triples]
    text = "".join(f"<{h}> <{r}> <{t}> .\n" for h, r, t in iris)
    assert read_back(write(folder, text, f"graph.{suffix}")) == iris


@given(triples=ONE_LINE)
def test_openke(tmp_path_factory, triples):
    folder, graph = tmp_path_factory.mktemp("openke"), load_whole(triples)
    for kind, labels in (("entity", graph.entities), ("relation", graph.relations)):
        rows = [(label, str(place)) for place, label in enumerate(labels)]
        write(folder, f"{len(rows)}\n" + joined(rows[::-1]), f"{kind}2id.txt")
    write(folder, f"{len(triples)}\n" + "".join(f"{h} {t} {r}\n" for h, r, t in graph.train), "train2id.txt")
    assert labelled(load_whole(folder)) == triples


@pytest.mark.parametrize("dialect", [Dialect(",", True), Dialect(" ", True), Dialect("\t", False)], ids=str)
@settings(max_examples=150)
@given(data=st.data())
def test_arrow_and_the_row_by_row_path_agree_on_any_text(dialect, data):
    cell = st.sampled_from(
        ["a", "", " b", "c ", '"d"', '"e,\n f"', ' "g"', '"h" ', '"i"j', 'k"', '"', '"l""m"']
    )
    rows = data.draw(st.lists(st.lists(cell, min_size=3, max_size=3), min_size=1, max_size=2))
    text, shape = joined(rows, dialect.delimiter), Shape((0, 1, 2), 3, 3)
    batch = pa.Table.from_batches(dialect.batches([text], 1, shape))
    assert batch.to_pylist() == dialect._irregular_batch(list(dialect.rows(text)), shape).to_pylist()
