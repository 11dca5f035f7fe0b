"""Time and peak memory of one contender at one piece of work, written into its row of the results."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytest_benchmark.fixture import BenchmarkFixture

from bench.results_file import Row
from bench.roofline import Cost, lap, synchronize
from tests.harness.devices import DEVICE

# Fewer than the 266 steps of an epoch of FB15k-237 at batch 2,048, after which a step has no batch.
_MOST_ROUNDS = 100
# A process inherits its parent's peak resident size, so a small parent starts it.
_SMALL_PARENT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "unit = 1 if sys.platform == 'darwin' else 1024; "
    "print(unit * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Measure:
    def __init__(self, benchmark: BenchmarkFixture, row: Row, decides_target: bool) -> None:
        self._benchmark = benchmark
        self._decides_target = decides_target
        self.row = row

    def repeated(self, call: Callable[[], object], cost: Cost, *, graphed: bool = False) -> None:
        """The median of some calls. The first, which compiles, is recorded on its own."""
        with self._peak_memory():
            self.row["first_seconds"] = took = lap(call)
        if not graphed:  # a replay allocates nothing: a graph's memory is that of its capture
            with self._peak_memory():
                took = lap(call)
        seconds = 2.0 if self._decides_target and DEVICE.type == "cpu" else 0.3
        fewest = 3 if self._decides_target or took < 0.5 else 1
        rounds = _MOST_ROUNDS if graphed else min(_MOST_ROUNDS, max(fewest, round(seconds / took)))
        self._time(call, cost, rounds)

    def once(self, call: Callable[[], object], cost: Cost) -> None:
        """For long work. The caller has run whatever compiles."""
        with self._peak_memory():
            self._time(call, cost, 1)

    def process(self, arguments: list[str], rounds: int = 1) -> None:
        """A whole Python process, start-up included. Its peak memory is its largest resident size."""
        command = [sys.executable, *arguments]

        def watched() -> None:
            self.row["peak_bytes"] = int(output([sys.executable, "-c", _SMALL_PARENT, *command]))

        if rounds == 1:
            self._time(watched, None, 1)
        else:
            watched()
            self._time(lambda: output(command), None, rounds)

    def _time(self, call: Callable[[], object], cost: Cost | None, rounds: int) -> None:
        def finished() -> None:
            call()
            synchronize()

        benchmark: Any = self._benchmark
        synchronize()
        benchmark.pedantic(finished, rounds=rounds)
        stats = benchmark.stats.stats
        self.row |= {"seconds": stats.median, "iqr": stats.iqr, "rounds": rounds}
        if cost:
            self.row["roofline"] = cost.seconds() / stats.median

    @contextmanager
    def _peak_memory(self) -> Iterator[None]:
        """The most memory in use above that at the start: of CUDA tensors, or the resident size on Linux."""
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            yield
            self.row["peak_bytes"] = torch.cuda.max_memory_allocated() - before
        elif platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
            Path("/proc/self/clear_refs").write_text("5", encoding="ascii")  # resets the peak
            before = _peak_resident_bytes()
            yield
            self.row["peak_bytes"] = max(0, _peak_resident_bytes() - before)
        else:
            yield


def output(command: list[str], **environment: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0])
