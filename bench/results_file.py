"""The results file: the machine, then a line for each "subject work contender".

seconds, iqr, calls    the median time of a call, its interquartile range, and the calls timed
first_seconds          the first call, with compilation and graph capture
peak_bytes             the most memory in use above that before the call; for a process, all of it
roofline               the least possible time over the measured one
skipped, failed        why there is no measurement
commit, graph          what was measured, and on which graph
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]

FOLDER = Path(__file__).parent / "results"


class Results(NamedTuple):
    machine: dict[str, Any]
    peaks: dict[str, float]
    rows: dict[str, Row]

    def contenders(self, subject: str, work: str) -> dict[str, Row]:
        prefix = f"{subject} {work} "
        return {key.removeprefix(prefix): row for key, row in self.rows.items() if key.startswith(prefix)}


def stored() -> list[Path]:
    """The speed results among the files of `FOLDER`."""
    return [path for path in sorted(FOLDER.glob("*.json")) if path.read_bytes().startswith(b'{"machine"')]


def read(path: Path) -> Results:
    return Results(**json.loads(path.read_text(encoding="utf-8")))


def write(results: Results, path: Path) -> None:
    """Whole or not at all, so that a killed run leaves what it had measured."""
    rows = ",\n".join(f"{json.dumps(key)}: {_line(row)}" for key, row in results.rows.items())
    head = f'"machine": {_line(results.machine)},\n"peaks": {_line(results.peaks)}'
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{{{head},\n"rows": {{\n{rows}\n}}}}\n', encoding="utf-8")
    partial.replace(path)


def _line(row: Row) -> str:
    return json.dumps({key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in row.items()})
