"""The matrix product in registers that every algorithm ends in, and the transposes around it.

A few rows of `left`, an element at a time, are multiplied with a panel of `right` that is one or four vectors wide.
Each sum runs over the depth in order, so how a product is cut into blocks does not change its bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.ops.kernels.kernel import LANES, vector_routine

if TYPE_CHECKING:
    from tensorpier_server.ops.kernels.vector_code import Code, Integer, Variable, Vector, View

# The sums fill 24 of AVX-512's 32 registers on a wide panel, and 12 of AVX2's 16 or 24 of NEON's 32 on a narrow one.
ROWS = 6
NARROW = LANES
WIDE = 4 * LANES


def widest_panel() -> int:
    return WIDE if cpu_info().simd_width >= LANES else NARROW


@vector_routine
def multiply(
    code: Code,
    rows: Integer,
    panel: Integer,
    depth: Integer,
    left: View,
    right: View,
    out: View,
    adding: Integer,
    next_left: View,
    next_right: View,
    next_right_too: View,
) -> None:
    """`out = left @ right`, or `+=`. For each step of the depth it prefetches a row of the three last views."""
    code.keep_apart()
    for width in panel.cases((NARROW, WIDE)):
        for count in rows.cases(range(1, ROWS + 1)):
            sums = {(row, column): code.variable() for row in range(count) for column in range(0, width, LANES)}
            for adds in adding.cases((False, True)):
                for place, total in sums.items():
                    total.set(out.load(*place) if adds else code.zero)
                    if not adds:
                        out.prefetch(*place, level=2)
            _accumulate(code, sums, depth, left, right, None, [next_left, next_right, next_right_too])
            for place, total in sums.items():
                out.store(*place, total.get())


@vector_routine
def multiply_onto_bias(
    code: Code,
    rows: Integer,
    columns: Integer,
    depth: Integer,
    left: View,
    right: View,
    out: View,
    adding: Integer,
    bias: View,
    floor: Vector,
    next_left: View,
    next_out: View,
) -> None:
    """`out = max(floor, left @ right + (out if adding else bias))`, for a wide panel or at most a narrow one."""
    code.keep_apart()
    for whole_vectors in (columns // LANES).cases((0, 1, WIDE // LANES)):
        lanes = None if whole_vectors else columns
        for count in rows.cases(range(1, ROWS + 1)):
            places = [(row, vector * LANES) for row in range(count) for vector in range(whole_vectors or 1)]
            sums = {place: code.variable() for place in places}
            for adds in adding.cases((False, True)):
                for (row, column), total in sums.items():
                    total.set(out.load(row, column, lanes) if adds else bias.broadcast(row, 0))
            _accumulate(code, sums, depth, left, right, lanes, [next_left, next_out])
            for place, total in sums.items():
                out.store(*place, total.get().at_least(floor), lanes)


def _accumulate(
    code: Code,
    sums: dict[tuple[int, int], Variable],
    depth: Integer,
    left: View,
    right: View,
    lanes: Integer | None,
    prefetched: Sequence[View],
) -> None:
    rows, columns = (sorted(set(axis)) for axis in zip(*sums, strict=True))

    def add(step: Integer) -> None:
        vectors = [right.load(step, column, lanes) for column in columns]
        for row in rows:
            factor = left.broadcast(row, step)
            for column, vector in zip(columns, vectors, strict=True):
                sums[row, column].set(sums[row, column].get() + factor * vector)
            # Otherwise every row's factor may be loaded first, which pushes sums out of their registers.
            code.finish([sums[row, column].get() for column in columns])

    # A narrow panel takes several steps in each pass, so that the loop's own instructions weigh no more.
    steps = WIDE // LANES // len(columns)
    for number in code.loop(depth // steps):
        for view in prefetched:
            view.prefetch(number * steps, 0, level=2)
        for offset in range(steps):
            add(number * steps + offset)
    if steps > 1:
        for step in code.loop(depth, start=depth // steps * steps):
            add(step)


@vector_routine
def interleave(code: Code, planes: Integer, length: Integer, source: View, target: View) -> None:
    """Column i of up to `LANES` rows becomes the vector in row i. Zero rows follow, up to a multiple of `LANES`."""
    code.keep_apart()
    rows = [(planes - 1).at_most(row) for row in range(LANES)]
    for number in code.loop((length + (LANES - 1)) // LANES):
        start = number * LANES
        lanes = (length - start).at_most(LANES)
        for row in rows:
            source.prefetch(row + LANES, start, level=2)
        for offset, vector in enumerate(_transposed([source.load(row, start, lanes) for row in rows])):
            target.store(start + offset, 0, vector)


@vector_routine
def deinterleave(code: Code, planes: Integer, length: Integer, source: View, target: View) -> None:
    """The reverse of `interleave`. It reads the source up to a multiple of `LANES` rows."""
    code.keep_apart()
    rows = [(planes - 1).at_most(row) for row in range(LANES)]
    for number in code.loop((length + (LANES - 1)) // LANES):
        start = number * LANES
        lanes = (length - start).at_most(LANES)
        vectors = _transposed([source.load(start + offset, 0) for offset in range(LANES)])
        for whole in (lanes // LANES).cases((False, True)):
            # Lanes without a plane go to the last one, and are then overwritten.
            for row, vector in reversed(list(zip(rows, vectors, strict=True))):
                target.store(row, start, vector, None if whole else lanes)
                target.prefetch(row + LANES, start, level=2)


@vector_routine
def clear(code: Code, count: Integer, target: View) -> None:
    for row in code.loop(count):
        target.store(row, 0, code.zero)


@vector_routine
def merge_lanes(
    code: Code, count: Integer, low: Integer, high: Integer, adding: Integer, source: View, target: View
) -> None:
    """Copies lanes `low` to `high` of each row's vector. Its other lanes become zero, unless it is `adding` to them."""
    for adds in adding.cases((False, True)):
        for row in code.loop(count):
            vector = source.load(row, 0, high, skipped=low)
            target.store(row, 0, vector + target.load(row, 0) if adds else vector)
            source.prefetch(row, 4 * LANES, level=2)


def _transposed(vectors: Sequence[Vector]) -> list[Vector]:
    """First within groups of four lanes and then between them, which suits registers of any width."""
    vectors = list(vectors)
    for distance in (2, 1, 4, 8):
        if distance < 4:
            low, shift = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)], 2
        else:
            low, shift = [lane - distance + LANES if lane & distance else lane for lane in range(LANES)], distance
        for first in range(LANES):
            if not first & distance:
                one, other = vectors[first], vectors[first + distance]
                vectors[first] = one.shuffled(other, low)
                vectors[first + distance] = one.shuffled(other, [lane + shift for lane in low])
    return vectors
