"""Where the time of a CPU step goes: `python -m bench.profile_step WORK ...`, for works of `test_steps`."""

import sys
import time
from collections import Counter
from typing import Any
from unittest import mock

from bench.contenders import step_entry
from bench.roofline import lap
from bench.suites.test_steps import WORKS
from bench.workloads import as_trained, graph_for
from fastkge_kernels.common.cpu.launch import kernel

_STEPS = 20
_REST = "Python, autograd and PyTorch's own calls"


def seconds_by_kernel(work: str) -> Counter[str]:
    graph, _ = graph_for(work)
    step, launch = step_entry("fastkge", as_trained(WORKS[work], graph), graph).call, kernel.launch
    totals: Any = Counter()

    def timed(self: kernel, *arguments: Any) -> None:
        started = time.perf_counter()
        launch(self, *arguments)
        totals[self.name.removeprefix("fastkge_kernels.")] += time.perf_counter() - started

    step()
    with mock.patch.object(kernel, "launch", timed):
        whole = sum(lap(step) for _ in range(_STEPS))
    totals[_REST] = whole - totals.total()
    return Counter({name: seconds / _STEPS for name, seconds in totals.items()})


if __name__ == "__main__":
    for work in sys.argv[1:]:
        times = seconds_by_kernel(work)
        print(f"{work}: {times.total() * 1e3:.1f} ms")
        for name, seconds in times.most_common():
            print(f"{seconds * 1e3:9.2f} ms {seconds / times.total():4.0%}  {name}")
