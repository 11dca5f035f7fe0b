"""Keeps glibc from handing a step's temporaries back to the system, only to fault them in at the next."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MB = 1 << 20


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Inside, blocks up to 256 MB come from the heap, and up to 1 GB of free heap is kept."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)

    def set_thresholds(mapped: int, kept: int) -> None:
        libc.mallopt(_M_MMAP_THRESHOLD, mapped)
        libc.mallopt(_M_TRIM_THRESHOLD, kept)

    # Where glibc's own adjustment, which `mallopt` turns off, ends in any process that uses large tensors.
    # It also stands where an older glibc refuses the larger value.
    usual = 32 * _MB, 64 * _MB
    set_thresholds(*usual)
    set_thresholds(256 * _MB, 1024 * _MB)
    try:
        yield
    finally:
        set_thresholds(*usual)
        libc.malloc_trim(0)
