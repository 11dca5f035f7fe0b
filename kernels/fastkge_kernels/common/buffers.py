"""Memory for the CPU kernels' results, which a loop can keep from one step to the next.

malloc returns large blocks to the system, and faulting their pages in again can take longer than the
kernel that fills them.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from fastkge_kernels.common.private import storage_users

_SMALL_BYTES = 1 << 17  # malloc reuses these by itself
_MOST_WASTE = 2  # a block serves requests down to its size over this

_Request = tuple[tuple[int, ...], torch.dtype]


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.storage = size, torch.UntypedStorage(size, device="cpu")
        self.forms: dict[_Request, Tensor] = {}  # the tensors that it has been, which are quick to copy

    def is_free(self) -> bool:
        return storage_users(self.storage) == 1 + len(self.forms)


class BufferPool:
    """A block is used again once the last tensor on it is gone. A pool serves one thread."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []  # the one used last comes last, and is the likeliest to be cached

    def active(self) -> AbstractContextManager[None]:
        """Inside, the `cpu` backend's operations take their memory from this pool."""
        return taking_from(self)

    def release(self) -> None:
        """Let go of all blocks. Those in use last as long as their tensors."""
        self._blocks.clear()

    def take(self, request: _Request, size: int) -> Tensor:
        best = None
        for block in reversed(self._blocks):
            if size <= block.size < (best.size if best else _MOST_WASTE * size + 1) and block.is_free():
                best = block
        if best:
            self._blocks.remove(best)
        best = best or _Block(size)
        self._blocks.append(best)
        if request not in best.forms:
            shape, dtype = request
            with torch.inference_mode(False):  # a later use may need gradients
                best.forms[request] = (
                    torch.empty(0, dtype=dtype, device=_CPU).set_(best.storage).resize_(shape)
                )
        return best.forms[request].data


_active: ContextVar[BufferPool | None] = ContextVar("pool", default=None)
_CPU = torch.device("cpu")


@contextmanager
def taking_from(pool: BufferPool | None) -> Iterator[None]:
    token = _active.set(pool)
    try:
        yield
    finally:
        _active.reset(token)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`torch.empty` on the CPU, from the active pool if there is one."""
    if (pool := _active.get()) is None or (size := math.prod(shape) * dtype.itemsize) < _SMALL_BYTES:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    return pool.take((shape, dtype), size)
