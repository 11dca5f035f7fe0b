"""An entity table that may be too wide to exist whole."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class EntityRows(NamedTuple):
    """A `[count, width]` table whose rows are made on demand.

    `fetch` maps int64 ids [M] to rows [M, width]. It is called a bounded chunk at a time, and must give
    an id the same row whatever ids come with it.
    """

    count: int  # type: ignore[assignment]  # hides tuple.count
    width: int
    fetch: Callable[[Tensor], Tensor]
