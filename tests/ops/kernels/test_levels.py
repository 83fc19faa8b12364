import platform

import pytest

from tensorpier_server.ops.kernels.levels import best_level

NEHALEM = "fpu sse sse2 pni ssse3 cx16 sse4_1 sse4_2 popcnt lahf_lm"
HASWELL = f"{NEHALEM} fma movbe xsave avx f16c abm bmi1 avx2 bmi2"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (NEHALEM, None),
        (HASWELL.replace(" fma", ""), None),
        (HASWELL, "x86-64-v3"),
        (f"{HASWELL} avx512f avx512cd avx512er avx512pf", "x86-64-v3"),
        (f"{HASWELL} avx512f avx512dq avx512cd avx512bw avx512vl", "x86-64-v4"),
    ],
)
def test_a_cpu_gets_the_highest_level_of_which_it_lacks_nothing(tmp_path, monkeypatch, flags, name):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n\nprocessor\t: 1\n")
    assert getattr(best_level(tmp_path / "cpuinfo"), "name", None) == name
