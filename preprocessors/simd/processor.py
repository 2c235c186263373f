"""What the processor that numba compiles for can do."""

import platform

import numba
from numba.core.codegen import get_host_cpu_features

_CHOSEN = vars(numba.config)["CPU_FEATURES"]
_FEATURES = get_host_cpu_features() if _CHOSEN is None else _CHOSEN

LANES = 16 if "+avx512f" in _FEATURES else 8  # of float32 in a register
BYTES = 4 * LANES
PERMUTES_BYTES = "+avx512vbmi" in _FEATURES  # whether a register can serve as a table of bytes
# Without AVX, LLVM may drop F16C too.
HAS_FLOAT16 = ("+f16c" in _FEATURES and "-avx" not in _FEATURES.split(",")) or platform.machine() in (
    "aarch64",
    "arm64",
)
