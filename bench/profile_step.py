"""Where the time of a CPU step goes: `python -m bench.profile_step WORK ...`, for works of `test_steps`."""

import re
import sys
from collections import Counter

import torch

from bench.suites.test_steps import WORKS
from bench.workloads import fb15k_237, product_model
from fastkge.training.allocator import reusing_freed_memory
from fastkge.training.step import Step

_STEPS = 5
_KINDS = {
    "Matrix products and convolutions": r"aten::(mm|addmm|bmm|_?embedding_bag.*|.*convolution.*)|mkldnn::.*",
    "Adam": r"aten::_fused_adamw_",
    "Casts, copies and fills": r"aten::(copy_|cat|fill_|index_select|gather)",
    "Random numbers": r"aten::random_",
    "Other tensor operations": r"aten::.*",
    "Python and autograd": r".*",
}


def milliseconds_by_kind(work: str) -> Counter[str]:
    graph, _ = fb15k_237()
    step = Step(product_model(WORKS[work], graph), graph)
    step.begin_epoch(0, step.batches.per_epoch)
    for _ in range(_STEPS):
        step()
    with torch.profiler.profile() as profile, torch.profiler.record_function("steps"):
        for _ in range(_STEPS):
            step()
    totals: Counter[str] = Counter()
    for event in profile.key_averages():
        kind = next(kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, event.key))
        totals[kind] += event.self_cpu_time_total / 1e3 / _STEPS
    return totals


def main(works: list[str]) -> None:
    with reusing_freed_memory():
        columns = [milliseconds_by_kind(work) for work in works]
    print("| Share of a profiled step |", " | ".join(works), "|\n" + "|---" * (len(works) + 1) + "|")
    for kind in _KINDS:
        print(f"| {kind} |", " | ".join(f"{each[kind] / each.total():.0%}" for each in columns), "|")


if __name__ == "__main__":
    main(sys.argv[1:])
