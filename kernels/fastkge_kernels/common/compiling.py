"""The time that goes into preparing CPU kernels, so that callers can leave it out of their own clocks."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_spent = threading.local()


def running_seconds() -> float:
    """A monotonic clock that stands still while this thread imports, compiles or loads CPU kernels."""
    return time.monotonic() - getattr(_spent, "seconds", 0.0)


@contextmanager
def compiling() -> Iterator[None]:
    stopped_at = running_seconds()
    try:
        yield
    finally:
        _spent.seconds = time.monotonic() - stopped_at
