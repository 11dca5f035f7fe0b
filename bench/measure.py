"""Time and peak memory of the contenders at one piece of work, written into their rows of the results."""

import ctypes
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from bench.results_file import Row
from bench.roofline import Cost, lap
from tests.harness.devices import DEVICE

_MOST_CALLS = 20  # in a turn
# A turn of quick calls begins with untimed ones: the caches hold another's data, and its threads still spin.
_QUICK, _SETTLING = 0.3, 0.1  # seconds
# A process inherits its parent's peak resident size, so a small parent starts it.
_SMALL_PARENT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "unit = 1 if sys.platform == 'darwin' else 1024; "
    "print(unit * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Entry(NamedTuple):
    """A contender that is ready to be timed."""

    call: Callable[[], object]
    first: Callable[[], object] | None = None  # compiles, in place of a first long call
    release: Callable[[], object] | None = None  # frees the buffers that it keeps from call to call
    graphed: bool = False  # a replay allocates nothing: a graph's memory is that of its capture
    clocked: bool = False  # the call is another process, and returns the seconds that count
    check: Callable[[], bool] = lambda: True  # that the work came out right


class Measure:
    def __init__(self, benchmark: BenchmarkFixture, rows: dict[str, Row], rounds: int, turn: float) -> None:
        self._benchmark, self._rounds, self._turn = benchmark, rounds, turn
        self.rows = rows

    def race(
        self, contenders: Iterable[str], enter: Callable[[str], Entry], cost: Cost | None, brief: bool = True
    ) -> None:
        """Time the contenders in turns, so that all meet the same moods of the machine.

        The first is the product, whose calls are pytest-benchmark's. If `brief`, the reference gets one turn.
        """
        entries, took = {}, {}
        for name in contenders:
            row: Row = self.rows.setdefault(name, {})
            try:
                entry = enter(name)
                took[name], entries[name] = _warm_up(entry, row), entry
            except pytest.skip.Exception as reason:
                self.rows[name] = {"skipped": str(reason)}
            except Exception as error:
                if not entries:
                    raise
                self.rows[name] = {"failed": " ".join(repr(error).split())[:200]}
        calls = {name: max(1, min(_MOST_CALLS, round(self._turn / took[name]))) for name in entries}
        times: dict[str, list[float]] = {name: [] for name in entries}
        product, *rivals = entries

        def before_each_call() -> None:
            if len(times[product]) % calls[product]:
                return
            for name in (*rivals, product):
                if brief and name == "reference" and times[name]:
                    continue
                settled = time.perf_counter() + min(self._turn, _SETTLING)
                while took[name] < _QUICK and time.perf_counter() < settled:
                    entries[name].call()
                times[name] += [_seconds(entries[name]) for _ in range(0 if name == product else calls[name])]

        def product_call() -> None:
            times[product].append(_seconds(entries[product]))

        self._benchmark.pedantic(product_call, setup=before_each_call, rounds=self._rounds * calls[product])
        for name, laps in times.items():
            low, median, high = statistics.quantiles(laps, method="inclusive") if len(laps) > 1 else laps * 3
            self.rows[name] |= {"seconds": median, "iqr": high - low, "calls": len(laps)}
            self.rows[name] |= {"roofline": cost.seconds() / median} if cost else {}
            assert entries[name].check(), name
        self._benchmark.extra_info.update(self.rows)
        assert not [row for row in self.rows.values() if "failed" in row]

    def process(self, arguments: list[str], rounds: int) -> None:
        """A whole Python process, start-up included. Its peak memory is its largest resident size."""
        row, laps = self.rows.setdefault("fastkge", {}), []

        def watched() -> None:
            row["peak_bytes"] = int(output([sys.executable, "-c", _SMALL_PARENT, sys.executable, *arguments]))

        self._benchmark.pedantic(lambda: laps.append(lap(watched)), rounds=min(rounds, 2 * self._rounds - 1))
        row |= {"seconds": statistics.median(laps), "calls": len(laps)}


def _seconds(entry: Entry) -> float:
    if not entry.clocked:
        return lap(entry.call)
    seconds = entry.call()
    assert isinstance(seconds, float)
    return seconds


def _warm_up(entry: Entry, row: Row) -> float:
    """Record the first call, which compiles, and the memory of the second. Returns how long that took."""
    if entry.clocked:
        return float("inf")
    with _peak_memory(row):
        row["first_seconds"] = lap(entry.first or entry.call)
    if entry.graphed:
        return lap(entry.call)
    if entry.release:
        entry.release()
    with _peak_memory(row):
        return lap(entry.call)


@contextmanager
def _peak_memory(row: Row) -> Iterator[None]:
    """The most memory in use above that at the start: of CUDA tensors, or the resident size on Linux."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        row["peak_bytes"] = torch.cuda.max_memory_allocated() - before
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")  # resets the peak
        before = _peak_resident_bytes()
        yield
        row["peak_bytes"] = max(0, _peak_resident_bytes() - before)
    else:
        yield


def output(command: list[str], **environment: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0])
