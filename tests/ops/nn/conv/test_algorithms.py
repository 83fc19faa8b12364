"""The CPU's algorithms in-process, where their vectors are checked against the arrays' bounds."""

import os
import platform
import subprocess
import sys
import threading
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorpier.protocol.errors import Cause
from tensorpier_server.devices.cpu import Blocking, cpu_info
from tensorpier_server.ops.nn.conv import choice, gemm, microkernel, on_onnxruntime, tiled
from tensorpier_server.ops.nn.conv.transforms import SchemeName
from tensorpier_server.ops.run_context import RunContext
from tensorpier_server.spec.prepack_cache import PrepackCache
from tests.ops.calls import memory_under, process, refused, run, used_memory
from tests.ops.nn.conv.reference import assert_convolves, convolved, operands

# The shortest and the longest side of a kernel.
SIDES = {
    "direct": (1, 1),
    "implicit_gemm": (1, 18),
    "onnxruntime": (1, 18),
    SchemeName.WINOGRAD_2_3: (3, 3),
    SchemeName.WINOGRAD_4_3: (3, 3),
    SchemeName.WINOGRAD_6_3: (3, 3),
    SchemeName.WINOGRAD_4_5: (5, 5),
    SchemeName.FOURIER_8: (1, 8),
    SchemeName.FOURIER_16: (1, 16),
}
CPUS = {
    "avx512": {"simd_width": 16, "blocking": Blocking(48 << 10, 1280 << 10, 48 << 20, 0)},
    "small": {"simd_width": 4, "blocking": Blocking(4 << 10, 0, 0, 0)},
}


@pytest.fixture(params=CPUS)
def any_cpu(request, monkeypatch):
    """The kernels hold both widths of panel, so any machine can run another's blocks."""
    for module in (choice, gemm, microkernel, tiled):
        monkeypatch.setattr(module, "cpu_info", lambda: cpu_info()._replace(**CPUS[request.param]))
    forget_plans()
    yield
    forget_plans()


def forget_plans():
    for planner in (tiled.plan_for, gemm.blocks_for, choice._ranked, choice._gemm_cycles, choice._onnxruntime_cycles):
        planner.cache_clear()


def run_as(way, inputs, threads=2, **params):
    context = RunContext(threads, allocate=used_memory(0xFF))
    if isinstance(way, str) and way != "onnxruntime":
        return run("conv2d", inputs, context=context, algorithm=way, **params)[0]
    if (on_library := way == "onnxruntime") and platform.machine() != "x86_64":
        pytest.skip("ONNX Runtime has blocked kernels only for x86")
    process("conv2d", operands((1, 1, 1, 1), (1, 1, 1, 1)))  # loads the kernels that the patches would hide
    # Without the second try, which would hide a scheme that gives NaN.
    with (
        patch.object(choice, "fastest_scheme", return_value=None if on_library else way),
        patch.object(choice, "suits_onnxruntime", return_value=on_library),
        patch.object(gemm, "convolve", None),
    ):
        return run("conv2d", inputs, context=context, **params)[0]


@st.composite
def calls(draw, way):
    rows, columns = (draw(st.integers(*SIDES[way])) for _ in range(2))
    padding = [draw(st.integers(0, side - 1)) for side in (rows, columns) * 2]
    height = max(rows - padding[0] - padding[2], 1) + draw(st.integers(0, 14))
    width = max(columns - padding[1] - padding[3], 1) + draw(st.sampled_from([0, 1, 6, 15, 16, 70]))
    channels = draw(
        st.sampled_from(
            ([1, 3, 16, 20, 100] if way == "onnxruntime" else [1, 3, 16, 17, 101])[: 5 if rows * columns < 30 else 4]
        )
    )
    filters = draw(st.sampled_from([1, 7, 16, 33, 50, 129][: 6 if rows * columns < 30 else 5]))
    stride = [draw(st.integers(1, 3)) if way in ("implicit_gemm", "onnxruntime") else 1 for _ in range(2)]
    inputs = operands((draw(st.integers(1, 3)), channels, height, width), (filters, channels, rows, columns))
    return inputs, {"padding": padding, "stride": stride, "activation": draw(st.sampled_from(["relu", None]))}


@pytest.mark.parametrize("way", SIDES, ids=lambda way: getattr(way, "name", way))
def test_any_shape_gives_the_convolution_in_the_same_bits_on_any_number_of_threads(any_cpu, way):
    @settings(max_examples=int(os.environ.get("CONV_EXAMPLES", "15")))
    @given(calls(way))
    def check(call):
        inputs, params = call
        y = run_as(way, inputs, **params)
        assert_convolves(y, inputs, **params)
        assert y.tobytes() == run_as(way, inputs, threads=1, **params).tobytes()

    check()


@pytest.mark.parametrize(("algorithm", "step"), [("wt8x8", 6), ("ft8x8", 6), ("ft16x16", 14)])
def test_a_nan_shows_the_algorithms_tile(algorithm, step):
    inputs = operands((1, 2, 30, 30), (3, 2, 3, 3))
    inputs[0][0, 1, 3, 3] = np.nan
    spoilt = np.isnan(run_as(algorithm, inputs))
    assert spoilt[0, :, :step, :step].all()
    assert spoilt.sum() == 3 * step * step


@pytest.mark.parametrize(("position", "value"), [(0, np.inf), (0, -3e38), (1, np.nan), (1, -np.inf)])
def test_auto_does_not_spread_what_is_not_finite(position, value):
    x, w, bias = operands((1, 64, 40, 40), (64, 64, 3, 3))
    inputs = [x, w / 8, bias]
    assert run_as("auto", inputs).tobytes() != run_as("implicit_gemm", inputs).tobytes()
    inputs[position][0, 5, 1:3, 1:3] = value
    np.testing.assert_array_equal(np.isfinite(run_as("auto", inputs)), np.isfinite(convolved(inputs)))


def test_the_transform_of_resident_weights_is_kept_and_used():
    x, w, bias = operands((1, 20, 12, 12), (16, 20, 3, 3))
    first = PrepackCache({"1": {}}, room=1 << 20)
    (y,) = process("conv2d", [x, w, bias], RunContext(prepacked=first), algorithm="wt8x8")
    (((_, form), kept),) = first.added.items()
    assert kept.size == kept.value.nbytes == 64 * 20 * 16 * 4
    second = PrepackCache({"1": {form: kept}})
    (again,) = process("conv2d", [x, w * np.nan, bias], RunContext(prepacked=second), algorithm="wt8x8")
    np.testing.assert_array_equal(again, y)


def test_auto_takes_the_librarys_kernel_for_a_stride_and_keeps_its_weights():
    x, w, bias = inputs = operands((5, 64, 56, 56), (76, 64, 3, 3))
    expected, first = run_as("onnxruntime", inputs, stride=2), PrepackCache({"1": {}}, room=1 << 20)
    assert_convolves(expected, inputs, stride=[2, 2])
    np.testing.assert_array_equal(process("conv2d", inputs, RunContext(prepacked=first), stride=2)[0], expected)
    (((_, form), kept),) = first.added.items()
    assert kept.size == kept.value.nbytes == 80 * 64 * 9 * 4
    second = RunContext(5, prepacked=PrepackCache({"1": {form: kept}}))
    np.testing.assert_array_equal(process("conv2d", [x, w * np.nan, bias], second, stride=2)[0], expected)


def test_a_library_that_reads_its_weights_in_another_order_is_not_used(monkeypatch):
    inputs, packed = operands((1, 64, 56, 56), (64, 64, 3, 3)), on_onnxruntime._packed
    monkeypatch.setattr(on_onnxruntime, "_packed", lambda *given: packed(*given)[::-1].copy())
    monkeypatch.setattr(on_onnxruntime, "is_usable", on_onnxruntime.is_usable.__wrapped__)
    assert_convolves(run_as("auto", inputs, stride=2), inputs, stride=[2, 2])


@pytest.mark.parametrize(("channels", "side"), [(3, 3), (20, 3), (32, 1)])
def test_the_librarys_relu_keeps_a_nan_in_its_windows(channels, side):
    inputs = operands((1, channels, 9, 9), (20, channels, side, side))
    inputs[0][0, -1, 4, 4] = np.nan
    np.testing.assert_array_equal(
        np.isnan(run_as("onnxruntime", inputs, activation="relu")), np.isnan(convolved(inputs))
    )


@pytest.mark.parametrize(("channels", "filters"), [(17, 16), (18, 64), (1023, 32)])
def test_auto_takes_channels_that_the_library_does_not(channels, filters):
    inputs = operands((1, channels, 15, 15), (filters, channels, 3, 3))
    assert_convolves(run_as("auto", inputs, stride=2), inputs, stride=[2, 2])


def test_a_transform_that_is_not_kept_is_never_whole():
    inputs, prepacked = operands((1, 64, 9, 9), (1000, 64, 3, 3)), PrepackCache({"1": {}}, room=1 << 20)
    with memory_under(40):  # it would take 96
        (y,) = process("conv2d", inputs, RunContext(prepacked=prepacked), algorithm="ft16x16")
    assert_convolves(y, inputs)
    assert not prepacked.added


def test_auto_pays_for_a_transform_of_large_weights_only_if_it_is_kept():
    inputs, prepacked = operands((1, 256, 6, 6), (256, 256, 3, 3)), PrepackCache({"1": {}}, room=1 << 30)
    assert run_as("auto", inputs).tobytes() == run_as("implicit_gemm", inputs).tobytes()
    assert_convolves(process("conv2d", inputs, RunContext(prepacked=prepacked))[0], inputs)
    assert len(prepacked.added) == 1


def test_implicit_gemm_builds_no_whole_matrix_of_windows():
    inputs = operands((1, 16, 256, 256), (1, 16, 7, 7))
    process("conv2d", operands((1, 1, 1, 1), (1, 1, 1, 1)))
    with memory_under(4):  # it would take 196
        process("conv2d", inputs, algorithm="implicit_gemm")


def test_workspace_is_limited_and_auto_stays_within_it():
    inputs = operands((1, 256, 30, 30), (64, 256, 3, 3))
    with refused(Cause.TOO_LARGE, "run_memory"):
        process("conv2d", inputs, RunContext(run_memory=1 << 20), algorithm="wt8x8")
    assert_convolves(process("conv2d", inputs, RunContext(run_memory=1 << 20))[0], inputs)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "ft16x16"])
def test_a_stop_ends_a_run_before_its_output_is_written(algorithm):
    y = np.full((1, 64, 240, 240), np.nan, np.float32)
    context = RunContext(allocate=lambda *_: y)

    def stop_once_it_writes():
        while np.isnan(y[0, 0, 0, 0]) and not context.flag[0]:
            pass
        context.stop()

    watcher = threading.Thread(target=stop_once_it_writes)
    watcher.start()
    try:
        with refused(Cause.TIMEOUT, "interrupted"):
            process("conv2d", operands((1, 16, 255, 255), (64, 16, 16, 16)), context, algorithm=algorithm)
    finally:
        context.stop()
        watcher.join()
    assert np.isnan(y[0, -1, -1, -1])


def test_the_family_imports_no_compiler_or_library():
    script = "import sys, tensorpier_server.ops.nn.conv; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numba", "llvmlite", "torch", "onnxruntime"} & set(modules)
