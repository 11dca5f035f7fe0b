"""The commands that open a trained run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fastkge.cli import options
from fastkge.cli.display import print_json, print_record, print_table, say
from fastkge.errors import UserError

if TYPE_CHECKING:
    from fastkge.runs.run import Run


def evaluate(
    run: options.RunPath,
    split: Annotated[str, Option(help="test or valid.")] = "test",
    details: Annotated[bool, Option("--details", help="Also by direction, class and relation.")] = False,
    device: options.Device = None,
    backend: options.Backend = None,
    as_json: options.Json = False,
) -> None:
    """Print a run's filtered ranking metrics."""
    opened = _open(run, device, backend)
    from fastkge.team import Team

    team = Team.launched()
    with team.connected(opened.model.device):
        metrics = opened.evaluate(split, details, team)
    if team.leads:
        print_record(metrics, as_json)


def predict(
    run: options.RunPath,
    head: Annotated[str | None, Option(help="Predict this entity's tails.")] = None,
    relation: Annotated[str | None, Option(help="The relation's label.")] = None,
    tail: Annotated[
        str | None, Option(help="Predict this entity's heads; with --head, score the triple.")
    ] = None,
    top: Annotated[int, Option(min=1, help="Answers a query.")] = 10,
    keep_known: Annotated[bool, Option("--keep-known", help="Keep and mark answers in the graph.")] = False,
    queries: Annotated[Path | None, Option(help="A file of head, relation, tail rows; ? asks.")] = None,
    out: Annotated[
        Path | None, Option(help="A .tsv or .parquet for --queries.  [default: TSV on stdout]")
    ] = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    device: options.Device = None,
    backend: options.Backend = None,
    as_json: options.Json = False,
) -> None:
    """Predict heads or tails, or score triples."""
    if queries is not None:
        if options.given(head=head, relation=relation, tail=tail):
            raise UserError("give either --queries, or --relation with --head or --tail")
        if as_json and out is None:
            raise UserError("with --queries, --json prints a summary, and needs --out for the answers")
        reading = options.given(columns=columns, encoding=encoding, delimiter=delimiter, header=header)
        opened = _open(run, device, backend)
        rows, unanswered = opened.predict_file(queries, out or "-", top=top, keep_known=keep_known, **reading)
        if as_json:
            print_json({"rows": rows, "unanswered": unanswered})
        if unanswered:
            say(
                f"note: {unanswered:,} of {rows:,} rows have no answer; their error column says why", "yellow"
            )
        return
    if relation is None or (head is None and tail is None) or out is not None:
        raise UserError("give --relation with --head or --tail, or give --queries and perhaps --out")
    opened = _open(run, device, backend)
    answers: list[dict[str, Any]]
    if head is not None and tail is not None:
        answers = [{"entity": tail, "score": opened.score([(head, relation, tail)])[0]}]
    else:
        answers = opened.predict(head=head, relation=relation, tail=tail, top=top, keep_known=keep_known)
    if as_json:
        print_json(answers)
    else:
        print_table(list(answers[0] if answers else ["entity", "score"]), [list(a.values()) for a in answers])


def embeddings(
    run: options.RunPath,
    out: Annotated[Path, Option(help="A new folder.")],
    format: Annotated[str, Option(help="numpy or parquet.")] = "numpy",
    device: options.Device = None,
) -> None:
    """Write entity and relation vectors with their labels."""
    _open(run, device, None).write_embeddings(out, format)
    say(f"wrote {out}")


def export(
    run: options.RunPath,
    out: Annotated[Path, Option(help="A new folder.")],
    as_json: options.Json = False,
) -> None:
    """Export a run to ONNX, checked against the PyTorch model."""
    _open(run, "cpu", None).export(out)
    print_record({"out": str(out), "bytes": sum(file.stat().st_size for file in out.iterdir())}, as_json)


def _open(path: Path, device: str | None, backend: str | None) -> "Run":
    options.interpret_on_cpu(backend, device)
    from fastkge.runs.run import load_run

    return load_run(path, **options.given(device=device, backend=backend))
