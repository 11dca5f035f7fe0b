import shlex
import sys

import pytest

import fastkge
from bench.accuracy.__main__ import measure
from bench.accuracy.rows import ROWS, Row
from bench.accuracy.table import render
from fastkge.cli import main


def test_a_row_is_recorded_from_the_run_that_was_validated(tmp_path):
    row = Row("family", {"model": "distmult", "dim": 8, "max_steps": 5})
    validated = measure(row, "family", tmp_path, resume=False, test=False)
    tested = measure(row, "family", tmp_path, resume=True, test=True)
    assert "mrr" not in validated
    assert (tested["steps"], tested["valid_mrr"]) == (5, validated["valid_mrr"])
    assert tested["mrr"] == fastkge.load_run(tmp_path).evaluate("test")["mrr"]


def test_the_table_marks_misses_and_rows_that_were_not_run():
    machine = {"device": "cpu", "cpu": "Some CPU", "threads": 2, "versions": {"torch": "2"}}
    record = {"hits@1": 0.1, "hits@10": 0.5, "parameters": 1, "seconds": 1, "seed": 0, "machine": machine}
    missed, met, absent, *_ = ROWS
    results = {
        missed: record | {"mrr": ROWS[missed].target - 0.01},
        met: record | {"mrr": ROWS[met].target},
    }
    lines = {line.split()[1]: line for line in render(results).splitlines() if line.startswith("|")}
    assert "missed" in lines[missed]
    assert "missed" not in lines[met]
    assert "not run" in lines[absent]


@pytest.mark.parametrize("name", ["narrow-complex-wn18rr", "by-rows-ln-distmult-fb15k-237", "ln-transe-umls"])
def test_a_rows_command_line_gives_the_settings_that_it_is_run_with(name, tmp_path, monkeypatch):
    _, *options = shlex.split(ROWS[name].command_line)
    arguments = ["train", "family", *options, "--max-steps", "1", "--no-eval", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["fastkge", *arguments])
    with pytest.raises(SystemExit, match="0"):
        main()
    run = fastkge.train("family", **ROWS[name].arguments, max_steps=1, evaluate=False)
    assert fastkge.load_run(tmp_path).settings == run.settings
