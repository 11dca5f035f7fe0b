"""The launches of one SDFormer step on the Triton backend, aten ones included."""

import sys

import pytest

from bench.contenders import ON_GPU
from bench.measure import Measure, output


@pytest.mark.skipif(ON_GPU, reason="counted without a GPU")
@pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
@pytest.mark.parametrize("work", ["per-query", "shared", "tiny-shared"])
def test_launches(work: str, measure: Measure) -> None:
    command = [sys.executable, "-m", "bench.jobs", "launches", work.removeprefix("tiny-")]
    measure.rows["fastkge"] = {"launches": int(output(command, TRITON_INTERPRET="1"))}
