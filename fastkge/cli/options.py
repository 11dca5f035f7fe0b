"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastkge.errors import UserError

DATA_HELP = "A file, a folder of train/valid/test files, or fb15k-237, wn18rr, umls, kinship or family."

RunPath = Annotated[Path, Argument(metavar="RUN", help="A folder that `train` wrote.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[str | None, Option(help="auto, triton, cpu, torch or reference.")]
Columns = Annotated[
    str | None, Option(help="The head, relation and tail columns: names, or positions from 1.")
]
Encoding = Annotated[str | None, Option(help="The text's encoding, if it is not UTF-8.")]
Delimiter = Annotated[str | None, Option(help="What separates cells, where the file leaves it in doubt.")]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")
]
Split = Annotated[
    str | None, Option(help="Shares of train, valid and test for one file.  [default: 0.8,0.1,0.1]")
]
SplitSeed = Annotated[int | None, Option(help="The seed of that split.  [default: 0]")]


def given(**options: object) -> dict[str, Any]:
    """The options that were set, so that the library's defaults stand for the rest."""
    return {name: value for name, value in options.items() if value is not None}


def parse_split(text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(share) for share in text.split(","))
    except ValueError:
        raise UserError(f"--split takes three shares such as 0.8,0.1,0.1, not {text!r}") from None


def interpret_on_cpu(backend: object, device: object) -> None:
    """Triton reads TRITON_INTERPRET when it is imported, which must therefore come after this."""
    if backend == "triton":
        import torch

        if device == "cpu" or not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"
