"""The names of a graph's entities or relations, in id order."""

import bisect
import difflib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import overload

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from fastkge.errors import UserError

MAX_LABELS = 2**31 - 1  # ids are int32

# One binary search in Python costs about as much as putting this many labels in Arrow's hash table.
_SEARCH_COST = 200
_SLICE = 65_536
_SHORTLIST = 200


class Labels(Sequence[str]):
    """Distinct strings in one Arrow array, `.array`. A label's position is its id."""

    def __init__(self, labels: Iterable[str] | pa.Array | pa.ChunkedArray) -> None:
        self.array: pa.Array = _string_array(labels)
        if self.array.null_count:
            raise UserError("A label is missing (null). Every entity and relation needs a name.")
        if len(self.array) > MAX_LABELS:
            raise UserError(f"There are {len(self.array):,} labels, and the limit is {MAX_LABELS:,}.")
        self._sorted = pc.all(pc.less(self.array[:-1], self.array[1:]), min_count=0).as_py()
        if not self._sorted:
            ordered = self.array.take(self._order)
            repeated = ordered[1:].filter(pc.equal(ordered[:-1], ordered[1:]))
            if len(repeated):
                raise UserError(f"The label {repeated[0].as_py()!r} has two ids. Labels must be distinct.")

    def __len__(self) -> int:
        return len(self.array)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        found: str | list[str]
        found = self.array[index].to_pylist() if isinstance(index, slice) else self.array[int(index)].as_py()
        return found

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _SLICE):
            yield from self[start : start + _SLICE]

    def __contains__(self, label: object) -> bool:
        return isinstance(label, str) and self._search(label) >= 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and self.array.equals(other.array)

    def __hash__(self) -> int:
        return hash((len(self), *self[:3]))

    def __repr__(self) -> str:
        shown = [repr(label) for label in self[:3]] + ["..."] * (len(self) > 3)
        return f"Labels({len(self):,}: {', '.join(shown)})"

    def ids(self, labels: Sequence[str] | pa.Array | pa.ChunkedArray) -> npt.NDArray[np.int64]:
        """The id of each label, or −1 where it is unknown or null."""
        wanted = _string_array(labels)
        if len(wanted) * _SEARCH_COST < len(self):
            found = [-1 if label is None else self._search(label) for label in wanted.to_pylist()]
            return np.array(found, dtype=np.int64)
        return np.array(pc.index_in(wanted, value_set=self.array).fill_null(-1), dtype=np.int64)

    def close_to(self, label: str, count: int = 3) -> list[str]:
        """Up to `count` known labels that resemble `label`, the closest first."""
        wanted = label.strip().lower()[:200]
        if not wanted:
            return []
        shortlist = self[:] if len(self) <= 10 * _SHORTLIST else self._shortlist(wanted)

        def likeness(known: str) -> float:
            known = known.lower()[:200]
            ratio = difflib.SequenceMatcher(None, wanted, known).ratio()
            # A part of a label, such as an IRI's last segment or an id without its zeros, is a near miss.
            return max(ratio, 0.6 + 0.4 * ratio) if len(wanted) > 2 and wanted in known else ratio

        scored = sorted((-likeness(known), known) for known in shortlist)
        return [known for score, known in scored[:count] if -score >= 0.6]

    def _shortlist(self, wanted: str) -> list[str]:
        """The labels that hold most of `wanted`'s quarters, nearest in length first. A typo spoils one."""
        lowered = pc.utf8_lower(self.array)
        cuts = [len(wanted) * quarter // 4 for quarter in range(5)]
        pieces = {wanted[cuts[a] : cuts[b]] for a, b in [(0, 1), (1, 2), (2, 3), (3, 4), (0, 2), (2, 4)]}
        held = sum(np.array(pc.match_substring(lowered, piece), np.int32) for piece in pieces if piece)
        length_gap = np.abs(np.array(pc.utf8_length(lowered), np.int32) - len(wanted))
        distance = np.minimum(length_gap, 255) - 256 * held
        nearest: list[str] = self.array.take(np.argpartition(distance, _SHORTLIST)[:_SHORTLIST]).to_pylist()
        return nearest

    @cached_property
    def _order(self) -> Sequence[int]:
        """Ids by rising label. Arrow sorts by UTF-8 bytes, which is Python's order of strings."""
        order: Sequence[int] = range(len(self)) if self._sorted else pc.sort_indices(self.array).to_numpy()
        return order

    def _search(self, label: str) -> int:
        place = bisect.bisect_left(self._order, label, key=self.__getitem__)
        return int(self._order[place]) if place < len(self) and self[self._order[place]] == label else -1


def labels_by_id(labels: Sequence[str], ids: Sequence[int], where: str) -> Labels:
    """Labels under ids that another tool gave them."""
    order = np.argsort(ids)
    if not np.array_equal(np.asarray(ids)[order], np.arange(len(ids))):
        raise UserError(f"{where}: the ids must run from 0 to {len(ids) - 1}, with no gap or repeat.")
    try:
        return Labels(_string_array(labels).take(order))
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _string_array(labels: Iterable[str] | pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(labels, Labels):
        return labels.array
    if isinstance(labels, str):
        raise UserError(f"Expected a list of labels, but got the one string {labels!r}.")
    if isinstance(labels, pa.Array | pa.ChunkedArray):
        labels = labels.cast(pa.large_string())
        return labels.combine_chunks() if isinstance(labels, pa.ChunkedArray) else labels
    try:
        return pa.array(list(labels), pa.large_string())
    except (pa.ArrowException, UnicodeError) as error:
        raise UserError(f"Labels must be text: {error}") from error
