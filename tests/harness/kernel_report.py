"""`make kernel-report`: compile every launch for each target, print its resources, fail on a misfit."""

import argparse
import sys
import traceback

import torch

from tests.harness import cases
from tests.harness.compiler import TARGETS, compiling_for, faults

ROW = "  {:<34} {:<16} {:>5} {:>9} {:>11} {:>12}  {:<12} {}"


def compile_case(case, capability, precision):
    """The launches of the forward pass, and those of the backward pass."""
    inputs = cases.make_inputs(case, torch.device("cpu"))
    with compiling_for(capability) as launches:
        outputs = cases.forward(case.call, inputs, "triton", precision)
        forward = len(launches)
        cases.backward(outputs, inputs)
    return launches[:forward], launches[forward:]


def report(case, capability, precision, preset_shape):
    """Print a row for each distinct launch, and return how many are at fault."""
    print(f"{case}, {precision}, sm_{capability}", flush=True)
    try:
        forward, backward = compile_case(case, capability, precision)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return 1
    failures = 0
    for used in dict.fromkeys(forward + backward):
        found = faults(
            used, capability, may_spill=not (preset_shape and precision == "bf16" and used in forward)
        )
        figures = used.warps, used.registers, used.spilled_bytes, used.shared_bytes, used.tensor_cores or "-"
        print(ROW.format(used.kernel, str(used.grid), *figures, ", ".join(found).upper()).rstrip())
        failures += bool(found)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", nargs="+", help="modules of tests/kernels/cases; default: all")
    parser.add_argument("--groups", nargs="*", default=["REAL", "SUPPORTED"])
    parser.add_argument("--match", default="", help="only cases whose name holds this")
    parser.add_argument("--targets", nargs="+", type=int, choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp32"])
    options = parser.parse_args()
    print(
        ROW.format("kernel", "grid", "warps", "registers", "spill bytes", "shared bytes", "tensor cores", "")
    )
    failures = sum(
        report(case, capability, precision, group == "REAL")
        for group in options.groups
        for case in cases.collect(group, options.operations)
        for capability in options.targets
        for precision in case.precisions
        if options.match in case.name and precision in options.precisions
    )
    print(f"{failures} launches at fault")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
