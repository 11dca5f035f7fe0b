"""The table of docs/accuracy.md."""

from pathlib import Path
from typing import Any

from bench import results_file
from bench.accuracy.rows import ROWS, Row
from bench.markdown import table

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"
RESULTS = results_file.FOLDER / "accuracy.json"


def render(results: dict[str, dict[str, Any]]) -> str:
    machines = sorted({_machine(record) for record in results.values()})
    lines = [_line(name, row, results.get(name), machines) for name, row in ROWS.items()]
    headings = ("Row", "Paper", "Target", "MRR", "Hits@1", "Hits@10", "Parameters", "Time", "Arguments")
    notes = "\n".join(f"- [{number}] {machine}" for number, machine in enumerate(machines, 1))
    return (
        table({heading: [line.get(heading, "") for line in lines] for heading in headings}) + f"\n\n{notes}"
    )


def _line(name: str, row: Row, record: dict[str, Any] | None, machines: list[str]) -> dict[str, str]:
    line = {"Row": name, "Paper": _share(row.paper), "Target": _share(row.target)}
    line["Arguments"] = f"`{row.command_line}`"
    if record is None:
        return line | {"MRR": "not run"}
    missed = row.target is not None and record["mrr"] < row.target
    return line | {
        "MRR": _share(record["mrr"]) + (" **missed**" if missed else ""),
        "Hits@1": _share(record["hits@1"]),
        "Hits@10": _share(record["hits@10"]),
        "Parameters": f"{record['parameters'] / 1e6:.2f}M",
        "Time": f"{record['seconds']:,.0f} s [{machines.index(_machine(record)) + 1}]",
    }


def _machine(record: dict[str, Any]) -> str:
    machine = record["machine"]
    hardware = (
        machine["name"] if machine["device"] == "cuda" else f"{machine['cpu']}, {machine['threads']} threads"
    )
    return f"{hardware}; torch {machine['versions']['torch']}; seed {record['seed']}"


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}".removeprefix("0")
