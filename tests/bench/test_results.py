import subprocess
import sys
from pathlib import Path

import pytest

import fastkge
from bench import report, results_file, workloads
from bench.markdown import END, START
from bench.measure import Entry, Measure
from bench.results_file import Results
from bench.targets import MAIN, OTHERS

MACHINE = {
    "name": "Some CPU",
    "device": "cpu",
    "cpu": "Some CPU",
    "threads": 2,
    "precision": "fp32",
    "versions": {"torch": "2"},
}
PEAKS = {"fp32_flops": 2e11, "bandwidth": 3e10}


def timed(seconds):
    return {"seconds": seconds, "first_seconds": 9.0, "commit": "abc"}


ROWS = {
    "steps sdformer-128-shared fastkge": timed(0.04),
    "steps sdformer-128-shared baseline-bf16-eager": timed(0.1),
    "steps sdformer-128-shared baseline-bf16-compiled": timed(0.06),
    "steps sdformer-128-shared reference": {"skipped": "too large"},
    "steps sdformer-128-per-query fastkge": timed(0.05),
    "steps sdformer-128-per-query baseline-fp32-eager": timed(0.125),
    "steps sdformer-128-per-query baseline-fp32-compiled": {"failed": "no compiler"},
    "steps lifted-transe fastkge": {"failed": "a fault"},
    "steps odd fastkge": timed(0.05),
    "steps odd baseline-fp32-eager": timed(0.06),
    "steps wide fastkge": timed(0.05),
    "steps wide baseline-fp32-eager": timed(0.15),
    "launches shared fastkge": {"launches": 61},
}


def cells(text, title):
    return next(line for line in text.splitlines() if line.startswith(f"| {title}")).strip("| ").split(" | ")


def test_targets_are_judged_against_the_fastest_baseline_and_nothing_unmeasured_is_claimed():
    text = report.render([Results(MACHINE, PEAKS, ROWS)])
    assert cells(text, "SDFormer step, batch 128, shared")[2] == "1.50× (40 ms against 60 ms) **missed**"
    assert cells(text, "SDFormer step, batch 128, per-query")[2] == "2.50× (50 ms against 125 ms †)"
    assert cells(text, "Lifted TransE")[2] == "**failed**"
    assert cells(text, "Lifted TransH")[2] == "not measured"
    assert cells(text, "Launches in an SDFormer step, shared")[2] == "61 **missed**"
    assert "other 2 rows run at 1.20× to 3.00×" in text
    assert "**Missed** by `steps odd` (1.20×)." in text


def test_the_details_say_why_a_row_has_no_time():
    text = report.details(Results(MACHINE, PEAKS, ROWS))
    assert "skipped: too large" in text
    assert "failed: no compiler" in text


def test_contenders_take_turns_and_one_that_cannot_run_is_recorded():
    calls, rows = [], {}

    class Fixture:
        extra_info = {}  # noqa: RUF012

        def pedantic(self, target, setup, rounds):
            for _ in range(rounds):
                setup()
                target()

    def enter(name):
        if name == "absent":
            pytest.skip("not installed")
        return Entry(lambda: calls.append(name[0]))

    Measure(Fixture(), rows, rounds=3, turn=0).race(["fastkge", "absent", "baseline"], enter, None)
    assert "".join(calls) == "ffbb" + "bf" * 3
    assert (rows["absent"], rows["baseline"]["calls"]) == ({"skipped": "not installed"}, 3)


def test_the_report_replaces_only_what_stands_between_the_markers(tmp_path):
    results, page = Results(MACHINE, PEAKS, ROWS), tmp_path / "speed.md"
    results_file.write(results, tmp_path / "cpu.json")
    page.write_text(f"before\n{START}\nstale\n{END}\nafter\n", encoding="utf-8")
    report.main([str(tmp_path / "cpu.json"), "--page", str(page)])
    expected = f"before\n{START}\n{report.render([results])}\n{END}\nafter\n"
    assert page.read_text(encoding="utf-8") == expected
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_random_graph_stands_in_for_one_that_cannot_be_had(monkeypatch):
    def unavailable(name):
        raise fastkge.UserError(name)

    monkeypatch.setattr(fastkge, "load_graph", unavailable)
    graph, name = workloads.fb15k_237.__wrapped__()
    assert (len(graph.entities), len(graph.train)) == (14_541, 272_115)
    assert name.startswith("random")


def test_one_tiny_row_of_each_suite_runs(tmp_path):
    root, out = Path(report.__file__).parents[1], tmp_path / "tiny.json"
    done = subprocess.run(
        [sys.executable, "-m", "bench", "--tiny", "--out", out], cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    rows = results_file.read(out).rows
    measured = {
        key.split()[0]
        for key, row in rows.items()
        if key.endswith("fastkge") and {"seconds", "launches"} & row.keys()
    }
    suites = {path.stem.removeprefix("test_") for path in root.glob("bench/suites/test_*.py")}
    assert suites - {"launches"} <= measured <= suites  # launches are counted under Linux, without a GPU


def test_every_target_has_a_benchmark():
    command = [sys.executable, "-m", "pytest", "bench/suites", "--collect-only", "-q"]
    listed = subprocess.run(
        command, cwd=Path(report.__file__).parents[1], capture_output=True, text=True
    ).stdout
    for target in MAIN + OTHERS:
        tests = [line for line in listed.splitlines() if f"test_{target.subject}.py" in line]
        assert any(f"[{target.work}]" in line for line in tests), target
