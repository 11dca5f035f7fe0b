"""`make kernel-report`: compile every launch for each target, print its resources, fail on a misfit."""

import argparse
import sys
import traceback
from functools import partial

import torch

from tests.harness import cases, steps
from tests.harness.compiler import TARGETS, compiling_for, faults

ROW = "  {:<34} {:<16} {:>5} {:>9} {:>11} {:>12}  {:<12} {}"
HEADER = "kernel", "grid", "warps", "registers", "spill bytes", "shared bytes", "tensor cores", ""
BACKENDS = ("triton", "torch", "reference")


def compile_case(case, precision, launches):
    """Under `compiling_for`: the launches of the forward pass, and those of the backward pass."""
    inputs = cases.make_inputs(case, torch.device("cpu"))
    outputs = cases.forward(case.call, inputs, "triton", precision)
    forward = len(launches)
    cases.backward(outputs, inputs)
    return launches[:forward], launches[forward:]


def subjects(group, operations):
    """(name, precisions, compile) for whole steps, or for a group of operations' cases."""
    if group == "STEPS":
        return [(name, ("bf16", "fp32"), partial(steps.compile_step, name)) for name in steps.STEPS]
    return [
        (case.name, case.precisions, partial(compile_case, case))
        for case in cases.collect(group, operations, "triton")
    ]


def report(title, compile_all, capability, forward_may_spill):
    """Print a row for each distinct launch, and return how many are at fault."""
    print(title, flush=True)
    try:
        with compiling_for(capability) as launches:
            forward, others = compile_all(launches)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return 1
    failures = 0
    for used in dict.fromkeys(forward + others):
        found = faults(used, capability, may_spill=forward_may_spill or used not in forward)
        figures = used.warps, used.registers, used.spilled_bytes, used.shared_bytes, used.tensor_cores or "-"
        print(ROW.format(used.kernel, str(used.grid), *figures, ", ".join(found).upper()).rstrip())
        failures += bool(found)
    return failures


def print_launch_counts(match):
    print(f"\n{'launches a step':<34}", *(f"{backend:>10}" for backend in BACKENDS))
    for name in steps.STEPS:
        if match in name:
            with compiling_for(90):
                print(f"{name:<34}", *(f"{steps.count_launches(name, backend):>10}" for backend in BACKENDS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--operations", nargs="+", help="only these modules of tests/kernels/cases, and no steps"
    )
    parser.add_argument("--groups", nargs="+", default=["STEPS", "REAL", "SUPPORTED"])
    parser.add_argument("--match", default="", help="only steps and cases whose name holds this")
    parser.add_argument("--targets", nargs="+", type=int, choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp32"])
    options = parser.parse_args()
    groups = [group for group in options.groups if not (options.operations and group == "STEPS")]
    print(ROW.format(*HEADER))
    failures = sum(
        report(
            f"{name}, {precision}, sm_{capability}",
            partial(compile_all, precision),
            capability,
            forward_may_spill=group not in ("STEPS", "REAL") or precision != "bf16",
        )
        for group in groups
        for name, precisions, compile_all in subjects(group, options.operations)
        for capability in options.targets
        for precision in precisions
        if options.match in name and precision in options.precisions
    )
    if "STEPS" in groups:
        print_launch_counts(options.match)
    print(f"{failures} launches at fault")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
