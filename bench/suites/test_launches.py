"""The launches of one SDFormer step on the Triton backend, aten ones included."""

import sys

import pytest

from bench.contenders import ON_GPU
from bench.measure import output
from bench.results_file import Row


@pytest.mark.skipif(ON_GPU, reason="counted without a GPU")
@pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
@pytest.mark.parametrize("work", ["per-query", "shared"])
def test_launches(work: str, row: Row) -> None:
    row["launches"] = int(
        output([sys.executable, "-m", "bench.jobs", "launches", work], TRITON_INTERPRET="1")
    )
