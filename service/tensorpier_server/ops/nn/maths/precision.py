"""Working in FP32 on data of other widths. numpy converts 16-bit floats several times slower than these kernels."""

from collections.abc import Callable, Sequence
from typing import Annotated, TypeAlias

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Floats1, Floats3, Holds, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.nn.maths.tiles import Tile
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.run_context import require_workspace

Halves1: TypeAlias = Annotated[Array, Holds("uint16", 1)]
Halves3: TypeAlias = Annotated[Array, Holds("uint16", 3)]

# ARM's FP16, in which the highest exponent holds ordinary numbers.
ALTERNATIVE_HALF = np.dtype([("alternative_half", np.uint16)])

_IEEE, _ALTERNATIVE, _BRAIN = range(3)
ENCODINGS = {ElementType.FP16.dtype: _IEEE, ALTERNATIVE_HALF: _ALTERNATIVE, ElementType.BF16.dtype: _BRAIN}

# A few blocks of this many floats stay in a core's L2 cache.
_BLOCK = 1 << 16
_CONVERSION_NANOSECONDS = 0.25
_REBIAS = (127 - 15) << 23


def widened(array: Array) -> Array:
    """A contiguous array as FP32: the array itself, if it is that."""
    if array.dtype not in ENCODINGS:
        return array.astype(FP32, copy=False)
    singles = np.empty(array.shape, FP32)
    _widen(array.view(np.uint16).reshape(1, 1, -1), ENCODINGS[array.dtype], 0, 0, 0, singles.reshape(1, 1, -1))
    return singles


def widened_tile(array: Array, tile: Tile) -> Array:
    """A part of a contiguous array of rank 3, as FP32: a view, if it is that. Nothing else is read."""
    part = array[tile]
    if array.dtype not in ENCODINGS:
        return part.astype(FP32, copy=False)
    singles = np.empty(part.shape, FP32)
    _widen(array.view(np.uint16), ENCODINGS[array.dtype], tile[0].start, tile[1].start, tile[2].start, singles)
    return singles


def store(singles: Array, target: Array) -> None:
    """Rounds contiguous FP32 into a target of the same shape, with ties going to even."""
    if target.dtype not in ENCODINGS:
        target[...] = singles
    elif target.flags.c_contiguous:
        _narrow(singles.reshape(-1), ENCODINGS[target.dtype], target.view(np.uint16).reshape(-1))
    else:
        rounded = np.empty(target.shape, target.dtype)
        store(singles, rounded)
        target.view(np.uint16)[...] = rounded.view(np.uint16)


def by_rows(
    task: Callable[..., object], width: int, nanoseconds: float, sources: Sequence[Array], targets: Sequence[Array]
) -> None:
    """Calls `task(first_row, *sources, *targets)` on FP32 blocks of rows of `width`, which cover these arrays.

    They all have one size. `nanoseconds` is what the task takes for each element.
    """
    if not targets[0].size:
        return
    sources, targets = ([array.reshape(-1, width) for array in arrays] for arrays in (sources, targets))
    conversions = sum(array.dtype != FP32 for array in (*sources, *targets))
    require_workspace(conversions * width * FP32.itemsize)
    step = max(_BLOCK // width, 1) if conversions else len(targets[0])

    def work(first: int, last: int) -> None:
        for top in range(first, last, step):
            rows = slice(top, min(top + step, last))
            blocks = [target[rows] for target in targets]
            results = [block if block.dtype == FP32 else np.empty(block.shape, FP32) for block in blocks]
            task(top, *(widened(source[rows]) for source in sources), *results)
            for result, block in zip(results, blocks, strict=True):
                if result is not block:
                    store(result, block)

    spread(len(targets[0]), width * (nanoseconds + conversions * _CONVERSION_NANOSECONDS), work)


@routine
def widen_row(halves: Array, encoding: int, singles: Array) -> None:
    """Fills `singles` from the start of `halves`."""
    if encoding == _BRAIN:
        for i in range(len(singles)):
            singles[i] = _as_float(halves[i] << 16)
    else:
        infinity = np.int32(0x7C00 << 13 if encoding == _IEEE else 1 << 30)
        for i in range(len(singles)):
            singles[i] = _from_half(halves[i], infinity)


@routine
def _from_half(half: np.uint16, infinity: np.int32) -> Single:
    shifted = np.int32(np.int32(np.int16(half)) << 13)
    magnitude = np.int32(shifted & 0x0FFFE000)
    normal = _as_float(magnitude + (2 * _REBIAS if magnitude >= infinity else _REBIAS))
    # A multiplication could rescale both kinds at once, but CPUs take a hundred cycles over a subnormal.
    subnormal = _as_float(magnitude + _REBIAS + (1 << 23)) - np.float32(2**-14)
    return np.copysign(subnormal if magnitude < 1 << 23 else normal, _as_float(shifted))


@routine
def _to_half(value: Single) -> np.uint16:
    magnitude = _as_bits(abs(value) if abs(value) < np.float32(2**16) else np.float32(2**16))
    normal = (magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Beside 0.5, the last place of FP32 is that of a subnormal half, so the addition does the rounding.
    subnormal = _as_bits(abs(value) + np.float32(0.5))
    half = np.uint16(subnormal) if abs(value) < np.float32(2**-14) else np.uint16(normal)
    return np.uint16((half if value == value else np.uint16(0x7E00)) | ((_as_bits(value) >> 16) & 0x8000))


@routine
def _to_brain(value: Single) -> np.uint16:
    bits = _as_bits(value)
    return np.uint16(np.int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 if value == value else 0x7FC0)


@routine
def _as_float(bits: int | np.integer) -> Single:
    return np.int32(bits).view(np.float32)


@routine
def _as_bits(value: Single) -> np.int32:
    return np.float32(value).view(np.int32)


@kernel
def _widen(halves: Halves3, encoding: int, first: int, top: int, left: int, singles: Out[Floats3]) -> None:
    for matrix in range(singles.shape[0]):
        for row in range(singles.shape[1]):
            widen_row(halves[first + matrix, top + row, left:], encoding, singles[matrix, row])


@kernel
def _narrow(singles: Floats1, encoding: int, halves: Out[Halves1]) -> None:
    if encoding == _BRAIN:
        for i in range(len(halves)):
            halves[i] = _to_brain(singles[i])
    else:
        for i in range(len(halves)):
            halves[i] = _to_half(singles[i])
