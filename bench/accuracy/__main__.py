"""Train rows of docs/accuracy.md, record their test metrics, and write that page's table anew."""

import argparse
import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import fastkge
from bench.accuracy.rows import ROWS, Row
from bench.accuracy.table import PAGE, RESULTS, render
from bench.markdown import replace_results
from bench.recorder import describe_commit, describe_machine
from fastkge.runs.folder import RunFolder


def measure(row: Row, data: str, out: Path, resume: bool, test: bool) -> dict[str, Any]:
    how: dict[str, Any] = {"out": out, "resume": resume, "overwrite": not resume, "evaluate": test}
    run = fastkge.train(data, **how, **row.arguments)
    return {
        **run.result,
        "valid_mrr": run.evaluate("valid")["mrr"],
        "seconds": RunFolder(out).checkpoint().progress.seconds + run.result.get("eval_seconds", 0),
        "seed": run.settings.seed,
        "machine": describe_machine(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("rows", nargs="*", help="names or patterns; with none, only the table is written")
    parser.add_argument("--data", help="the graph, for rows whose graph has no known name")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"), help="where the run folders go")
    parser.add_argument("--resume", action="store_true", help="continue the run folders, or just test them")
    parser.add_argument(
        "--valid-only", action="store_true", help="leave the test split alone; record nothing"
    )
    options = parser.parse_args()
    names = [name for name in ROWS if any(fnmatch(name, pattern) for pattern in options.rows)]
    if unknown := [each for each in options.rows if not any(fnmatch(name, each) for name in names)]:
        parser.error(f"no row matches {unknown[0]}: the rows are {', '.join(ROWS)}")
    if not options.data and (lacking := [name for name in names if not ROWS[name].downloadable]):
        parser.error(f"{lacking[0]} needs --data, with the files of {ROWS[lacking[0]].graph}")

    results, commit = json.loads(RESULTS.read_bytes()), describe_commit()
    for name in names:
        row = ROWS[name]
        data = row.graph if row.downloadable else options.data
        record = measure(row, data, options.runs / name, options.resume, not options.valid_only)
        print(name, {key: round(record[key], 4) for key in ("valid_mrr", "mrr", "seconds") if key in record})
        if not options.valid_only:
            results[name] = record | {"commit": commit}
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results))
            RESULTS.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    replace_results(PAGE, render(results))


if __name__ == "__main__":
    main()
