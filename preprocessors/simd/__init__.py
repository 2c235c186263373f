"""Vector code for numba's kernels, where LLVM's own vectoriser falls short. It is all portable LLVM IR.

Kernels call the functions of `vectors`, as `simd.load` and so on. Those, and any further ones, are written as
formulas on `lanes.Lanes`, and `intrinsics.intrinsic` or `sweeps.sweep` makes them callable.
"""

from preprocessors.simd.vectors import *  # noqa: F403
