"""From any numeric type to any other: take each number apart exactly, and round it once into the new type."""

from collections.abc import Callable
from typing import NamedTuple

from tensorpier.protocol.element_types import ElementType
from tensorpier_server.ops.nn.ascend.formats import FORMATS, SINGLE, FloatFormat, IntegerFormat
from tensorpier_server.ops.nn.ascend.library import Namespace, Tensor, bits_of, signed_type
from tensorpier_server.ops.nn.ascend.modes import RoundMode, SaturationFlags
from tensorpier_server.ops.nn.ascend.rounding import rounds_outward, shift_rounded

# Rounding needs spare bits at the top of the word. An integer that fills it gives up this many at the bottom.
_FOLDED_BITS = 2
# numpy clips at both ends several times faster than at one.
_ANY_EXPONENT = 1 << 11


class _Parts(NamedTuple):
    """Numbers as ±significand * 2**exponent."""

    sign: Tensor
    significand: Tensor
    exponent: Tensor


class Conversion:
    def __init__(
        self,
        xp: Namespace,
        source: ElementType,
        target: ElementType,
        saturation: SaturationFlags,
        mode: RoundMode = RoundMode.RINT,
    ) -> None:
        self._xp = xp
        self._source, self._target = FORMATS[source], FORMATS[target]
        self._saturation = saturation
        self._mode = mode
        self._word = max(32, self._source.width, self._target.width)

    def __call__(self, values: Tensor) -> Tensor:
        """The bits of the results, as signed integers of their width."""
        xp = self._xp
        bits = xp.asarray(bits_of(xp, values), dtype=signed_type(xp, self._word))
        match self._source, self._target:
            case FloatFormat() as source, FloatFormat() as target:
                result = self._float_to_float(bits, source, target)
            case FloatFormat() as source, IntegerFormat() as target:
                result = self._float_to_integer(bits, source, target)
            case IntegerFormat() as source, FloatFormat() as target:
                result = self._integer_to_float(bits, source, target)
            case IntegerFormat() as source, IntegerFormat() as target:
                widens_to_unsigned = target.width > source.width and not target.signed
                saturates = self._saturation.cast or widens_to_unsigned
                result = self._as_integer(*self._sign_and_magnitude(bits, source), target, saturates)
        return xp.asarray(result, dtype=signed_type(xp, self._target.width))

    def tabulated(self, device: object) -> Callable[[Tensor], Tensor]:
        """The same conversion as a look-up, for a source of 8 or 16 bits."""
        xp, half = self._xp, 1 << (self._source.width - 1)
        table = self(xp.asarray(xp.arange(-half, half, device=device), dtype=signed_type(xp, self._source.width)))
        return lambda values: xp.take(table, xp.asarray(bits_of(xp, values), dtype=xp.int64) + half)

    def _float_to_float(self, bits: Tensor, source: FloatFormat, target: FloatFormat) -> Tensor:
        xp, parts, code = self._xp, _float_parts(self._xp, bits, source), bits & source.code_mask
        # A subnormal that stays subnormal needs no search for its leading bit.
        length = source.mantissa_bits + 1 if target.bias <= source.bias else _bit_length(xp, parts.significand)
        saturates = self._saturation.float and target.width < SINGLE.width
        result = self._float_code(parts, length, target, saturates)
        result = xp.where(code > source.largest_code, target.largest_code + (not saturates), result)
        sign_bit, nan = parts.sign << (target.width - 1), _is_nan(code, source)
        if saturates and (target.width > 8 or self._saturation.float8):
            return (result | sign_bit) * ~nan
        return xp.where(nan, target.nan_code, result) | sign_bit

    def _float_to_integer(self, bits: Tensor, source: FloatFormat, target: IntegerFormat) -> Tensor:
        xp, word, code = self._xp, self._word, bits & source.code_mask
        sign, significand, exponent = _float_parts(xp, bits, source)
        whole = shift_rounded(significand, xp.clip(-exponent, 0, word - 2), sign, self._mode)
        magnitude = (whole << xp.clip(exponent, 0, word - 1)) * (exponent < word)
        clamped = code > source.largest_code
        if self._saturation.cast:
            clamped |= exponent >= word - source.mantissa_bits
        return self._as_integer(sign, magnitude, target, self._saturation.cast, clamped) * ~_is_nan(code, source)

    def _integer_to_float(self, bits: Tensor, source: IntegerFormat, target: FloatFormat) -> Tensor:
        xp, kept = self._xp, self._word - _FOLDED_BITS
        sign, magnitude = self._sign_and_magnitude(bits, source)
        exponent = xp.asarray((magnitude >> kept) != 0, dtype=bits.dtype) * _FOLDED_BITS
        # Rounding to odd remembers whether anything was dropped, so it cannot change the rounding that follows.
        significand = shift_rounded(magnitude, exponent, sign, RoundMode.ODD) & ((1 << kept) - 1)
        code = self._float_code(_Parts(sign, significand, exponent), _bit_length(xp, significand), target, True)
        return code | (sign << (target.width - 1))

    def _float_code(self, parts: _Parts, length: Tensor, target: FloatFormat, saturates: bool) -> Tensor:
        """`length` is each significand's, in bits."""
        xp, most, lowest = self._xp, self._word - 2, 1 - target.bias
        sign, significand, exponent = parts
        leading = xp.clip(exponent + (length - 1), lowest, _ANY_EXPONENT)
        dropped = leading - target.mantissa_bits - exponent
        steps = shift_rounded(significand << xp.clip(-dropped, 0, most), xp.clip(dropped, 0, most), sign, self._mode)
        # The leading bit, and a carry out of the mantissa, add themselves to the exponent's field.
        code = ((xp.clip(leading, lowest, target.bias + 2) - lowest) << target.mantissa_bits) + steps
        overflow = target.largest_code - (0 if saturates else rounds_outward(sign, self._mode))
        return xp.clip(code * (significand != 0), None, overflow)

    def _sign_and_magnitude(self, bits: Tensor, source: IntegerFormat) -> tuple[Tensor, Tensor]:
        """The magnitude is unsigned, and may fill its word."""
        if not source.signed:
            return self._xp.zeros_like(bits), bits & self._as_word(source.largest)
        sign = bits >> (source.width - 1)
        return sign, (bits ^ sign) - sign

    def _as_integer(
        self, sign: Tensor, magnitude: Tensor, target: IntegerFormat, saturates: bool, clamped: Tensor = None
    ) -> Tensor:
        """What is `clamped` goes to the end of the range, whatever its magnitude."""
        limit = target.largest - sign if target.signed else self._as_word(target.largest) & ~sign
        if saturates:
            # Flipping the top bits makes the comparison unsigned.
            top = self._as_word(1 << (self._word - 1))
            magnitude = self._xp.minimum(magnitude ^ top, limit ^ top) ^ top
        if clamped is not None:
            magnitude = self._xp.where(clamped, limit, magnitude)
        spare = self._word - target.width
        return (((magnitude ^ sign) - sign) << spare) >> spare

    def _as_word(self, unsigned: int) -> int:
        return unsigned - (unsigned >> (self._word - 1) << self._word)


def _float_parts(xp: Namespace, bits: Tensor, source: FloatFormat) -> _Parts:
    code = bits & source.code_mask
    field = xp.clip(code >> source.mantissa_bits, 1, _ANY_EXPONENT)
    significand = code - ((field - 1) << source.mantissa_bits)
    return _Parts(bits >> (source.width - 1), significand, field - (source.bias + source.mantissa_bits))


def _is_nan(code: Tensor, source: FloatFormat) -> Tensor:
    return code > source.largest_code + source.has_infinity


def _bit_length(xp: Namespace, numbers: Tensor) -> Tensor:
    """Read from each one's exponent as an FP32, which is one too high where that rounded up to a power of two."""
    fields = bits_of(xp, xp.asarray(numbers | 1, dtype=xp.float32)) >> SINGLE.mantissa_bits
    leading = xp.asarray(fields - SINGLE.bias, dtype=numbers.dtype)
    return leading + (numbers >> leading)
