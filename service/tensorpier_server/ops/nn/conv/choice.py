"""What `auto` picks. It estimates and does not time, so a first call is quick and each call gives the same bits."""

import math
from functools import lru_cache

from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.ops.kernels.kernel import LANES
from tensorpier_server.ops.nn.conv import tiled
from tensorpier_server.ops.nn.conv.params import Layer
from tensorpier_server.ops.nn.conv.sizes import pieces, rounded_up
from tensorpier_server.ops.nn.conv.transforms import SCHEMES, SchemeName
from tensorpier_server.ops.operands import FP32

# Fitted to timings on an Ice Lake server.
_GATHER_FILTERS = 32  # gathering a tap takes as long as multiplying it with this many filters
_OUTPUT_CYCLES, _WEIGHT_CYCLES = 1, 3  # for each float that the matrix product writes, or reads in short runs
_CACHE_CYCLES, _MEMORY_CYCLES, _TRANSFORM_CYCLES = 1, 1.35, 2.5  # for each float of transformed kernels
_VECTOR_CYCLES = 14  # for each vector of transformed tiles, and again for each register that it takes
_LEAST_GAIN_CYCLES = 300_000  # below this, the matrix product's smaller errors are worth more
_MOST_DIRECT_FILTERS = 48


def suits_direct(layer: Layer) -> bool:
    """With many filters, the image is read so often that gathering it into one run of memory pays."""
    window = layer.kernel_height, layer.kernel_width, layer.stride_height, layer.stride_width
    return window == (1, 1, 1, 1) and layer.filters <= _MOST_DIRECT_FILTERS


def fastest_scheme(layer: Layer) -> SchemeName | None:
    """None if no tiles beat the plain matrix product."""
    for plan, kept in _ranked(layer):
        if tiled.would_keep_kernels(plan) == kept and tiled.has_workspace(layer, plan.scheme, kept):
            return plan.scheme
    return None


@lru_cache(256)
def _ranked(layer: Layer) -> list[tuple[tiled.Plan, bool]]:
    """Those that beat the matrix product, fastest first, with whether their kernels would be kept."""
    if (layer.stride_height, layer.stride_width) != (1, 1):
        return []
    fitting = [name for name, scheme in SCHEMES.items() if scheme.fits(layer.kernel_height, layer.kernel_width)]
    plans = [tiled.plan_for(layer, name, 1) for name in fitting]
    cycles = {(plan, kept): _tiled_cycles(layer, plan, kept) for plan in plans for kept in (True, False)}
    to_beat = _gemm_cycles(layer)
    return sorted((each for each in cycles if cycles[each] < to_beat), key=cycles.__getitem__)


def _gemm_cycles(layer: Layer) -> float:
    pixels = layer.batch * rounded_up(layer.out_height * layer.out_width, LANES)
    taps = layer.channels * layer.kernel_height * layer.kernel_width
    arithmetic = pixels * taps * (layer.filters + _GATHER_FILTERS) / _products_per_cycle()
    return arithmetic + layer.filters * (pixels * _OUTPUT_CYCLES + layer.batch * taps * _WEIGHT_CYCLES)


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
