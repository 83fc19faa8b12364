"""What NNPACK's hardware info holds: instruction sets, SIMD width, caches, and the blocking sizes that follow."""

import ctypes
import mmap
import os
import platform
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

_KIB = 1024

# Those that matter to arithmetic on tensors: Linux's name, then ours where it differs.
_INSTRUCTION_SETS = {
    **{name: name for name in ("sse2", "ssse3", "sse4_1", "sse4_2", "avx", "f16c")},
    "fma": "fma3",
    **{name: name for name in ("avx2", "avx_vnni", "avx512f", "avx512dq", "avx512bw", "avx512vl", "avx512_vnni")},
    **{name: name for name in ("avx512_bf16", "avx512_fp16", "amx_tile", "amx_int8", "amx_bf16")},
    "asimd": "neon",
    "asimdhp": "neon_fp16",
    "asimddp": "neon_dot",
    **{name: name for name in ("neon", "i8mm", "bf16", "sve", "sve2", "sme")},
}
_FLOAT32_LANES = {"avx512f": 16, "avx2": 8, "sse2": 4, "neon": 4}

# CPUID's leaf for each vendor's caches. Linux numbers a CPU's caches as this leaf does.
_CACHE_LEAVES = {"GenuineIntel": 4, "AuthenticAMD": 0x8000001D, "HygonGenuine": 0x8000001D}
_INCLUSIVE = 0b10
# push rbx; mov eax, edi; mov ecx, esi; cpuid; mov eax, edx; pop rbx; ret
_CPUID_EDX = bytes.fromhex("53 89f8 89f1 0fa2 89d0 5b c3")


class Cache(NamedTuple):
    """One level of the CPU's data caches."""

    level: int
    size: int
    associativity: int
    threads: int  # how many share it
    inclusive: bool  # it also holds what the level below does


class Blocking(NamedTuple):
    """The bytes that a kernel may count on at each level; 0 where there is no such level."""

    l1: int
    l2: int
    l3: int
    l4: int


class CpuInfo(NamedTuple):
    """The CPU's description, by which kernels choose their vector width and block sizes."""

    model: str
    instruction_sets: tuple[str, ...]
    simd_width: int  # in float32 lanes
    caches: tuple[Cache, ...]  # for data, from level 1 up
    caches_assumed: bool
    blocking: Blocking


_ASSUMED_CACHES = (Cache(1, 16 * _KIB, 4, 1, True), Cache(2, 128 * _KIB, 4, 1, True), Cache(3, 2048 * _KIB, 8, 1, True))


@cache
def cpu_info() -> CpuInfo:
    first = min(os.sched_getaffinity(0))
    return read_cpu_info(Path("/proc/cpuinfo"), Path(f"/sys/devices/system/cpu/cpu{first}/cache"))


def read_cpu_info(cpuinfo: Path, cache_folder: Path) -> CpuInfo:
    with cpuinfo.open() as lines:
        pairs = [line.partition(":") for line in takewhile(str.strip, lines)]
    fields = {name.strip(): value.strip() for name, _, value in pairs}
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    sets = tuple(ours for theirs, ours in _INSTRUCTION_SETS.items() if theirs in flags)
    width = max((_FLOAT32_LANES.get(name, 1) for name in sets), default=1)
    read = _read_caches(cache_folder, fields.get("vendor_id", ""))
    caches = read or _ASSUMED_CACHES
    return CpuInfo(fields.get("model name", platform.machine()), sets, width, caches, not read, blocking_for(caches))


def blocking_for(caches: Sequence[Cache]) -> Blocking:
    """NNPACK's formulas. The third level is not divided, since the threads work on one block of it together."""
    levels = {found.level: found for found in caches}
    l1, l2, l3, l4 = (levels.get(level, Cache(level, 0, 0, 1, False)) for level in (1, 2, 3, 4))
    return Blocking(
        l1.size // l1.threads,
        max(l2.size - l1.size * l2.inclusive, 0) // l2.threads,
        max(l3.size - l2.size * l3.inclusive, 0),
        l4.size,
    )


def _read_caches(folder: Path, vendor: str) -> tuple[Cache, ...]:
    """The data caches from sysfs. Empty where their sizes are hidden, as on many ARM machines and in some sandboxes."""
    try:
        caches = sorted(
            _read_cache(index, vendor)
            for index in folder.glob("index*")
            if (index / "type").read_text().strip() != "Instruction"
        )
    except (OSError, ValueError):
        return ()
    return tuple(caches) if {1, 2} <= {found.level for found in caches if found.size} else ()


def _read_cache(index: Path, vendor: str) -> Cache:
    ways = index / "ways_of_associativity"  # a fully associative cache has none
    return Cache(
        int((index / "level").read_text()),
        int((index / "size").read_text().strip().removesuffix("K")) * _KIB,
        int(ways.read_text()) if ways.exists() else 0,
        int((index / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count() or 1,
        _is_inclusive(vendor, int(index.name.removeprefix("index"))),
    )


def _is_inclusive(vendor: str, index: int) -> bool:
    """Whether a cache is inclusive, from CPUID, as Linux does not report it. Off x86, NNPACK's assumption."""
    if platform.machine() != "x86_64" or vendor not in _CACHE_LEAVES:
        return True
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as code:
        code.write(_CPUID_EDX)
        address = ctypes.addressof(ctypes.c_char.from_buffer(code))
        edx = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32)(address)
        return bool(edx(_CACHE_LEAVES[vendor], index) & _INCLUSIVE)
