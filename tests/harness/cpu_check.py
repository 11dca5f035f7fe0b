"""`python -m tests.harness.cpu_check GROUP ...`: the cases on the cpu backend, with 1 and with 3 threads.

Set NUMBA_CPU_NAME and NUMBA_CPU_FEATURES to compile for another processor that this one can stand in for.
"""

import os
import sys
from unittest import mock

import torch

from tests.harness import cases

CPU = torch.device("cpu")


def main(groups):
    os.environ.setdefault("FASTKGE_CHECK_BOUNDS", "1")
    from fastkge_kernels.common.cpu import launch, target

    count = 0
    for threads in (1, 3):
        torch.set_num_threads(threads)
        with mock.patch.object(launch, "_LEAST_WORK", 1):  # so that small cases are shared out too
            for case in (case for group in groups for case in cases.collect(group, backend="cpu")):
                for precision in case.precisions_on("cpu"):
                    cases.check(case, "cpu", precision, CPU)
                    count += 1
    print(f"{count} checks passed; AVX2 {target.AVX2}, AVX-512 {target.AVX512}, bounds {target.CHECK_BOUNDS}")


if __name__ == "__main__":
    main(sys.argv[1:])
