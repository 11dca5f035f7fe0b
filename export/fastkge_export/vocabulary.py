"""From labels to ids, and clear errors for both."""

import difflib
import heapq
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastkge_export.errors import ExportError

_SHORTLIST = 2000
_COMPARED_CHARACTERS = 200


class Vocabulary:
    def __init__(self, kind: str, labels: list[str]) -> None:
        self._kind = kind
        self._ids = {label: index for index, label in enumerate(labels)}

    def ids(self, labels: Iterable[str]) -> NDArray[np.int64]:
        if isinstance(labels, str):
            raise ExportError(f"expected a list of {self._kind} labels, not the one string {labels!r}")
        return np.array([self._id(label) for label in labels], np.int64)

    def _id(self, label: str) -> int:
        if not isinstance(label, str):
            raise ExportError(f"{self._kind} labels are strings, not {label!r}")
        if label not in self._ids:
            close = " or ".join(map(repr, self._close_to(label)))
            raise ExportError(f"unknown {self._kind} {label!r}" + (close and f": did you mean {close}?"))
        return self._ids[label]

    def _close_to(self, label: str) -> list[str]:
        wanted = label.strip().lower()[:_COMPARED_CHARACTERS]
        first, second = wanted[: len(wanted) // 2], wanted[len(wanted) // 2 :]

        # difflib is too slow for millions of labels, and one typo leaves a half of the label whole.
        def distance(known: str) -> tuple[int, int]:
            lowered = known.lower()
            return (first not in lowered) + (second not in lowered), abs(len(known) - len(wanted))

        shortlist = heapq.nsmallest(_SHORTLIST, self._ids, key=distance)
        spelled = {known.lower()[:_COMPARED_CHARACTERS]: known for known in shortlist}
        return [spelled[match] for match in difflib.get_close_matches(wanted, spelled)]


def checked_ids(kind: str, ids: ArrayLike, count: int) -> NDArray[np.int64]:
    """`ids` as int64 [B], each from 0 to `count` − 1."""
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ExportError(f"{kind} ids must be integers of shape [B], not {array.dtype} {list(array.shape)}")
    outside = array[(array < 0) | (array >= count)]
    if outside.size:
        raise ExportError(f"{kind} ids run from 0 to {count - 1}, and {outside[0]} is not among them")
    return array.astype(np.int64)
