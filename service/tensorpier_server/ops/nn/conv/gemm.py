"""Convolution as [filters, taps] @ [taps, pixels], with vectors along the pixels, so that the weights need no packing.

Implicit GEMM gathers one block of the second matrix at a time. For the direct 1x1 convolution, it is the image itself.
"""

import math
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats1, Floats2, Longs1, Out
from tensorpier_server.ops.kernels.intrinsics import claim, stopped
from tensorpier_server.ops.kernels.kernel import LANES, kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.nn.conv.microkernel import ROWS, WIDE, clear, merge_lanes, multiply_onto_bias, widest_panel
from tensorpier_server.ops.nn.conv.params import Layer
from tensorpier_server.ops.nn.conv.sizes import even_piece, line_start, pieces
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.run_context import current, require_workspace, stop_flag

_View: TypeAlias = tuple[Array, int, int]

_MOST_PIXELS = 4 * ROWS * WIDE


class Blocks(NamedTuple):
    panel: int  # the pixels that the micro-kernel takes at once
    depth: int  # the taps that it does
    pixels: int
    filters: int
    total: int
    nanoseconds: int  # for them all, roughly


@lru_cache(256)
def blocks_for(layer: Layer, threads: int) -> Blocks:
    cpu, panel = cpu_info(), widest_panel()
    taps, plane = layer.channels * layer.kernel_height * layer.kernel_width, layer.out_height * layer.out_width
    # Some rows of weights stay in the first cache, while the gathered block streams past them from the second.
    depth = even_piece(taps, cpu.blocking.l1 // 8 // ROWS // FP32.itemsize, 1)
    pixels = even_piece(plane, min(cpu.blocking.l2 // 3 // depth // FP32.itemsize, _MOST_PIXELS), panel)
    spans = layer.batch * pieces(plane, pixels)
    # Threads that share a span of pixels each gather it, so they do only where there are too few.
    shares = threads // math.gcd(spans, threads) if spans < 2 * threads else 1
    filters = even_piece(layer.filters, pieces(layer.filters, shares) + ROWS - 1, ROWS)
    nanoseconds = spans * pixels * (layer.filters + LANES) * (taps + LANES) // 4 // cpu.simd_width
    return Blocks(panel, depth, pixels, filters, spans * pieces(layer.filters, filters), nanoseconds)


def convolve(layer: Layer, direct: bool, x: Array, w: Array, bias: Array, y: Array, floor: float) -> None:
    """The tensors are flat."""
    threads = current.get().threads
    blocks = blocks_for(layer, threads)
    threads = min(threads, blocks.total)
    floats = LANES + (0 if direct else blocks.depth * blocks.pixels)
    require_workspace(threads * floats * FP32.itemsize)
    workspaces = np.empty((threads, floats), FP32)
    claims, flag = np.zeros(1, np.int64), stop_flag()

    def work(thread: int, _: int) -> None:
        convolve_blocks(layer, blocks, direct, x, w, bias, floor, y, workspaces, thread, claims, flag)

    spread(threads, blocks.nanoseconds / threads, work)


@kernel
def convolve_blocks(
    layer: Layer,
    blocks: Blocks,
    direct: bool,
    x: Floats1,
    w: Floats1,
    bias: Floats1,
    floor: float,
    y: Out[Floats1],
    workspaces: Out[Floats2],
    thread: int,
    claims: Out[Longs1],
    flag: Bytes1,
) -> None:
    """Each thread takes one block after another, until none is left."""
    taps, plane = layer.channels * layer.kernel_height * layer.kernel_width, layer.out_height * layer.out_width
    packed = workspaces[thread, line_start(workspaces[thread]) :]
    while True:
        block = claim(claims, 0)
        if block >= blocks.total:
            return
        span, share = divmod(block, pieces(layer.filters, blocks.filters))
        image, start = divmod(span, pieces(plane, blocks.pixels))
        start *= blocks.pixels
        pixels = min(blocks.pixels, plane - start)
        for tap in range(0, taps, blocks.depth):
            depth = min(blocks.depth, taps - tap)
            if not direct:
                _gather(layer, blocks.panel, x, packed, image, start, pixels, tap, depth)
            first, pace = image * layer.filters * plane + start, pieces(ROWS * blocks.panel, depth)
            lowest = floor if tap + depth == taps else -math.inf
            for row in range(share * blocks.filters, min((share + 1) * blocks.filters, layer.filters), ROWS):
                if stopped(flag):
                    return
                rows, left = min(ROWS, layer.filters - row), (w, row * taps + tap, taps)
                pixel, turn, below, across = 0, 0, ROWS, 0
                while pixel < pixels:
                    columns = blocks.panel if pixels - pixel >= blocks.panel else min(pixels - pixel, LANES)
                    right = (x, (image * taps + tap) * plane + start + pixel, plane)
                    if not direct:
                        right = (packed, _packed_at(blocks.panel, depth, pixel), blocks.panel)
                    out = (y, first + row * plane + pixel, plane)
                    # Each turn fetches a part of the next rows of weights, and of their output.
                    next_left = (w, (row + ROWS + min(turn, ROWS - 1)) * taps + tap, 1)
                    if across >= pixels:
                        below, across = below + 1, 0
                    next_out = (y, first + (row + below) * plane + across, pace)
                    across += ROWS * columns
                    biases = (bias, row, 1)
                    multiply_onto_bias(
                        rows, columns, depth, left, right, out, tap > 0, biases, lowest, next_left, next_out
                    )
                    pixel, turn = pixel + columns, turn + 1


@routine
def _gather(
    layer: Layer, panel: int, x: Array, packed: Array, image: int, start: int, pixels: int, tap: int, depth: int
) -> None:
    """Copies this part of the matrix of windows from the image, a row of the output at a time."""
    window, plane, step = layer.kernel_height * layer.kernel_width, layer.height * layer.width, layer.stride_width
    first_channel, first_place = divmod(tap, window)
    first_row, first_column = divmod(first_place, layer.kernel_width)
    repeats, longer = divmod(depth, window)
    out_row, out_column = divmod(start, layer.out_width)
    pixel = 0
    while pixel < pixels:
        run = min(pixels - pixel, layer.out_width - out_column)
        channel, row, column = image * layer.channels + first_channel, first_row, first_column
        # Each place in the window comes again in the following channels.
        for place in range(min(window, depth)):
            top, left = out_row * layer.stride_height + row - layer.top, out_column * step + column - layer.left
            low, high = max(-left, 0), layer.width - left
            if step > 1:
                low, high = pieces(low, step), pieces(high, step)
            high = min(high, run) if 0 <= top < layer.height else 0
            count, vector = repeats + (place < longer), pixel & -LANES
            while vector < pixel + run:
                source = (x, channel * plane + top * layer.width + left + (vector - pixel) * step, plane)
                target = (packed, _packed_at(panel, depth, vector) + place * panel, window * panel)
                lanes = max(pixel + low - vector, 0), min(pixel + high - vector, LANES)
                _copy_lanes(count, lanes[0], lanes[1], step, vector < pixel, source, target)
                vector += LANES
            column += 1
            if column == layer.kernel_width:
                row, column = row + 1, 0
                if row == layer.kernel_height:
                    channel, row = channel + 1, 0
        pixel, out_row, out_column = pixel + run, out_row + 1, 0


@routine
def _copy_lanes(count: int, low: int, high: int, step: int, adding: bool, source: _View, target: _View) -> None:
    """As `merge_lanes`, but from every `step`th element, and there may be none."""
    if step == 1 and low < high:
        merge_lanes(count, low, high, adding, source, target)
        return
    clear(0 if adding else count, target)
    for row in range(count):
        origin, at = source[1] + row * source[2], target[1] + row * target[2]
        for lane in range(low, high):
            # Unsigned, so that numba does not test for a position from the end.
            target[0][np.uint64(at + lane)] = source[0][np.uint64(origin + lane * step)]


@routine
def _packed_at(panel: int, depth: int, pixel: int) -> int:
    """The block is [panel of pixels][tap][pixel]. A panel's width is a power of two."""
    within = pixel & (panel - 1)
    return (pixel - within) * depth + within
