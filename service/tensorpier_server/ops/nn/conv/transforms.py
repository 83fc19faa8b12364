"""The tile transforms that are compiled. Each works on `LANES` channels at once."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

from tensorpier_server.ops.kernels.kernel import LANES, vector_routine
from tensorpier_server.ops.nn.conv.fourier import Fourier
from tensorpier_server.ops.nn.conv.scheme import Scheme
from tensorpier_server.ops.nn.conv.winograd import Winograd

if TYPE_CHECKING:
    from tensorpier_server.ops.kernels.vector_code import Code, Integer, Vector, View


class SchemeName(IntEnum):
    """Winograd's are named after the side of their output and of their kernel."""

    WINOGRAD_2_3 = 0
    WINOGRAD_4_3 = 1
    WINOGRAD_6_3 = 2
    WINOGRAD_4_5 = 3
    FOURIER_8 = 4
    FOURIER_16 = 5


def _schemes() -> list[Scheme]:
    """The routines below call this, so that a change to any scheme outdates their kernels."""
    # On 6x6 tiles, these points lose fewer digits than the usual 1 and 2.
    small, medium, large = [1.0], [0.625, 1.5], [1.0, 2.0, 0.5]
    return [Winograd(small, 3), Winograd(medium, 3), Winograd(large, 3), Winograd(large, 5), Fourier(8), Fourier(16)]


SCHEMES = dict(zip(SchemeName, _schemes(), strict=True))


@vector_routine
def split_tile(code: Code, name: Integer, tile: View, halfway: View, factors: View) -> None:
    """The tile's pixels are vectors. Each row of `factors` gets one product's."""
    code.keep_apart()
    schemes = _schemes()
    for number in name.cases(range(len(schemes))):
        scheme = schemes[number]
        side = range(scheme.side)
        for row in code.loop(scheme.side):
            for column, vector in enumerate(scheme.split_row([tile.load(row, each * LANES) for each in side])):
                halfway.store(row, column * LANES, vector)
        for group, first, product in scheme.columns(code):
            columns = [[halfway.load(each, (first + offset) * LANES) for each in side] for offset in range(group.width)]
            for offset, vector in enumerate(group.split(columns)):
                factors.store(product + offset, 0, vector)


@vector_routine
def join_tile(
    code: Code,
    name: Integer,
    rows: Integer,
    products: View,
    halfway: View,
    tile: View,
    bias: View,
    filters: Integer,
    floor: Vector,
    alarm: View,
) -> None:
    """Writes `max(floor, result + bias)`. A result that is not finite leaves a NaN in the alarm's vector."""
    code.keep_apart()
    schemes, biases = _schemes(), bias.load(0, 0, filters.at_most(LANES))
    for number in name.cases(range(len(schemes))):
        scheme = schemes[number]
        for group, first, product in scheme.columns(code):
            columns = group.join([products.load(product + offset, 0) for offset in range(group.products)])
            for offset, column in enumerate(columns):
                for each, vector in enumerate(column):
                    halfway.store(each, (first + offset) * LANES, vector)
        for row in code.loop(rows):
            results = scheme.join_row([halfway.load(row, each * LANES) for each in range(scheme.side)])
            alarm.store(0, 0, alarm.load(0, 0) + sum(results[1:], results[0]) * 0)
            for each, result in enumerate(results):
                tile.store(row, each * LANES, (result + biases).at_least(floor))
