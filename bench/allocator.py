"""Keeps glibc from handing a step's temporaries back to the system, only to fault them in at the next.

fastkge's steps keep their own buffers and gain nothing from this. The baseline does.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MB = 1 << 20


def reuse_freed_memory() -> None:
    """Blocks up to 256 MB come from the heap, and up to 1 GB of free heap is kept."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MB)  # stands where an older glibc refuses the larger value
        libc.mallopt(_M_MMAP_THRESHOLD, 256 * _MB)
        libc.mallopt(_M_TRIM_THRESHOLD, 1024 * _MB)
