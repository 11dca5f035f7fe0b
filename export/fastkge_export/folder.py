"""The files of an export, and the manifest that vouches for them."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastkge_export.answers import Ids
from fastkge_export.errors import ExportError

FORMAT = 1
"""Raised whenever an older `Predictor` could not serve a new export."""

MANIFEST = "manifest.json"
SCORES = "model.onnx"
TOP_K = "top_k.onnx"
WEIGHTS = "weights.bin"
ENTITIES = "entities.json"
RELATIONS = "relations.json"
TRIPLES = "known_triples.npy"
_CHECKED = (SCORES, TOP_K, WEIGHTS, ENTITIES, RELATIONS, TRIPLES)


@dataclass(frozen=True)
class Contents:
    entities: list[str]
    relations: list[str]
    triples: Ids  # [n, 3]
    cached_bytes: int  # of the entity vectors that a runtime may prepare at load


def complete_folder(
    folder: Path, entities: Iterable[str], relations: Iterable[str], triples: Ids, cached_bytes: int
) -> None:
    """Add the labels, the known triples and the manifest to a folder that holds the graphs."""
    for name, labels in ((ENTITIES, entities), (RELATIONS, relations)):
        (folder / name).write_text(json.dumps(list(labels), separators=(",", ":")), encoding="ascii")
    np.save(folder / TRIPLES, triples.astype("<i4", copy=False))
    digests = {name: _sha256(folder / name) for name in _CHECKED}
    manifest = {"format": FORMAT, "cached_bytes": cached_bytes, "sha256": digests}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="ascii")


def read_folder(folder: Path) -> Contents:
    """Check every file against the manifest, and read all but the graphs."""
    try:
        digests, cached_bytes = _read_manifest(folder / MANIFEST)
        for name, digest in digests.items():
            if _sha256(folder / name) != digest:
                raise ExportError(
                    f"{folder / name} is truncated or altered: its checksum is not the one in {MANIFEST}"
                )
        entities, relations = (json.loads((folder / name).read_bytes()) for name in (ENTITIES, RELATIONS))
        return Contents(entities, relations, np.load(folder / TRIPLES), cached_bytes)
    except OSError as error:
        raise ExportError(
            f"cannot read {error.filename}: {error.strerror}. Give a whole folder that `fastkge export` wrote"
        ) from error


def _read_manifest(path: Path) -> tuple[dict[str, str], int]:
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] <= FORMAT:
            return {name: manifest["sha256"][name] for name in _CHECKED}, int(manifest["cached_bytes"])
    except (ValueError, KeyError, TypeError) as error:
        raise ExportError(f"{path} is truncated or altered: {error!r}") from error
    raise ExportError(
        f"{path} has format {manifest['format']}, newer than this version's {FORMAT}: upgrade fastkge_export"
    )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
