"""Standard levels of an instruction set. Kernels that are compiled for one run on every CPU that reaches it."""

import os
import platform
from pathlib import Path
from typing import NamedTuple


class Level(NamedTuple):
    name: str  # LLVM's
    features: str  # stated, or numba would add those of the CPU that compiles
    flags: frozenset[str]  # what /proc/cpuinfo must list

    def adopt(self) -> None:
        """For this process and its children, before any of them imports numba."""
        os.environ.update(NUMBA_CPU_NAME=self.name, NUMBA_CPU_FEATURES=self.features)


_V2 = frozenset(("cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"))
_V3 = _V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_BY_MACHINE = {
    "x86_64": (Level("x86-64-v4", "+avx512f", _V4), Level("x86-64-v3", "+avx2", _V3)),
    "aarch64": (Level("generic", "+neon", frozenset()),),
}


def levels() -> tuple[Level, ...]:
    """Those of this architecture, the highest first."""
    return _BY_MACHINE.get(platform.machine(), ())


def best_level(cpuinfo: Path = Path("/proc/cpuinfo")) -> Level | None:
    listed = set(cpuinfo.read_text().partition("\n\n")[0].split())
    return next((level for level in levels() if level.flags <= listed), None)
