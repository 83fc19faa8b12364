"""Convolution by Winograd or FFT tiles: how it is cut up for the caches and the threads."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.ops.kernels.kernel import LANES
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.nn.conv.microkernel import NARROW, ROWS, WIDE, widest_panel
from tensorpier_server.ops.nn.conv.params import WEIGHTS, Layer
from tensorpier_server.ops.nn.conv.sizes import aligned_floats, even_piece, pieces, rounded_up
from tensorpier_server.ops.nn.conv.tiled_kernels import (
    STRIP_STRIDE,
    TAPS_AT_ONCE,
    Tiling,
    convolve_tiles,
    transform_kernels,
)
from tensorpier_server.ops.nn.conv.transforms import SCHEMES, SchemeName
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.run_context import current, prepacked, require_workspace, stop_flag, would_keep

_PASSING_BYTES = 16 << 20  # of kernels that are not kept, and so are transformed a few panels at a time
# Each block of tiles reads all the kernels. With fewer tiles than these, that takes longer than the arithmetic.
_FEWEST_TILES, _TILES_FROM_CACHE, _TILES_FROM_MEMORY = 4 * ROWS, 9 * ROWS, 17 * ROWS


def panel_for(filters: int) -> int:
    """A wide one does a third more in the same time, unless too much of it is empty."""
    wide = widest_panel()
    return wide if 3 * rounded_up(filters, wide) <= 4 * rounded_up(filters, NARROW) else NARROW


class Plan(NamedTuple):
    scheme: SchemeName
    tiling: Tiling
    tiles: int
    panels: int
    panel_bytes: int  # of transformed kernels
    nanoseconds: float  # for each panel, roughly


def would_keep_kernels(plan: Plan) -> bool:
    size = plan.panels * plan.panel_bytes
    return size <= current.get().run_memory and would_keep(WEIGHTS, (__name__, plan.scheme), size)


@lru_cache(256)
def plan_for(layer: Layer, name: SchemeName, threads: int) -> Plan:
    scheme, blocking, panel = SCHEMES[name], cpu_info().blocking, panel_for(layer.filters)
    step_height, step_width = scheme.side - layer.kernel_height + 1, scheme.side - layer.kernel_width + 1
    down, across = pieces(layer.out_height, step_height), pieces(layer.out_width, step_width)
    tiles = layer.batch * down * across
    depth = even_piece(layer.channels, blocking.l1 // 3 // FP32.itemsize // panel, LANES)
    channels = rounded_up(layer.channels, depth)
    group, panels = WIDE // panel, pieces(layer.filters, panel)
    panel_bytes = scheme.products * layer.channels * panel * FP32.itemsize
    most = blocking.l2 * 3 // 4 // (scheme.products * (channels + WIDE) * FP32.itemsize)
    if most < _FEWEST_TILES or panels * panel_bytes > 2 * blocking.l2:
        # Reading the kernels again for each block would cost more than a block that spills from the second cache.
        most = max(most, _TILES_FROM_CACHE if panels * panel_bytes < blocking.l3 // 2 else _TILES_FROM_MEMORY)
    blocks = pieces(tiles, most)
    if tiles >= _FEWEST_TILES * rounded_up(blocks, threads) and (blocks > 1 or panels < 2 * group * threads):
        blocks = rounded_up(blocks, threads)
    block = pieces(tiles, blocks)
    # An odd number of cache lines apart, a tile's products fall into different sets of the cache.
    strides = (block * channels // LANES | 1) * LANES, (block * WIDE // LANES | 1) * LANES
    sizes = scheme.side, scheme.products, step_height, step_width, down, across
    workspace = scheme.products * sum(strides) + LANES + scheme.side * (STRIP_STRIDE + scheme.side * LANES)
    tiling = Tiling(name.value, *sizes, panel, depth, group, blocks, *strides, workspace)
    nanoseconds = (tiles + _FEWEST_TILES) * panel_bytes / FP32.itemsize / 4 / cpu_info().simd_width
    return Plan(name, tiling, tiles, panels, panel_bytes, nanoseconds)


def _needs(plan: Plan, threads: int, kept: bool) -> tuple[int, int, int]:
    """The threads that it can use, the panels of kernels that it holds at once, and its bytes of workspace."""
    threads = min(threads, plan.tiling.blocks * plan.panels)
    size = threads * (plan.tiling.workspace + LANES) * FP32.itemsize
    if kept:
        return threads, plan.panels, size
    at_once = even_piece(plan.panels, max(_PASSING_BYTES // plan.panel_bytes, threads * plan.tiling.group), 1)
    return threads, at_once, size + at_once * plan.panel_bytes


def has_workspace(layer: Layer, scheme: SchemeName, kept: bool) -> bool:
    context = current.get()
    return _needs(plan_for(layer, scheme, context.threads), context.threads, kept)[2] <= context.run_memory


def convolve(layer: Layer, scheme: SchemeName, x: Array, w: Array, bias: Array, y: Array, floor: float) -> bool:
    """Returns whether every result was finite before the bias and the floor. The tensors are flat."""
    plan = plan_for(layer, scheme, current.get().threads)
    tiling, panels, kept = plan.tiling, plan.panels, would_keep_kernels(plan)
    threads, at_once, size = _needs(plan, current.get().threads, kept)
    require_workspace(size)
    workspaces = np.empty((threads, tiling.workspace + LANES), FP32)
    flag, finite = stop_flag(), []

    def work(kernels: Array, first: int, claims: Array, thread: int, _: int) -> None:
        finite.append(
            convolve_tiles(layer, tiling, x, kernels, first, bias, floor, y, workspaces, thread, claims, flag)
        )

    for first in range(0, panels, at_once):
        build = partial(_transformed, layer, scheme, w, first, min(at_once, panels - first))
        kernels = prepacked(WEIGHTS, (__name__, scheme), panels * plan.panel_bytes, build) if kept else build()
        claims = np.zeros(tiling.blocks + 1, np.int64)
        spread(threads, at_once * plan.nanoseconds / threads, partial(work, kernels, first, claims))
        del kernels
    return all(finite)


def _transformed(layer: Layer, scheme: SchemeName, w: Array, first_panel: int, count: int) -> Array:
    matrix, panel = _kernel_matrix(scheme, layer.kernel_height, layer.kernel_width), panel_for(layer.filters)
    size = len(matrix) * layer.channels * panel
    kernels = aligned_floats(count * size)

    def work(first: int, last: int) -> None:
        taps = aligned_floats(TAPS_AT_ONCE * panel)
        for number in range(first, last):
            part = kernels[number * size : (number + 1) * size]
            transform_kernels(layer, panel, matrix, w, taps, part, first_panel + number, stop_flag())

    spread(count, size * (0.3 + matrix.shape[1] / 50), work)
    return kernels


@lru_cache(32)
def _kernel_matrix(scheme: SchemeName, height: int, width: int) -> Array:
    return SCHEMES[scheme].kernel_matrix(height, width).astype(FP32, order="C")
