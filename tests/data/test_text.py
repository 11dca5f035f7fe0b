import bz2
import csv
import gzip
import lzma

import pytest

from fastkge.data import dialect, files, summarize
from fastkge.data.reading import MAX_LABEL
from fastkge.errors import UserError
from tests.data.graphs import HEADER, TRIPLES, as_csv, joined, load_whole, read_back, write

TABLE = [HEADER, *TRIPLES]
WORDS = [tuple(cell.replace(" ", "_") for cell in row) for row in TRIPLES]

SAVED_FORMS = {
    "commas": joined(TRIPLES, ","),
    "semicolons": joined(TRIPLES, ";"),
    "pipes": joined(TRIPLES, "|"),
    "crlf": joined(TABLE, end="\r\n"),
    "cr": joined(TABLE, end="\r"),
    "no final line end": joined(TRIPLES).rstrip(),
    "bom": "\ufeff" + joined(TRIPLES),
    "bom before a quote": "\ufeff" + as_csv(TABLE, quoting=csv.QUOTE_ALL),
    "blank rows": "\n\n" + joined(TRIPLES[:2], ",") + "\n  \n,,\n" + joined(TRIPLES[2:], ",") + ",,,,\n\n",
    "spaces around cells": joined(TABLE, " , ", " \n"),
    "spaces around quotes": joined([[f'"{cell}"' for cell in row] for row in TABLE], " , "),
    "quoted tsv": as_csv(TABLE, delimiter="\t", quoting=csv.QUOTE_ALL),
    "quoted and space-separated": as_csv(TRIPLES, delimiter=" "),
    "trailing separators": joined(TABLE, ";", ";\n"),
    "one trailing separator": joined(TRIPLES[:1], end="\t\n") + joined(TRIPLES[1:]),
    "capital header": joined([("SUBJECT", "Predicate", "object"), *TRIPLES]),
    "short header": joined([("?s", "?p", "?o"), *TRIPLES]),
    "source and target": joined([("source", "kinship", "target"), *TRIPLES], ","),
    "reordered": joined([(t, h, r) for h, r, t in TABLE], ","),
    "suffixed header": joined([(":START_ID", ":END_ID", ":TYPE"), *((h, t, r) for h, r, t in TRIPLES)], ","),
    "index and source columns": joined(
        [("", *HEADER, "source"), *(("1", *row, "web") for row in TRIPLES)], ","
    ),
    "pandas' unnamed columns": joined([("0", "1", "2"), *TRIPLES], ","),
    "title": "Our family graph\n" + joined(TABLE, ","),
    "title with commas": "Graph, second draft, 2024\n\n" + joined(TABLE, ","),
    "title with header words": "Head relation tail export\nExported:;today;\n" + joined(TABLE, ";"),
    "title and no header": "Our family graph\n\n" + joined(TRIPLES),
    "comment": "# head relation tail\n" + joined(TRIPLES),
    "sep line": "sep=;\n" + joined(TABLE, ";"),
    "markdown": "".join(f"| {' | '.join(row)} |\n" for row in [HEADER, ("---",) * 3, *TRIPLES]),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_clean_graph(tmp_path, form):
    assert load_whole(write(tmp_path, SAVED_FORMS[form])) == load_whole(TRIPLES)


@pytest.mark.parametrize(
    "text",
    [
        joined(WORDS, " "),
        joined(WORDS, "   ", " \n"),
        joined(WORDS[:4], " ") + "  " + joined(WORDS[4:], " \t"),
        "# head relation tail\n" + joined(WORDS, " "),
        "Our family graph\n\n" + joined([HEADER, *WORDS], " "),
    ],
)
def test_runs_of_spaces_separate_cells(tmp_path, text):
    assert read_back(write(tmp_path, text)) == WORDS


@pytest.mark.parametrize(("suffix", "module"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_read_and_truncated_ones_refused(tmp_path, suffix, module):
    data = module.compress(joined(TABLE).encode())
    assert read_back(write(tmp_path, data, f"graph.tsv.{suffix}")) == TRIPLES
    with pytest.raises(UserError, match=r"Cannot read .*cut"):
        load_whole(write(tmp_path, data[:-9], f"cut.tsv.{suffix}"))


def test_labels_are_exact_text(tmp_path):
    labels = [
        "nan",
        "NULL",
        "NA",
        "007",
        "7",
        "1e5",
        '5"',
        '"Heroes"',
        '"Weird Al" Y',
        "a,b;c",
        "#1",
        "韩",
        "a\\n",
    ]
    triples = [(label, "x_inverse", other) for label, other in zip(labels, labels[::-1], strict=True)]
    assert read_back(write(tmp_path, joined(triples))) == triples
    assert read_back(write(tmp_path, as_csv(triples))) == triples


def test_a_tsv_from_pandas_loses_its_escaping(tmp_path):
    triples = [('5" disk', "fits", "a"), ("a", "fits", '"Heroes"')]
    assert read_back(write(tmp_path, as_csv(triples, delimiter="\t"))) == triples


def test_an_unclosed_quote_in_a_tsv_joins_no_rows(tmp_path):
    triples = [('"a', "r", "b"), ('c"', "r", "d")]
    assert read_back(write(tmp_path, joined(triples))) == triples


def test_header_words_in_a_real_triple_do_not_make_it_a_header(tmp_path, caplog):
    for triples in (
        [("head", "opposite_of", "tail"), ("up", "opposite_of", "down")],
        [("source", "flows_to", "target"), ("a", "flows_to", "b")],
        [("0", "1", "2"), ("2", "0", "1")],
    ):
        assert read_back(write(tmp_path, joined(triples))) == triples
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        ("Ada B,knows,Leo C\nLeo C,knows,Ada B\n", "line 1.*--delimiter comma", {"delimiter": ","}, "Ada B"),
        ("a,b;r;c,d\nc,d;r;a,b\n", "line 1.*--delimiter semicolon", {"delimiter": "semicolon"}, "a,b"),
        ("drug,relation,gene\na,r,b\n", "line 1.*--header.*--no-header", {"header": True}, "a"),
        ("h r t\na r b\n", "line 1.*--header.*--no-header", {"header": False}, "h"),
        ("user,act,item\n1,0,2\n2,0,3\n3,1,1\n", "line 1.*--header", {"header": True}, "1"),
        ("x,r,y\nhead,relation,tail\na,r,b\n", "line 1.*above the header.*--header", {"header": True}, "a"),
        ("Our family graph\na\tr\tb\nb\tr\tc\n", "line 1.*title.*--no-header", {"header": False}, "a"),
        ("a\tr\tb\t0.5\nb\tr\tc\t0.1\n", "line 1.*4 columns.*--columns", {"columns": "3,2,1"}, "b"),
        ("id,x,y,z\n1,a,r,b\n2,b,r,c\n", "line 1.*--columns", {"columns": ["X", "y", "z"]}, "a"),
        (
            "head_id,head_name,relation,tail\n1,a,r,b\n",
            "line 1.*the head.*--columns",
            {"columns": [2, 3, 4]},
            "a",
        ),
        ("2\n5 6 0\n6 7 0\n", "line 1.*OpenKE.*--columns", {"columns": "1,3,2"}, "5"),
    ],
)
def test_an_ambiguous_file_names_the_line_and_the_flag_that_settles_it(
    tmp_path, text, message, options, first
):
    path = write(tmp_path, text)
    with pytest.raises(UserError, match=message):
        load_whole(path)
    assert read_back(path, **options)[0][0] == first


def test_the_csv_suffix_settles_commas_against_spaces(tmp_path):
    path = write(tmp_path, "Ada B,knows,Leo C\n", "graph.CSV")
    assert read_back(path) == [("Ada B", "knows", "Leo C")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,r,b\n\nb,r\nc,r,d\n", "line 3: expected 3 comma-separated cells but found 2"),
        ("a,r\nb,r,c\nc,r,d\n", "line 1.*faulty triple"),
        ("a,r,b\nb,r,Smith, J\nc,r,d\n", "line 2.*found 4"),
        ("a,r,b,\nb,r,c,x\nc,r,d,\n", "line 2.*found 4"),
        ("a r b\nNew York in USA\nc r d\n", "line 2.*found 4"),
        ('"a\nb",r,c\n\nc,,d\nd,r,e\n', "line 4: the relation is missing"),
        ('a,r,b\n"Weird Al" Y,r,c\nc,r,d\n', "line 2: a cell starts with a quote"),
        ('a,r,b\nb,r,"c\nc,r,d\nd,r,e\n', "line 2: a cell starts with a quote"),
        ("head,relation,tail\na,r,b\nhead,relation,tail\n", "line 3.*looks like a header"),
        ("head,relation,tail\n", "no triples"),
        ("", "no triples"),
        ("a\nb\n", "3 columns, but found 1"),
        ("a\tb\nc\td\n", "3 columns, but found 2"),
        pytest.param(f"a,r,b\nb,r,{'x' * (MAX_LABEL + 1)}\n", "line 2: the tail is longer", id="label"),
        pytest.param("a,r,b\n" + "x" * 3 * files.MAX_ROW, "line 2: a row must be shorter", id="row"),
    ],
)
def test_a_faulty_row_is_refused_by_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_whole(write(tmp_path, text))


def test_a_skipped_title_and_an_odd_first_row_are_announced(tmp_path, caplog):
    load_whole(write(tmp_path, "Graph\n" + joined(TABLE)))
    assert "line 1: skipped as a title: ['Graph']" in caplog.text
    assert len(read_back(write(tmp_path, joined([("Kopf", "Art", "Ziel"), *TRIPLES])))) == 6
    assert "line 1: ['Kopf', 'Art', 'Ziel'] is read as a triple" in caplog.text
    assert len(read_back(write(tmp_path, joined(WORDS, " ") + "# the end\n"))) == 6
    assert "line 6: `#` is read as a head" in caplog.text


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-16-le", 1), ("cp1252", 3)])
def test_another_encoding_needs_its_flag(tmp_path, encoding, line):
    path = write(tmp_path, joined(TRIPLES).encode(encoding))
    with pytest.raises(UserError, match=f"line {line}: .*--encoding"):
        load_whole(path)
    assert read_back(path, encoding=encoding) == TRIPLES


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-9"},
        {"encoding": "hex"},
        {"encoding": "utf-16"},
        {"delimiter": "::"},
        {"columns": "0,1,2"},
        {"columns": "1,2"},
        {"columns": "1,2,4"},
        {"columns": "head,1,tail"},
        {"columns": "head,verb,tail"},
    ],
)
def test_a_bad_option_is_refused_by_its_flag(tmp_path, options):
    with pytest.raises(UserError, match=f"--{next(iter(options))}"):
        load_whole(write(tmp_path, joined(TABLE)), **options)


def test_rows_and_line_numbers_survive_the_edges_of_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW", 64)
    monkeypatch.setattr(dialect, "MAX_ROW", 64)
    triples = [(f"a{i}", "r", f'line\n"{i}"' if i % 5 == 4 else f"b{i}") for i in range(100)]
    graph = load_whole(write(tmp_path, as_csv(triples)))
    assert graph == load_whole(triples)
    assert summarize(graph).multiline_labels == 20
    with pytest.raises(UserError, match="line 121: a cell starts with a quote"):
        load_whole(write(tmp_path, as_csv(triples) + '"open,r,b\n' + "a,r,b\n" * 50))
