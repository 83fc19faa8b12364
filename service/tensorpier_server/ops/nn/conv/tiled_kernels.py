"""The loops of a convolution by tiles. Vectors run along channels and filters, so any number of tiles fills them.

For each of a scheme's products there is one matrix product, [tiles, channels] @ [channels, filters]:

    factors   [product][chunk of channels][tile][channel]
    kernels   [panel of filters][product][channel][filter]
    products  [product][panel of filters][tile][filter]
"""

from typing import NamedTuple

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats1, Floats2, Longs1, Out
from tensorpier_server.ops.kernels.intrinsics import claim, stopped
from tensorpier_server.ops.kernels.kernel import LANES, kernel, routine
from tensorpier_server.ops.nn.conv.microkernel import ROWS, clear, deinterleave, interleave, multiply
from tensorpier_server.ops.nn.conv.params import Layer
from tensorpier_server.ops.nn.conv.sizes import line_start
from tensorpier_server.ops.nn.conv.transforms import join_tile, split_tile

# A strip is a run of tiles side by side, each pixel a vector of channels. It covers this many pixels at most.
_STRIP_PIXELS = 4 * LANES
# With room for the whole vectors that transposes and transforms write at its end.
STRIP_STRIDE = (_STRIP_PIXELS + LANES + 1) * LANES
TAPS_AT_ONCE = 16 * 16


class Tiling(NamedTuple):
    scheme: int
    side: int
    products: int
    step_height: int  # a tile's outputs
    step_width: int
    down: int  # the tiles of an image
    across: int
    panel: int  # the filters that the micro-kernel takes at once
    depth: int  # the channels that it does
    group: int  # the panels whose products are transformed back together
    blocks: int  # of tiles, each taken through every step by one thread
    factors_stride: int  # from one product to the next
    products_stride: int
    workspace: int  # the floats of one thread


@kernel
def transform_kernels(
    layer: Layer,
    panel: int,
    matrix: Floats2,
    w: Floats1,
    taps: Out[Floats1],
    kernels: Out[Floats1],
    number: int,
    flag: Bytes1,
) -> None:
    """Fills `kernels` with this one panel."""
    products, size = matrix.shape
    channels, at_once = layer.channels, TAPS_AT_ONCE // size
    for start in range(0, channels, at_once):
        if stopped(flag):
            return
        count = min(at_once, channels - start)
        for lane in range(0, panel, LANES):
            # Lanes beyond the last filter repeat it.
            first = min(number * panel + lane, layer.filters - 1)
            source = (w, (first * channels + start) * size, channels * size)
            interleave(layer.filters - first, count * size, source, (taps, lane, panel))
        for product in range(0, products, ROWS):
            left = (matrix, product * size, size)
            for channel in range(count):
                at = (product * channels + start + channel) * panel
                right, out, nothing = (taps, channel * size * panel, panel), (kernels, at, channels * panel), (w, 0, 0)
                multiply(min(ROWS, products - product), panel, size, left, right, out, False, nothing, nothing, nothing)


@kernel
def convolve_tiles(
    layer: Layer,
    tiling: Tiling,
    x: Floats1,
    kernels: Floats1,
    first_panel: int,
    bias: Floats1,
    floor: float,
    y: Out[Floats1],
    workspaces: Out[Floats2],
    thread: int,
    claims: Out[Longs1],
    flag: Bytes1,
) -> bool:
    """Each thread's part of the output, for the panels that `kernels` holds. Returns whether it was all finite.

    `claims` counts each block's groups of panels as they are taken, and then the blocks. A thread that finds no new
    block helps with the others.
    """
    factors = workspaces[thread, line_start(workspaces[thread]) :]
    products = factors[tiling.products * tiling.factors_stride :]
    alarm = products[tiling.products * tiling.products_stride :]
    strip = alarm[LANES:]
    clear(1, (alarm, 0, 0))
    tiles, blocks = layer.batch * tiling.down * tiling.across, tiling.blocks
    panels, helped = len(kernels) // (tiling.products * layer.channels * tiling.panel), 0
    while helped < blocks:
        block = claim(claims, blocks)
        if block >= blocks:
            helped += 1
            block = blocks - helped
        first, last = tiles * block // blocks, tiles * (block + 1) // blocks
        start = claim(claims, block) * tiling.group
        if start < panels:
            _split_block(layer, tiling, x, strip, factors, first, last)
        while start < panels:
            count = min(tiling.group, panels - start)
            for product in range(tiling.products):
                if stopped(flag):
                    return True
                _multiply_product(
                    layer.channels, tiling, factors, kernels, products, product, last - first, start, count
                )
            _join_block(layer, tiling, products, bias, floor, strip, alarm, y, first, last, first_panel + start, count)
            start = claim(claims, block) * tiling.group
    finite = True
    for lane in range(LANES):
        finite &= alarm[lane] == 0
    return finite


@routine
def _split_block(layer: Layer, tiling: Tiling, x: Array, strip: Array, factors: Array, first: int, last: int) -> None:
    side, plane = tiling.side, layer.height * layer.width
    halfway = (strip, side * STRIP_STRIDE, side * LANES)
    for channel in range(0, layer.channels, LANES):
        within = channel % tiling.depth
        chunk = (channel - within) * (last - first) + within
        tile = first
        while tile < last:
            image, top, left, count = _strip_at(tiling, tile, last)
            top, left = top - layer.top, left - layer.left
            pixels = (count - 1) * tiling.step_width + side
            before = max(-left, 0)
            for row in range(side):
                at, inside = row * STRIP_STRIDE, min(pixels, layer.width - left) - before
                if 0 <= top + row < layer.height and inside > 0:
                    start = (image * layer.channels + channel) * plane + (top + row) * layer.width + left + before
                    target = (strip, at + before * LANES, LANES)
                    interleave(layer.channels - channel, inside, (x, start, plane), target)
                else:
                    inside = 0
                clear(before, (strip, at, LANES))
                clear(pixels - before - inside, (strip, at + (before + inside) * LANES, LANES))
            for offset in range(count):
                source = (strip, offset * tiling.step_width * LANES, STRIP_STRIDE)
                target = (factors, chunk + (tile + offset - first) * tiling.depth, tiling.factors_stride)
                split_tile(tiling.scheme, source, halfway, target)
            tile += count


@routine
def _multiply_product(
    channels: int,
    tiling: Tiling,
    factors: Array,
    kernels: Array,
    products: Array,
    product: int,
    tiles: int,
    first_panel: int,
    panels: int,
) -> None:
    """A chunk of the kernels stays in the first cache for all tiles, while the next one is fetched bit by bit."""
    panel, depth, size = tiling.panel, tiling.depth, channels * tiling.panel
    turns = (tiles + ROWS - 1) // ROWS
    factors_pace = (tiles + turns * panels - 1) // (turns * panels)
    next_factors = (product + 1) % tiling.products * tiling.factors_stride
    for number in range(panels):
        matrix = ((first_panel + number) * tiling.products + product) * size
        if number + 1 < panels:
            next_matrix = matrix + tiling.products * size
        elif product + 1 < tiling.products:
            next_matrix = matrix - number * tiling.products * size + size
        else:
            next_matrix = matrix + size
        for channel in range(0, channels, depth):
            steps = min(depth, channels - channel)
            right = (kernels, matrix + channel * panel, panel)
            next_kernels, next_steps = matrix + (channel + depth) * panel, min(depth, channels - channel - depth)
            if next_steps <= 0:
                next_kernels, next_steps = next_matrix, min(depth, channels)
            # Memory yields half as much again to two streams as to one.
            half = next_steps * panel // 2
            pace = (half + turns * steps - 1) // (turns * steps)
            tile = 0
            for turn in range(turns):
                rows = tiles // turns + (turn < tiles % turns)
                left = (factors, product * tiling.factors_stride + channel * tiles + tile * depth, depth)
                out = (products, product * tiling.products_stride + (number * tiles + tile) * panel, panel)
                one, other = (kernels, next_kernels, pace), (kernels, next_kernels + half, pace)
                ahead = (factors, next_factors, factors_pace)
                multiply(rows, panel, steps, left, right, out, channel > 0, ahead, one, other)
                next_factors += steps * factors_pace
                next_kernels += steps * pace
                tile += rows


@routine
def _join_block(
    layer: Layer,
    tiling: Tiling,
    products: Array,
    bias: Array,
    floor: float,
    strip: Array,
    alarm: Array,
    y: Array,
    first: int,
    last: int,
    first_panel: int,
    panels: int,
) -> None:
    panel, plane = tiling.panel, layer.out_height * layer.out_width
    halfway = (strip, tiling.side * STRIP_STRIDE, tiling.side * LANES)
    for channel in range(first_panel * panel, min((first_panel + panels) * panel, layer.filters), LANES):
        column = (channel // panel - first_panel) * (last - first) * panel + channel % panel
        biases, filters = (bias, channel, 0), layer.filters - channel
        tile = first
        while tile < last:
            image, top, left, count = _strip_at(tiling, tile, last)
            rows = min(tiling.step_height, layer.out_height - top)
            for offset in range(count):
                source = (products, column + (tile + offset - first) * panel, tiling.products_stride)
                target = (strip, offset * tiling.step_width * LANES, STRIP_STRIDE)
                join_tile(tiling.scheme, rows, source, halfway, target, biases, filters, floor, (alarm, 0, 0))
            pixels = min(count * tiling.step_width, layer.out_width - left)
            for row in range(rows):
                start = (image * layer.filters + channel) * plane + (top + row) * layer.out_width + left
                deinterleave(filters, pixels, (strip, row * STRIP_STRIDE, LANES), (y, start, plane))
            tile += count


@routine
def _strip_at(tiling: Tiling, tile: int, last: int) -> tuple[int, int, int, int]:
    """The image and the first output pixel of the strip that starts at this tile, and its number of tiles."""
    line, column = divmod(tile, tiling.across)
    image, row = divmod(line, tiling.down)
    count = min(last - tile, tiling.across - column, (_STRIP_PIXELS - tiling.side) // tiling.step_width + 1)
    return image, row * tiling.step_height, column * tiling.step_width, count
