"""`fastkge inspect`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from fastkge.cli import options
from fastkge.cli.display import print_record, say


def inspect(
    data: Annotated[str, Argument(help=options.DATA_HELP)],
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    split: options.Split = None,
    split_seed: options.SplitSeed = None,
    as_json: options.Json = False,
) -> None:
    """Count a graph's entities, relations and triples, and report its flaws."""
    from fastkge.data import load_graph, summarize

    reading = options.given(columns=columns, encoding=encoding, delimiter=delimiter, header=header)
    splitting = options.given(split=options.parse_split(split), seed=split_seed)
    summary = summarize(load_graph(data, **reading, **splitting))
    print_record(asdict(summary), as_json)
    for note in summary.notes():
        say(f"note: {note}", "yellow")
