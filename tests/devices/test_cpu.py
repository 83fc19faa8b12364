"""The CPU's hardware info, and the cores that a container's quota leaves."""

import os
import subprocess
import sys

import pytest

from tensorpier_server.devices.cpu import Blocking, Cache, blocking_for, cpu_info, read_cpu_info
from tensorpier_server.devices.quota import cores_within, cpu_quota

KIB = 1024


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n".lstrip())


def read(folder, cpuinfo, caches=()):
    write(folder, {"cpuinfo": f"processor\t: 0\n{cpuinfo}\n\nprocessor\t: 1\nflags\t: avx512f"})
    for index, values in enumerate(caches):
        names = ("level", "type", "size", "ways_of_associativity", "shared_cpu_map")
        write(folder / "cache" / f"index{index}", {k: v for k, v in zip(names, values, strict=True) if v is not None})
    return read_cpu_info(folder / "cpuinfo", folder / "cache")


def test_blocking_follows_nnpack():
    core_i7_6700k = [
        Cache(1, 32 * KIB, 8, 2, False),
        Cache(2, 256 * KIB, 4, 2, False),
        Cache(3, 8192 * KIB, 16, 8, True),
    ]
    assert blocking_for(core_i7_6700k) == Blocking(16 * KIB, 128 * KIB, 7936 * KIB, 0)
    zen = [Cache(1, 32 * KIB, 8, 2, False), Cache(2, 512 * KIB, 8, 2, True), Cache(3, 32768 * KIB, 16, 16, False)]
    assert blocking_for([*zen, Cache(4, 2**27, 16, 8, True)]) == Blocking(16 * KIB, 240 * KIB, 32768 * KIB, 2**27)
    assert blocking_for(zen[:2]).l3 == 0


@pytest.mark.parametrize(
    ("line", "sets", "width"),
    [
        ("flags\t\t: fpu sse2 avx fma avx2 avx512f", ("sse2", "avx", "fma3", "avx2", "avx512f"), 16),
        ("flags\t\t: sse2 avx avx2", ("sse2", "avx", "avx2"), 8),
        ("flags\t\t: sse2 avx", ("sse2", "avx"), 4),
        ("Features\t: fp asimd asimddp sve", ("neon", "neon_dot", "sve"), 4),
        ("isa\t\t: rv64imafdc", (), 1),
    ],
)
def test_instruction_sets_give_the_simd_width(tmp_path, line, sets, width):
    info = read(tmp_path, line)
    assert (info.instruction_sets, info.simd_width) == (sets, width)


def test_the_data_caches_are_read(tmp_path):
    caches = [
        (1, "Instruction", "32K", 8, "1"),
        (1, "Data", "64K", 4, "1"),
        (2, "Unified", "1024K", None, "01,00000001"),
    ]
    info = read(tmp_path, "Features\t: asimd", caches)
    assert info.caches == (Cache(1, 64 * KIB, 4, 1, True), Cache(2, 1024 * KIB, 0, 2, True))
    assert (info.blocking, info.caches_assumed) == ((64 * KIB, 480 * KIB, 0, 0), False)


@pytest.mark.parametrize("size", [None, "0K", ""])
def test_hidden_caches_get_nnpacks_assumed_sizes(tmp_path, size):
    info = read(tmp_path, "Features\t: asimd", [(1, "Data", size, 4, "1"), (2, "Unified", size, 8, "1")])
    assert (info.blocking, info.caches_assumed) == ((16 * KIB, 112 * KIB, 1920 * KIB, 0), True)


def test_this_cpu_agrees_with_llvm():
    from llvmlite.binding import get_host_cpu_features

    features = get_host_cpu_features()
    for name in ("avx2", "avx512f", "neon"):
        assert (name in cpu_info().instruction_sets) == features.get(name, False)


V2 = "30 25 0:26 {root} {folder}/cgroup rw shared:4 - cgroup2 cgroup2 rw"
V1 = "\n".join(
    [
        "38 36 0:35 {root} {folder}/cgroup/cpuset rw - cgroup cgroup rw,cpuset",
        "37 36 0:33 {root} {folder}/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
    ]
)


def v1_limit(group, quota):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("mounts", "root", "membership", "files", "quota"),
    [
        (V2, "/", "0::/", {"cpu.max": "150000 100000"}, 1.5),
        (V2, "/", "0::/", {"cpu.max": "max 100000"}, None),
        (V2, "/", "0::/a/b/c", {"a/cpu.max": "20000 10000", "a/b/cpu.max": "300000 100000"}, 2),
        (V2, "/", "0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "50000 100000"}, 0.5),
        (V2, "/", "0::/a", {"other/cpu.max": "100000 100000"}, None),
        (V1, "/", "3:cpuset:/\n2:cpu,cpuacct:/a/b", v1_limit("a", 300000) | v1_limit("a/b", -1), 3),
        (V1, "/docker/id", "2:cpu,cpuacct:/docker/id", v1_limit(".", 200000), 2),
        ("", "/", "", {"cpu.max": "100000 100000"}, 1),
        (V1, "/", "2:cpu,cpuacct:/", v1_limit(".", -1), None),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, mounts, root, membership, files, quota):
    write(tmp_path / "process", {"cgroup": membership, "mountinfo": mounts.format(root=root, folder=tmp_path)})
    write(tmp_path / "cgroup", files)
    assert cpu_quota(tmp_path / "process", tmp_path / "cgroup") == quota


def test_a_quota_rounds_down_to_at_least_one_core():
    assert [cores_within(8, quota) for quota in (None, 0.1, 1.5, 4.0, 64.0)] == [8, 1, 1, 4, 8]


def test_thread_counts_follow_the_quota_and_the_affinity():
    def threads(setup):
        script = f"""
import os, sys
from tensorpier_server.devices import cpu, quota
from tensorpier_server.devices.discovery import host_device
{setup}
cpu.cpu_info()
assert not {{"numba", "torch"}} & sys.modules.keys()
print(host_device(None, None).threads)
"""
        return int(subprocess.check_output([sys.executable, "-c", script]))

    assert threads("quota.cpu_quota = lambda *_: None") == len(os.sched_getaffinity(0))
    assert threads("quota.cpu_quota = lambda *_: 1.2") == 1
    assert threads("os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])") == 1
