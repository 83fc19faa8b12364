"""Convolution by Winograd or FFT tiles: how it is cut up for the caches and the threads."""

from functools import lru_cache, partial

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.ops.kernels.kernel import LANES
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.nn.conv.microkernel import NARROW, ROWS, widest_panel
from tensorpier_server.ops.nn.conv.params import Layer
from tensorpier_server.ops.nn.conv.schemes import SCHEMES, SchemeName
from tensorpier_server.ops.nn.conv.scratch import Benches, aligned_floats, even_piece, pieces, rounded_up
from tensorpier_server.ops.nn.conv.tiled_kernels import (
    STRIP_STRIDE,
    TAPS_AT_ONCE,
    Tiling,
    convolve_block,
    split_block,
    transform_kernels,
)
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.run_context import current, derived, require_workspace, stop_flag, would_keep

_WEIGHTS = 1  # their place among the inputs
_PASSING_BYTES = 16 << 20
TUNE: dict[str, int] = {}


def panel_for(filters: int) -> int:
    """A wide one does a third more in the same time, unless too much of it is empty."""
    wide = widest_panel()
    return wide if 3 * rounded_up(filters, wide) <= 4 * rounded_up(filters, NARROW) else NARROW


def kernels_bytes(layer: Layer, scheme: SchemeName) -> int:
    filters = rounded_up(layer.filters, panel_for(layer.filters))
    return SCHEMES[scheme].products * layer.channels * filters * FP32.itemsize


def would_keep_kernels(layer: Layer, scheme: SchemeName) -> bool:
    size = kernels_bytes(layer, scheme)
    return size <= current.get().run_memory and would_keep(_WEIGHTS, ("conv2d", scheme), size)


@lru_cache(256)
def tiling_for(layer: Layer, name: SchemeName, threads: int) -> Tiling:
    scheme, blocking, panel = SCHEMES[name], cpu_info().blocking, panel_for(layer.filters)
    step_height, step_width = scheme.side - layer.kernel_height + 1, scheme.side - layer.kernel_width + 1
    down, across = pieces(layer.out_height, step_height), pieces(layer.out_width, step_width)
    tiles = layer.batch * down * across
    depth = even_piece(layer.channels, TUNE.get("depth", blocking.l1 // 2 // FP32.itemsize // panel), LANES)
    channels = rounded_up(layer.channels, depth)
    group = TUNE.get("group", 64) // panel
    most = TUNE.get("tiles", 48)
    blocks = pieces(tiles, most)
    if blocks > 1:
        blocks = min(rounded_up(blocks, threads), tiles)
    block = pieces(tiles, blocks)
    # An odd number of cache lines apart, a tile's products fall into different sets of the cache.
    strides = [(block * width // LANES | 1) * LANES for width in (channels, group * panel)]
    sizes = scheme.side, scheme.products, step_height, step_width, down, across
    return Tiling(name.value, *sizes, panel, depth, group, blocks, *strides)


def convolve(layer: Layer, scheme: SchemeName, x: Array, w: Array, bias: Array, y: Array, floor: float) -> bool:
    """Returns whether every result was finite before the bias and the floor. The tensors are flat."""
    threads = current.get().threads
    tiling = tiling_for(layer, scheme, threads)
    tiles, panels = layer.batch * tiling.down * tiling.across, pieces(layer.filters, tiling.panel)
    panel_size = tiling.products * layer.channels * tiling.panel
    kept = would_keep_kernels(layer, scheme)
    at_once = panels if kept else even_piece(panels, max(_PASSING_BYTES // FP32.itemsize // panel_size, threads), 1)
    sizes = (
        tiling.products * tiling.factors_stride,
        tiling.products * tiling.products_stride,
        tiling.side * (STRIP_STRIDE + tiling.side * LANES),
    )
    threads = min(threads, tiling.blocks * panels)
    require_workspace((threads * sum(sizes) + (0 if kept else at_once * panel_size)) * FP32.itemsize)
    benches, flag = Benches(threads, *sizes), stop_flag()
    whole_bias = np.zeros(panels * tiling.panel, FP32)
    whole_bias[: layer.filters] = bias
    alarms = []

    def work(kernels: Array, first_panel: int, parts: int, first_item: int, last_item: int) -> None:
        count, alarm = len(kernels) // panel_size, np.zeros(LANES, FP32)
        with benches.borrowed() as bench:
            factors, products, scratch = bench.arrays
            for block in range(first_item // parts, pieces(last_item, parts)):
                span = tiles * block // tiling.blocks, tiles * (block + 1) // tiling.blocks
                if bench.block != block:
                    split_block(layer, tiling, x, scratch, factors, *span)
                    bench.block = block
                start = count * max(first_item - block * parts, 0) // parts
                stop = count * min(last_item - block * parts, parts) // parts
                operands = factors, kernels[start * panel_size : stop * panel_size], whole_bias, floor
                convolve_block(layer, tiling, *operands, products, scratch, alarm, y, *span, first_panel + start, flag)
        alarms.append(alarm)

    for first_panel in range(0, panels, at_once):
        count = min(at_once, panels - first_panel)
        transform = partial(_transformed, layer, scheme, w, first_panel, count)
        kernels = (
            derived(_WEIGHTS, ("conv2d", scheme), kernels_bytes(layer, scheme), transform) if kept else transform()
        )
        # Threads share a block's panels only where they cannot each have a block.
        parts = count if tiling.blocks < threads else 1
        nanoseconds = (tiles + 4 * ROWS) * count * panel_size / 4 / cpu_info().simd_width
        items = tiling.blocks * parts
        spread(items, nanoseconds / items, partial(work, kernels, first_panel, parts))
    return not np.isnan(alarms).any()


def _transformed(layer: Layer, scheme: SchemeName, w: Array, first_panel: int, count: int) -> Array:
    matrix, panel = _kernel_matrix(scheme, layer.kernel_height, layer.kernel_width), panel_for(layer.filters)
    size = len(matrix) * layer.channels * panel
    kernels = aligned_floats(count * size)

    def work(first: int, last: int) -> None:
        taps = aligned_floats(TAPS_AT_ONCE * panel)
        for number in range(first, last):
            part = kernels[number * size : (number + 1) * size]
            transform_kernels(layer, panel, matrix, w, taps, part, first_panel + number)

    spread(count, size * (0.3 + matrix.shape[1] / 50), work)
    return kernels


@lru_cache(32)
def _kernel_matrix(scheme: SchemeName, height: int, width: int) -> Array:
    return SCHEMES[scheme].kernel_matrix(height, width).astype(FP32, order="C")
