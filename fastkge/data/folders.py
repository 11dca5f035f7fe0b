"""Which files of a folder or archive are its train, valid and test splits."""

import re
from collections.abc import Sequence
from pathlib import Path

from fastkge.data.files import File
from fastkge.data.rdf import RDF_SUFFIXES
from fastkge.data.reading import PARQUET_SUFFIXES
from fastkge.data.rows import shown
from fastkge.errors import UserError

_SUFFIXES = (".txt", ".tsv", ".csv", ".tab", ".dat", ".del", ".triples", *PARQUET_SUFFIXES, *RDF_SUFFIXES)
_WORDS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}


def split_files(folder: Path, files: Sequence[File]) -> dict[str, File]:
    """Files such as train.txt, dev.tsv.gz or wiki_test.csv, by split. A lone table counts as train."""

    def named(split: str, before: str, after: str) -> list[tuple[File, re.Match[str]]]:
        pattern = f"({before})(?:{_WORDS[split]})({after})"
        stems = [file.name.removesuffix(file.suffix if file.suffix in _SUFFIXES else "") for file in files]
        return [
            (file, m) for file, stem in zip(files, stems, strict=True) if (m := re.fullmatch(pattern, stem))
        ]

    trains = named("train", "", "") or named("train", "|.*[-_. ]", "|[-_ ][^.]*")
    if not trains:
        tables = [
            file
            for file in files
            if file.suffix in _SUFFIXES and not file.name.startswith(("readme", "licen"))
        ]
        if len(tables) == 1 and not (named("valid", "", "") or named("test", "", "")):
            return {"train": tables[0]}
        raise UserError(
            f"{folder} has no train file, such as train.txt or train.csv. It holds "
            f"{shown([file.path.name for file in files])}. To load one file, give its path."
        )
    before, after = map(re.escape, trains[0][1].groups())
    found = {"train": trains, "valid": named("valid", before, after), "test": named("test", before, after)}
    for split, matches in found.items():
        if len(matches) > 1:
            paths = shown([str(file.path.relative_to(folder)) for file, _ in matches])
            raise UserError(f"{folder} has several {split} files: {paths}. Keep one.")
    return {split: matches[0][0] for split, matches in found.items() if matches}
