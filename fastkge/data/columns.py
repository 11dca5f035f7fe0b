"""Which columns of a table hold the head, the relation and the tail."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import TypeAlias

from fastkge.data.graph import ROLES
from fastkge.data.rows import shown
from fastkge.errors import UserError

Picks: TypeAlias = tuple[int | None, ...]  # for each role, its column's index from 0
Columns: TypeAlias = tuple[str | int, ...]  # for each role, its column's name, or its position from 1

# Earlier pairs win: beside `subject` and `object`, `source` is a provenance, and `start` and `end` are dates.
_END_NAMES = (
    "head/tail subject/object subj/obj sub/obj source/target source/destination src/dst src/tgt src/dest "
    "node1/node2 entity1/entity2 e1/e2 from/to start/end h/t s/o s/t"
)
_ENDS = [pair.split("/") for pair in _END_NAMES.split()]
PLAIN_RELATION_NAMES = {"relation", "relationship", "predicate"}
_RELATIONS = [
    PLAIN_RELATION_NAMES,
    {"rel", "pred", "property", "edge", "link", "interaction", "verb", "r", "p"},
    {"type", "label"},
]
RELATION_NAMES = sorted(set().union(*_RELATIONS))
_SUFFIXES = ("id", "name", "label", "entity", "node", "type", "uri", "iri")

HOW_TO_PICK = "Give head, relation and tail with --columns, by name or by position from 1 (--columns 1,2,3)."


def parse_columns(columns: str | Sequence[str | int] | None) -> Columns | None:
    if columns is None:
        return None
    given = columns.split(",") if isinstance(columns, str) else columns
    texts = [str(column).strip() for column in given if isinstance(column, str | Integral)]
    parsed = tuple(int(text) if re.fullmatch("-?[0-9]{1,9}", text) else text for text in texts)
    if len(given) != 3 or len(set(parsed)) != 3 or any(isinstance(c, int) and c < 1 for c in parsed):
        raise UserError(f"--columns {columns!r} is not three different columns. {HOW_TO_PICK}")
    return parsed


def _places(names: Sequence[str], words: set[str]) -> list[int]:
    """The columns named by one of `words`, or failing that by one with a suffix, as in `head_id`."""
    keys = [re.sub(r"[\s_:?#.-]", "", name.lower()) for name in names]
    suffixed = {word + suffix for word in words for suffix in _SUFFIXES if len(word) > 1}
    return [i for i, key in enumerate(keys) if key in words] or [
        i for i, k in enumerate(keys) if k in suffixed
    ]


def named_roles(names: Sequence[str]) -> list[list[int]]:
    """For head, relation and tail, the columns whose names say that they hold it."""
    ends = [(_places(names, {head}), _places(names, {tail})) for head, tail in _ENDS]
    heads, tails = max(ends, key=lambda pair: bool(pair[0]) + bool(pair[1]))
    if not (heads and tails):
        heads = next((found for found, _ in ends if found), [])
        tails = next((found for _, found in ends if found), [])
    relations = next(filter(None, (_places(names, words) for words in _RELATIONS)), [])
    return [heads, relations, tails]


def is_header(names: Sequence[str], columns: Columns | None, queries: bool) -> bool:
    """Whether a row names all the columns that are wanted. Queries need only one end."""
    if wanted := [column for column in columns or () if isinstance(column, str)]:
        return all(_called(names, name) for name in wanted)
    heads, relations, tails = named_roles(names)
    if heads and tails:
        return bool(relations)
    return (
        queries and bool(heads or tails) and "?" not in names and bool(_places(names, PLAIN_RELATION_NAMES))
    )


def _called(names: Sequence[str], name: str) -> list[int]:
    exact = [place for place, other in enumerate(names) if other == name]
    return exact or [place for place, other in enumerate(names) if other.strip().lower() == name.lower()]


def pick_columns(
    names: Sequence[str], has_header: bool, columns: Columns | None, queries: bool, where: str
) -> Picks:
    """Choose the columns, given the header or, where there is none, the first row."""
    if columns:
        picks = tuple(_find(column, names, has_header, where) for column in columns)
        if len(set(picks)) < 3:
            raise UserError(f"{where}: --columns names one column twice. {HOW_TO_PICK}")
        return picks
    roles = named_roles(names) if has_header else [[], [], []]
    for role, places in zip(ROLES, roles, strict=True):
        if len(places) > 1:
            raise UserError(
                f"{where}: each of {shown([names[p] for p in places])} may be the {role}. {HOW_TO_PICK}"
            )
    found = [places[0] if places else None for places in roles]
    if None not in found or (queries and roles[1] and found.count(None) == 1):
        return tuple(found)
    if len(names) == 3:
        if found.count(None) == 1:
            return tuple(({0, 1, 2} - set(found)).pop() if place is None else place for place in found)
        if all(place in (None, usual) for usual, place in enumerate(found)):
            return (0, 1, 2)
    if len(names) < 3:
        fix = "Two columns need a header, such as head,relation. " if queries else ""
        raise UserError(
            f"{where}: a triple takes 3 columns, but found {len(names)}: {shown(names)}. {fix}"
            f"If a text file's cells are separated otherwise, name its --delimiter."
        )
    raise UserError(f"{where}: there are {len(names)} columns, {shown(names)}. {HOW_TO_PICK}")


def _find(column: str | int, names: Sequence[str], has_header: bool, where: str) -> int:
    if isinstance(column, int):
        places = [column - 1] if column <= len(names) else []
    else:
        places = _called(names, column) if has_header else []
    if len(places) != 1:
        count = "several columns" if places else "no column"
        raise UserError(f"{where}: --columns asks for {column!r}, but {shown(names)} has {count} like that.")
    return places[0]
