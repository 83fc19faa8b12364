"""Matrix products in FP32. Operands of other types are widened a tile at a time, never whole."""

from collections.abc import Callable

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.kernels.arguments import Floats2, Floats3, Out
from tensorpier_server.ops.kernels.kernel import routine, summing_kernel
from tensorpier_server.ops.nn.maths.precision import ENCODINGS, Halves3, widen_row, widened_tile
from tensorpier_server.ops.nn.maths.tiles import Tile, even_part, parts, spread_tiles
from tensorpier_server.ops.operands import FP32

# Up to this many rows, reading the other matrix is most of the work, and a copy of it for BLAS would double that.
_FEW_ROWS = 8
_ROWS, _COLUMNS, _DEPTH = 1024, 1024, 1024
# OpenBLAS keeps a product of up to this many multiplications on one thread.
_UNTHREADED = 1 << 18
_FEW_ROWS_SPAN = 1 << 20
_SMALLEST_TILE = 1 << 18
# Four rows of this length stay in the L1 cache.
_STRIP = 1024
# The kernels see FP32 as pairs of halves.
_SINGLE = -1
_READ_DIRECTLY = ENCODINGS | {FP32: _SINGLE}


def product_nanoseconds(rows: int, depth: int, columns: int) -> float:
    return depth * columns * (0.2 + 0.02 * rows) + rows * (depth + columns) * 0.3


def uses_blas_threads(rows: int, depth: int, columns: int) -> bool:
    """Such products go one at a time: several at once would fight over those threads, and take twice as long."""
    return rows > _FEW_ROWS and rows * depth * columns > _UNTHREADED


def product(a: Array, b: Array, tile: Tile, transposed: bool) -> Array:
    """`a @ b[tile]`, or with its transpose. Both have rank 3, and a batch of 1 broadcasts.

    `a` is FP32, and `b` is contiguous.
    """
    if b.dtype not in _READ_DIRECTLY or a.shape[1] > _FEW_ROWS:
        singles = widened_tile(b, tile)
        return np.matmul(a, singles.mT if transposed else singles)  # type: ignore[no-any-return]
    batch, height, width = b[tile].shape
    out = np.zeros((max(len(a), batch), a.shape[1], height if transposed else width), FP32)
    first, top, left = (side.start for side in tile)
    strips = np.empty((4, min(width, _STRIP)), FP32)
    halves = b[first : first + batch].view(np.uint16)
    (_add_dots if transposed else _add_rows)(
        np.ascontiguousarray(a), halves, _READ_DIRECTLY[b.dtype], top, left, strips, out
    )
    return out


def spread_product(a: Array, b: Array, transposed: bool, finish: Callable[[Tile, Array], object]) -> None:
    """Calls `finish(tile, values)` for each tile of `a @ b`, or of `a @ b.mT`. It may change the values.

    Both are contiguous and have rank 3, and a batch of 1 broadcasts.
    """
    depth = a.shape[2]
    shape = (len(b) if len(a) == 1 else len(a), a.shape[1], b.shape[1 if transposed else 2])
    *sides, slab = _tile_sides(shape, depth, transposed)

    def multiply(tile: Tile) -> None:
        batch, rows, columns = tile
        of_a, of_b = (batch if len(each) > 1 else slice(0, 1) for each in (a, b))
        total = None
        for inner in parts(depth, slab) if depth else [slice(0, 0)]:
            b_tile = (of_b, columns, inner) if transposed else (of_b, inner, columns)
            term = product(widened_tile(a, (of_a, rows, inner)), b, b_tile, transposed)
            total = term if total is None else np.add(total, term, out=total)
        assert total is not None
        finish(tile, total)

    matrices, height, width = sides
    each = matrices * product_nanoseconds(height, depth, width)
    spread_tiles(shape, tuple(sides), each, multiply, in_turn=uses_blas_threads(height, slab, width))


def _tile_sides(shape: Shape, depth: int, transposed: bool) -> tuple[int, int, int, int]:
    """The batch, rows, columns and depth of one call. Thin matrices get long tiles, which pay for a call's overhead."""
    batch, rows, columns = shape
    if rows <= _FEW_ROWS:
        # Memory is read fastest in long runs.
        slab = even_part(depth, _FEW_ROWS_SPAN // (16 if transposed else _STRIP))
        width = even_part(columns, _FEW_ROWS_SPAN // max(slab, 4 * rows))
    else:
        slab = even_part(depth, _DEPTH)
        width = even_part(columns, max(_COLUMNS, _SMALLEST_TILE // (slab + min(rows, _ROWS))))
    height = even_part(rows, max(_ROWS, _SMALLEST_TILE // (slab + width)))
    return even_part(batch, _SMALLEST_TILE // (height * slab + slab * width + height * width)), height, width, slab


@summing_kernel
def _add_dots(
    a: Floats3, b: Halves3, encoding: int, top: int, left: int, strips: Out[Floats2], out: Out[Floats3]
) -> None:
    """Adds `a` times the transpose of `b` from (top, left) on."""
    depth, columns = a.shape[2], out.shape[2]
    for matrix in range(len(out)):
        x, halves, y = a[min(matrix, len(a) - 1)], b[min(matrix, len(b) - 1)], out[matrix]
        for column in range(0, columns, 4):
            count = min(4, columns - column)
            for start in range(0, depth, _STRIP):
                length = min(_STRIP, depth - start)
                p, q, r, s = _four_strips(halves, encoding, top + column, count, left + start, length, strips)
                for row in range(len(x)):
                    factors = x[row, start : start + length]
                    of_p = of_q = of_r = of_s = np.float32(0)
                    for i in range(len(factors)):
                        of_p += factors[i] * p[i]
                        of_q += factors[i] * q[i]
                        of_r += factors[i] * r[i]
                        of_s += factors[i] * s[i]
                    dots = (of_p, of_q, of_r, of_s)
                    for i in range(count):
                        y[row, column + i] += dots[i]


@summing_kernel
def _add_rows(
    a: Floats3, b: Halves3, encoding: int, top: int, left: int, strips: Out[Floats2], out: Out[Floats3]
) -> None:
    """Adds `a` times `b` from (top, left) on."""
    depth, columns = a.shape[2], out.shape[2]
    for matrix in range(len(out)):
        x, halves, y = a[min(matrix, len(a) - 1)], b[min(matrix, len(b) - 1)], out[matrix]
        for inner in range(0, depth, 4):
            count = min(4, depth - inner)
            for start in range(0, columns, _STRIP):
                length = min(_STRIP, columns - start)
                p, q, r, s = _four_strips(halves, encoding, top + inner, count, left + start, length, strips)
                for row in range(len(x)):
                    of_p, of_q, of_r, of_s = _four_factors(x[row, inner:])
                    sums = y[row, start : start + length]
                    for i in range(len(sums)):
                        sums[i] += of_p * p[i] + of_q * q[i] + of_r * r[i] + of_s * s[i]


@routine
def _four_strips(
    halves: Array, encoding: int, top: int, count: int, left: int, length: int, strips: Array
) -> tuple[Array, ...]:
    """Parts of `count` rows as FP32, and zeros for the rest."""
    if encoding == _SINGLE and count == 4:
        rows = halves[top : top + 4].view(np.float32)
        return rows[0, left:], rows[1, left:], rows[2, left:], rows[3, left:]
    for row in range(4):
        strip = strips[row, :length]
        if row >= count:
            for i in range(length):
                strip[i] = 0
        elif encoding == _SINGLE:
            singles = halves[top + row].view(np.float32)[left:]
            for i in range(length):
                strip[i] = singles[i]
        else:
            widen_row(halves[top + row, left:], encoding, strip)
    return strips[0], strips[1], strips[2], strips[3]


@routine
def _four_factors(factors: Array) -> tuple[np.float32, ...]:
    zero, count = np.float32(0), len(factors)
    return (
        factors[0],
        factors[1] if count > 1 else zero,
        factors[2] if count > 2 else zero,
        factors[3] if count > 3 else zero,
    )
