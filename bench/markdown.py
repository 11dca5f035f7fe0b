"""Generated parts of the docs."""

from pathlib import Path

START, END = "<!-- results -->", "<!-- /results -->"


def table(columns: dict[str, list[str]]) -> str:
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def replace_results(page: Path, text: str) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} must hold {START} and then {END}")
    page.write_text(f"{before}{START}\n{text}\n{END}{after}", encoding="utf-8")
