"""What `auto` picks. It estimates and does not time, so a first call is quick and each call gives the same bits."""

import math
from functools import lru_cache

from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.ops.kernels.kernel import LANES
from tensorpier_server.ops.nn.conv import on_onnxruntime, tiled
from tensorpier_server.ops.nn.conv.microkernel import widest_panel
from tensorpier_server.ops.nn.conv.params import Layer
from tensorpier_server.ops.nn.conv.sizes import pieces, rounded_up
from tensorpier_server.ops.nn.conv.transforms import SCHEMES, SchemeName
from tensorpier_server.ops.operands import FP32

# Fitted to timings on Ice Lake and EPYC servers.
# Gathering a tap takes as long as multiplying it with this many filters, and with a stride as with the second number.
_GATHER_FILTERS, _STRIDED_GATHER_FILTERS = 10, 64
_RUN_CYCLES = 200  # to start gathering a row of the output, for each place in the window
_OUTPUT_CYCLES, _WEIGHT_CYCLES = 1, 1  # for each float that a plain convolution writes, or reads for each image
# ONNX Runtime's: for each float of the images, for each of weights that are not kept, and for a call.
_REORDER_CYCLES, _PACKING_CYCLES, _SESSION_CYCLES = 1.5, 5, 120_000
_CACHE_CYCLES, _MEMORY_CYCLES, _TRANSFORM_CYCLES = 1, 1.35, 2.5  # for each float of transformed kernels
_VECTOR_CYCLES = 14  # for each vector of transformed tiles, and again for each register that it takes
_LEAST_GAIN_CYCLES = 300_000  # below this, a plain convolution's smaller errors are worth more
_MOST_DIRECT_FILTERS = 48


def suits_direct(layer: Layer) -> bool:
    """With many filters, the image is read so often that gathering it into one run of memory pays."""
    window = layer.kernel_height, layer.kernel_width, layer.stride_height, layer.stride_width
    return window == (1, 1, 1, 1) and layer.filters <= _MOST_DIRECT_FILTERS


def suits_onnxruntime(layer: Layer) -> bool:
    """Whether its kernels beat our matrix product."""
    return (
        on_onnxruntime.fits(layer)
        and _onnxruntime_cycles(layer, on_onnxruntime.would_keep_weights(layer)) < _gemm_cycles(layer)
        and on_onnxruntime.has_workspace(layer)
    )


def fastest_scheme(layer: Layer, on_library: bool) -> SchemeName | None:
    """None if no tiles beat the plain convolution, which is ONNX Runtime's or else the matrix product."""
    to_beat = (
        _onnxruntime_cycles(layer, on_onnxruntime.would_keep_weights(layer)) if on_library else _gemm_cycles(layer)
    )
    for plan, kept, cycles in _ranked(layer):
        if cycles >= to_beat:
            break
        if tiled.would_keep_kernels(plan) == kept and tiled.has_workspace(layer, plan.scheme, kept):
            return plan.scheme
    return None


@lru_cache(256)
def _ranked(layer: Layer) -> list[tuple[tiled.Plan, bool, float]]:
    """Each scheme with and without its kernels kept, and its cycles, fastest first."""
    if (layer.stride_height, layer.stride_width) != (1, 1):
        return []
    fitting = [name for name, scheme in SCHEMES.items() if scheme.fits(layer.kernel_height, layer.kernel_width)]
    plans = [tiled.plan_for(layer, name, 1) for name in fitting]
    timed = [(plan, kept, _tiled_cycles(layer, plan, kept)) for plan in plans for kept in (True, False)]
    return sorted(timed, key=lambda each: each[2])


@lru_cache(256)
def _gemm_cycles(layer: Layer) -> float:
    plane, taps = layer.out_height * layer.out_width, layer.channels * layer.kernel_height * layer.kernel_width
    # The pixels that do not fill a wide panel take twice as long.
    pixels, narrow = rounded_up(plane, LANES), rounded_up(plane % widest_panel(), LANES)
    gather = _STRIDED_GATHER_FILTERS if layer.stride_width > 1 else 0 if suits_direct(layer) else _GATHER_FILTERS
    arithmetic = taps * (pixels * (layer.filters + gather) + narrow * layer.filters) / _products_per_cycle()
    runs = 0 if suits_direct(layer) else layer.out_height * layer.kernel_height * layer.kernel_width
    return layer.batch * (
        arithmetic + runs * _RUN_CYCLES + layer.filters * (pixels * _OUTPUT_CYCLES + taps * _WEIGHT_CYCLES)
    )


@lru_cache(256)
def _onnxruntime_cycles(layer: Layer, kept: bool) -> float:
    sizes = on_onnxruntime.sizes_of(layer)
    image = sizes.products / _products_per_cycle() + sizes.floats * _REORDER_CYCLES + sizes.weights * _WEIGHT_CYCLES
    return layer.batch * image + (0 if kept else sizes.weights * _PACKING_CYCLES) + _SESSION_CYCLES


def _tiled_cycles(layer: Layer, plan: tiled.Plan, kept: bool) -> float:
    size = plan.panels * plan.panel_bytes
    reading = _CACHE_CYCLES if size < cpu_info().blocking.l3 // 3 else _MEMORY_CYCLES
    # Reading the kernels overlaps with the arithmetic, but not fully.
    each = math.hypot(reading, plan.tiles / _products_per_cycle()) + (0 if kept else _TRANSFORM_CYCLES)
    vectors = plan.tiling.products * plan.tiles * (pieces(layer.channels, LANES) + pieces(layer.filters, LANES))
    transforms = vectors * _VECTOR_CYCLES * (1 + LANES / cpu_info().simd_width)
    return size / FP32.itemsize * each + transforms + _LEAST_GAIN_CYCLES


def _products_per_cycle() -> float:
    return 1.1 * cpu_info().simd_width
