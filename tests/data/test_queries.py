import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastkge.data import files, read_queries, read_table
from fastkge.errors import UserError
from tests.data.graphs import HEADER, TRIPLES, joined, write


def rows(batches, *names):
    return [tuple(row[name] for name in names or HEADER) for batch in batches for row in batch.to_pylist()]


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("header", [[], [HEADER]])
def test_the_missing_end_is_empty_or_a_question_mark(tmp_path, delimiter, header):
    queries = [("", "r", "007"), ("a b", "r", "?"), ("NA", "r", ""), ("?", "r", "b")]
    path = write(tmp_path, joined(header + queries, delimiter))
    assert rows(read_queries(path), *HEADER, "problem") == [
        (None, "r", "007", None),
        ("a b", "r", None, None),
        ("NA", "r", None, None),
        (None, "r", "b", None),
    ]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("head,relation\na,r\n", ("a", "r", None)),
        ("Object\tPredicate\na\tr\n", (None, "r", "a")),
        ("id,relation,tail\n1,r,a\n", (None, "r", "a")),
        ("h r ?\n", ("h", "r", None)),
        ("a\tr\t\n", ("a", "r", None)),
    ],
)
def test_a_header_says_which_end_a_narrow_file_has(tmp_path, text, query):
    assert rows(read_queries(write(tmp_path, text))) == [query]


def test_two_columns_without_a_header_are_refused(tmp_path):
    with pytest.raises(UserError, match="need a header"):
        list(read_queries(write(tmp_path, "a,r\nb,r\n")))


@pytest.mark.parametrize("block", [files.MAX_ROW, 24])
def test_every_faulty_row_keeps_its_place(tmp_path, monkeypatch, block):
    monkeypatch.setattr(files, "MAX_ROW", block)
    lines = ["junk", "a,r,?", "a,r,b", "", "?,r,?", "a,,?", "a,r,?,x", '"a,r,?', "?,r,b", "", ""]
    found = rows(read_queries(write(tmp_path, "\n".join(lines) + "\n")), "line", "problem")
    reasons = ["found 1", None, None, "blank", "are missing", "relation", "found 4", "quote", None]
    assert [line for line, _ in found] == list(range(1, 10))
    for (_, problem), reason in zip(found, reasons, strict=True):
        assert problem is None if reason is None else reason in problem


def test_parquet_queries_have_nulls(tmp_path):
    table = pa.table({"tail": [None, 7, None], "relation": ["r", "r", None], "head": ["a", "?", None]})
    pq.write_table(table, tmp_path / "queries.parquet")
    found = rows(read_queries(tmp_path / "queries.parquet"))
    assert found == [("a", "r", None), (None, "r", "7"), (None, None, None)]


def test_read_table_gives_whole_triples_with_their_lines(tmp_path):
    path = write(tmp_path, "Title\n\n" + joined([HEADER, *TRIPLES]))
    assert rows(read_table(path), *HEADER, "line") == [(*row, line) for line, row in enumerate(TRIPLES, 4)]
    with pytest.raises(UserError, match="Cannot read"):
        list(read_table(tmp_path / "absent.tsv"))
