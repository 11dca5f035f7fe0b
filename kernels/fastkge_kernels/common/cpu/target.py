"""The processor that kernels are compiled for, and whether they check their bounds."""

import os

from numba import config
from numba.core.codegen import get_host_cpu_features

FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
SSE2, AVX2, AVX512, VNNI = (
    f"+{name}" in FEATURES.split(",") for name in ("sse2", "avx2", "avx512bw", "avx512vnni")
)

LANES = 16
"""Numbers in a vector. LLVM splits it into as many registers as it takes."""

CHECK_BOUNDS = os.environ.get("FASTKGE_CHECK_BOUNDS") == "1"
