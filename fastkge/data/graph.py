"""A knowledge graph: its labels, and its triples as ids in three splits."""

import hashlib
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc

from fastkge.data.labels import Labels
from fastkge.errors import UserError

Triples: TypeAlias = npt.NDArray[np.int32]  # [n, 3]: head, relation, tail

ROLES = ("head", "relation", "tail")
SPLITS = ("train", "valid", "test")


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Each split is int32 [n, 3] (head, relation, tail), and every id is checked to have a label."""

    entities: Labels
    relations: Labels
    train: Triples
    valid: Triples
    test: Triples

    def __post_init__(self) -> None:
        for name in ("entities", "relations"):
            if not isinstance(getattr(self, name), Labels):
                object.__setattr__(self, name, Labels(getattr(self, name)))
        for name in SPLITS:
            object.__setattr__(self, name, self._checked(name))

    def _checked(self, name: str) -> Triples:
        triples = np.asarray(getattr(self, name))
        if triples.size == 0:
            return np.empty((0, 3), np.int32)
        if triples.ndim != 2 or triples.shape[1] != 3 or triples.dtype.kind not in "iu":
            raise UserError(
                f"{name} must hold integer ids of shape [n, 3], not {triples.dtype} {list(triples.shape)}."
            )
        counts = (len(self.entities), len(self.relations), len(self.entities))
        for role, ids, count in zip(ROLES, triples.T, counts, strict=True):
            if ids.min() < 0 or ids.max() >= count:
                row = int(np.argmax((ids < 0) | (ids >= count)))
                raise UserError(
                    f"Row {row} of {name} has the {role} id {ids[row]}, outside the range 0 to {count - 1}."
                )
        return np.ascontiguousarray(triples, np.int32)

    def fingerprint(self) -> str:
        """SHA-256, in hex, of the labels and of each split's triples in their order."""
        digest = hashlib.sha256()
        for labels in (self.entities.array, self.relations.array):
            digest.update(len(labels).to_bytes(8, "little"))
            if len(labels):
                digest.update(np.asarray(pc.binary_length(labels), "<i8").data)
                _, offsets, text = labels.buffers()
                bounds = np.frombuffer(offsets, np.int64)[[labels.offset, labels.offset + len(labels)]]
                digest.update(text[bounds[0] : bounds[1]])
        for triples in (self.train, self.valid, self.test):
            digest.update(len(triples).to_bytes(8, "little"))
            digest.update(triples.astype("<i4", copy=False).ravel().data)
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.fingerprint() == other.fingerprint()

    def __hash__(self) -> int:
        return hash((self.entities, self.relations, len(self.train)))

    def __repr__(self) -> str:
        sizes = (f"{name}={len(getattr(self, name)):_}" for name in ("entities", "relations", *SPLITS))
        return f"Graph({', '.join(sizes)})"
