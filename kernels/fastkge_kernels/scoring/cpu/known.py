"""Known answers inside a kernel."""

from typing import NamedTuple

import torch

from fastkge_kernels.common.cpu.launch import helper, optional
from fastkge_kernels.common.cpu.pointers import Pointer
from fastkge_kernels.scoring.types import KnownAnswers


class Known(NamedTuple):
    starts: Pointer
    ends: Pointer
    answers: Pointer
    size: int


def known_of(known: KnownAnswers | None) -> Known:
    starts, ends, answers = known or (None, None, None)
    indexes = optional(starts, torch.int64), optional(ends, torch.int64), optional(answers, torch.int32)
    return Known(*indexes, len(indexes[2]))


@helper
def answers_from(known: Known, query: int, entity: int) -> range:
    """The places of the query's answers from `entity` on. They stay inside the index, whatever it says."""
    if not known.starts:
        return range(0)
    first, end = max(known.starts[query], 0), min(known.ends[query], known.size)
    last = end
    while first < last:
        middle = (first + last) >> 1
        if known.answers[middle] < entity:
            first = middle + 1
        else:
            last = middle
    return range(first, end)
