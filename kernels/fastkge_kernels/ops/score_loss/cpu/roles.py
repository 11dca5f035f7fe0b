"""Which of a query's candidates are positive, and which are masked."""

from typing import NamedTuple

import torch

from fastkge_kernels.common.cpu.launch import Scratch, helper
from fastkge_kernels.common.cpu.pointers import Pointer, cut, present, whole
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import where
from fastkge_kernels.scoring.cpu.known import Known, answers_from

POSITIVE = -1.0
"""A candidate's *role* is this or else its weight, which is 0 if it is masked. A positive weighs 1."""


class Drawn(NamedTuple):
    """A part's hash table of sampled negatives, from an entity to the columns that hold it."""

    firsts: Pointer  # [slots]: a slot's first column, or −1
    slots: int  # a power of two
    nexts: Pointer  # [negatives]: the next column of the same slot
    entities: Pointer  # [negatives]


def drawn_for(negatives: int) -> Drawn:
    slots = 8 << negatives.bit_length()
    return Drawn(Scratch(slots, torch.int64), slots, *[Scratch(negatives, torch.int64)] * 2)


@helper
def draw(drawn: Drawn, rows: Pointer, count: int, entity_ids: Pointer, replacing: bool) -> None:
    """Enter `count` rows of the table, in place of as many others or into unwritten memory."""
    for place in range(count if replacing else drawn.slots):
        drawn.firsts[drawn.entities[place] & (drawn.slots - 1) if replacing else place] = -1
    for column in range(count):
        drawn.entities[column] = entity = entity_ids[rows[column]] if entity_ids else rows[column]
        drawn.nexts[column] = drawn.firsts[entity & (drawn.slots - 1)]
        drawn.firsts[entity & (drawn.slots - 1)] = column


@helper
def assign_roles(
    roles: Pointer,
    count: int,
    weight: float,
    known: Known,
    query: int,
    target: int,
    drawn: Drawn,
    sampled: bool,
) -> None:
    """If `sampled`, column 0 is the target entity. Otherwise columns are entities, and −1 is no target."""
    for first in range(0, count, LANES):
        roles[whole(first)] = where(present(cut(0, count - first)), weight, 0.0)
    answers = answers_from(known, query, 0)
    for place in range(answers.start, max(answers.start, answers.stop) + 1):
        entity = known.answers[place] if place < answers.stop else target
        if sampled:
            column = drawn.firsts[entity & (drawn.slots - 1)]
            while column >= 0:
                if drawn.entities[column] == entity:
                    roles[1 + column] = 0.0
                column = drawn.nexts[column]
        elif 0 <= entity < count:
            roles[entity] = POSITIVE if target < 0 or entity == target else 0.0
    if sampled:
        roles[0] = POSITIVE
