"""What a cast must give, worked out in Python's integers, and the numbers that are worth casting."""

import math
from functools import cache

import ml_dtypes
import numpy as np

from tensorpier.protocol.element_types import ElementType

FLOATS = ("FP8E4M3", "FP8E5M2", "FP16", "BF16", "FP32", "FP64")
INTEGERS = tuple(f"{sign}INT{width}" for width in (8, 16, 32, 64) for sign in ("", "U"))
TYPES = FLOATS + INTEGERS


def dtype(name):
    return ElementType[name].dtype


def from_bits(bits, name):
    return np.asarray(bits, f"u{dtype(name).itemsize}").view(dtype(name))


def bits(array):
    return array.view(f"u{array.itemsize}")


def assert_same_bits(got, expected, given=None):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    wrong = bits(got) != bits(expected)
    source = "" if given is None else f"{given.dtype} {given[wrong][:4]} "
    assert not wrong.any(), f"{source}gave {got.dtype} {got[wrong][:4]}, not {expected[wrong][:4]}"


def as_type(values, name):
    """For values that the type holds exactly, so that no rounding of numpy's or ml_dtypes' is relied on."""
    values = np.asarray(values, np.float64)
    with np.errstate(invalid="ignore"):
        array = np.where(np.isnan(values), np.copysign(np.nan, values), values).astype(dtype(name))
        assert np.array_equal(array.astype(np.float64), values, equal_nan=True)
    return array


def as_doubles(array):
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def divided(numerator, denominator, mode):
    below, remainder = divmod(numerator, denominator)
    if remainder == 0:
        return below
    if mode in ("RINT", "ROUND") and 2 * remainder != denominator:
        return below + (2 * remainder > denominator)
    odd, positive = below % 2, numerator > 0
    return below + {"RINT": odd, "ROUND": positive, "FLOOR": 0, "CEIL": 1, "TRUNC": not positive, "ODD": not odd}[mode]


def to_precision(number, mantissa_bits, lowest_exponent, mode):
    """As if the exponent had no upper limit."""
    if number == 0 or not math.isfinite(number):
        return number
    numerator, denominator = number.as_integer_ratio()
    step = max(numerator.bit_length() - denominator.bit_length(), lowest_exponent) - mantissa_bits
    count = divided(numerator << max(-step, 0), denominator << max(step, 0), mode)
    return math.copysign(math.ldexp(count, step) if count.bit_length() + step <= 1024 else 2.0**1023, number)


class Exact:
    def __init__(self, array):
        self.array = array
        self._from_integers = array.dtype.kind in "iu"
        self._doubles = as_doubles(array)
        self._numbers = (array if self._from_integers else self._doubles).ravel().tolist()
        self._whole, self._rounded, self.cast = cache(self._whole), cache(self._rounded), cache(self.cast)

    def cast(self, to, saturate, mode="RINT", keep_nan=False):
        if to in INTEGERS:
            return self._to_integers(np.iinfo(dtype(to)), saturate, mode).astype(dtype(to)).reshape(self.array.shape)
        largest, given, rounded = float(ml_dtypes.finfo(dtype(to)).max), self._doubles, self._rounded(to, mode)
        saturate = self._from_integers or (saturate and to not in ("FP32", "FP64"))
        inward = {"TRUNC": True, "ODD": True, "FLOOR": given > 0, "CEIL": given < 0}.get(mode, False)
        beyond = np.where(saturate | (inward & np.isfinite(given)), largest, np.nan if to == "FP8E4M3" else np.inf)
        result = np.where(abs(rounded) > largest, np.copysign(beyond, given), rounded)
        return as_type(np.where(np.isnan(given) & (saturate and not keep_nan), 0, result), to)

    def _rounded(self, to, mode):
        info = ml_dtypes.finfo(dtype(to))
        mantissa_bits, lowest_exponent = int(info.nmant), int(info.minexp)
        rounded = [to_precision(number, mantissa_bits, lowest_exponent, mode) for number in self._numbers]
        return np.array(rounded, np.float64).reshape(self.array.shape)

    def _whole(self, mode):
        whole = [divided(*number.as_integer_ratio(), mode) if math.isfinite(number) else 0 for number in self._numbers]
        return np.array(whole, object)

    def _to_integers(self, info, saturate, mode):
        widens_to_unsigned = self._from_integers and info.min == 0 and info.bits > 8 * self.array.itemsize
        if saturate or widens_to_unsigned:
            result = np.clip(self._whole(mode), info.min, info.max)
        else:
            result = (self._whole(mode) - info.min) % 2**info.bits + info.min
        result[self._doubles.ravel() == np.inf], result[self._doubles.ravel() == -np.inf] = info.max, info.min
        return result


@cache
def every_value(name):
    return Exact(from_bits(np.arange(256 ** dtype(name).itemsize), name))


@cache
def edges_and_random(name, random_count):
    """Each type's ties, subnormals and ends, with their neighbours in this one, and seeded random bits."""
    width, random = 8 * dtype(name).itemsize, np.random.default_rng(TYPES.index(name))
    if width == 8:
        return every_value(name)
    noise = random.integers(0, 2**width, random_count, f"u{width // 8}")
    if name in INTEGERS:
        marks = [int(mark) % 2**width for mark in _landmarks() if 1 <= abs(mark) <= 2**width]
        centres = np.array([0, *marks], noise.dtype)
        noise[::2] >>= random.integers(0, width, len(noise[::2]), noise.dtype)
    else:
        with np.errstate(all="ignore"):
            moderate = np.ldexp(random.normal(size=random_count), random.integers(-30, 70, random_count))
            centres = bits(
                np.array([0.0, -0.0, np.inf, -np.inf, np.nan, *map(float, _landmarks())]).astype(dtype(name))
            )
            noise = np.concatenate([noise, bits(moderate.astype(dtype(name)))])
    return Exact(from_bits(np.unique(np.concatenate([centres - 1, centres, centres + 1, noise])), name))


def _landmarks():
    marks = [0.5, 1.5, 2.5, 257]
    for power in (7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64):
        marks += [2**power, 2**power - 0.5, 2**power + 0.5, 3 * 2**power]
    for name in FLOATS:
        info = ml_dtypes.finfo(dtype(name))
        steps, top = 2 ** (info.nmant + 1), info.maxexp - 1
        if name != "FP64":
            marks += [float(info.smallest_subnormal) * halves / 2 for halves in (1, 2, 3, 5, steps - 1, steps)]
        # Ties at the bottom and the top of a binade. The last binade's are the overflow boundary.
        for power in {0, 12, 25, 28, 30, 31, 55, 60, 62, 63, min(top, 127)}:
            for halves in (steps + 1, steps + 3, 2 * steps - 3, 2 * steps - 2, 2 * steps - 1):
                marks.append(halves * 2**power // steps if 2**power >= steps else halves * 2**power / steps)
    return marks + [-mark for mark in marks]
