"""N-Triples and Turtle, through pyoxigraph."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from fastkge.data.files import File
from fastkge.data.rows import BATCH_ROWS, TEXT, make_batch
from fastkge.errors import UserError

RDF_SUFFIXES = (".nt", ".ttl")

# Relative IRIs resolve against this and lose it again, so that labels do not depend on where the file lies.
_BASE = "fastkge://base/"
_GENERATED_ID = re.compile("[0-9a-f]{24,32}")


def read_rdf(file: File) -> Iterator[pa.RecordBatch]:
    """IRIs without their brackets; literals and blank nodes as N-Triples writes them."""
    try:
        import pyoxigraph
    except ImportError:
        raise UserError(f"Reading {file} needs the rdf extra: pip install 'fastkge[rdf]'") from None

    turtle = file.suffix == ".ttl"
    anonymous: dict[str, str] = {}

    def label(term: Any) -> str:
        if isinstance(term, pyoxigraph.NamedNode):
            return term.value.removeprefix(_BASE) or "<>"
        # The parser gives Turtle's `[]` a random id, which would change the graph at every load.
        if turtle and isinstance(term, pyoxigraph.BlankNode) and _GENERATED_ID.fullmatch(term.value):
            return anonymous.setdefault(term.value, f"_:{file.name}#{len(anonymous)}")
        return str(term)

    syntax = pyoxigraph.RdfFormat.TURTLE if turtle else pyoxigraph.RdfFormat.N_TRIPLES
    with file.open() as stream:
        if stream.peek(3).startswith(b"\xef\xbb\xbf"):
            stream.read(3)
        statements, row = pyoxigraph.parse(stream, syntax, base_iri=_BASE), 1
        try:
            while chunk := [
                (label(s.subject), label(s.predicate), label(s.object))
                for s in islice(statements, BATCH_ROWS)
            ]:
                yield make_batch(
                    [pa.array(c, TEXT) for c in zip(*chunk, strict=True)], row + np.arange(len(chunk))
                )
                row += len(chunk)
        except (SyntaxError, MemoryError) as error:  # the parser's name for a token too long for its buffer
            raise UserError(f"{file} is not valid {syntax.name}: {error}") from error
