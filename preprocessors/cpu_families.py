"""Families of processors. Kernels that were compiled for one run on any of its members."""

import platform
from typing import NamedTuple


class Family(NamedTuple):
    name: str
    cpu: str  # LLVM's name
    features: str  # as LLVM spells them


_AVX2 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3,+xsave"
_AVX512 = f"{_AVX2},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
_X86 = (
    Family("AVX-512 VBMI", "x86-64-v4", f"{_AVX512},+avx512vbmi"),
    Family("AVX-512", "x86-64-v4", _AVX512),
    Family("AVX2", "x86-64-v3", _AVX2),
)
_ARM = (Family("ARMv8", "generic", "+neon"),)

# Of this machine's architecture, the most capable first.
FAMILIES = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}.get(platform.machine(), ())


def family_of(features: str) -> Family | None:
    """Its kernels have registers as wide as the processor's, since Python code sizes their buffers by those."""
    has = set(features.split(","))
    for family in FAMILIES:
        needs = set(family.features.split(","))
        if needs <= has and ("+avx512f" in needs) == ("+avx512f" in has):
            return family
    return None
