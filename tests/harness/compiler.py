"""Compile the launches that code makes on CPU tensors for a GPU that is not there, and measure the result.

Needs a process in which TRITON_INTERPRET is not set.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from fastkge_kernels.common.triton import launch

# capability: (shared bytes a program, multiprocessors) of an A100, an RTX 3090 and an H100
TARGETS = {80: (166_912, 108), 86: (101_376, 82), 90: (232_448, 132)}


@dataclass(frozen=True)
class Resources:
    kernel: str
    grid: tuple
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    products: bool  # the source has a tile product
    tensor_cores: str  # the instruction that runs it, or ""


@contextmanager
def compiling_for(capability):
    """Inside, a launch compiles and does not run. Yields the list that gets each launch's `Resources`."""
    shared, multiprocessors = TARGETS[capability]
    facts = {"max_shared_mem": shared, "multiprocessor_count": multiprocessors}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps one kernel cache a device
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: facts),
    )
    launches = []
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        launches.append(Resources(compiled.name, grid, compiled.metadata.num_warps, *_measure(compiled)))

    launch.device_limits.cache_clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launch, "on_device", return_value=nullcontext()),
    ):
        yield launches
    launch.device_limits.cache_clear()


@cache
def _measure(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = compiled.asm["ptx"]
    tensor_cores = "HGMMA" if "wgmma.mma_async" in ptx else "HMMA" if "mma.sync" in ptx else ""
    return registers, stack, compiled.metadata.shared, "tt.dot" in compiled.asm["ttir"], tensor_cores


def faults(resources, capability, may_spill=True):
    """Why a launch would fail or crawl on its target."""
    checks = {
        "exceeds shared memory": resources.shared_bytes > TARGETS[capability][0],
        "multiplies without tensor cores": resources.products and not resources.tensor_cores,
        "exceeds the grid limit": any(size > 65_535 for size in resources.grid[1:]),
        "spills": resources.spilled_bytes and not may_spill,
    }
    return [fault for fault, found in checks.items() if found]
