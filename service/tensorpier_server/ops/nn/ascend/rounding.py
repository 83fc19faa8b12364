"""The rounding rules. They work on integers, so no device's own rounding, flushing or saturation has a say.

A `sign` holds -1 for each negative number and 0 for the others, so that it also serves as a mask.
"""

from tensorpier_server.ops.nn.ascend.formats import SINGLE
from tensorpier_server.ops.nn.ascend.library import Namespace, Tensor, bits_of
from tensorpier_server.ops.nn.ascend.modes import Hf32Mode, RoundMode


def shift_rounded(magnitude: Tensor, dropped: Tensor, sign: Tensor, mode: RoundMode) -> Tensor:
    """`magnitude / 2**dropped`, rounded. The words must have room for `magnitude + 2**dropped`."""
    fraction_mask = (1 << dropped) - 1
    match mode:
        case RoundMode.NONE | RoundMode.RINT:
            return (magnitude + ((fraction_mask + ((magnitude >> dropped) & 1)) >> 1)) >> dropped
        case RoundMode.ROUND:
            return (magnitude + ((fraction_mask + 1) >> 1)) >> dropped
        case RoundMode.ODD:
            return (magnitude >> dropped) | ((magnitude & fraction_mask) != 0)
        case _:
            return (magnitude + (fraction_mask & rounds_outward(sign, mode))) >> dropped


def rounds_outward(sign: Tensor, mode: RoundMode) -> Tensor:
    """A mask of the numbers that this mode takes away from zero when they are almost at the next step."""
    match mode:
        case RoundMode.FLOOR:
            return sign
        case RoundMode.CEIL:
            return ~sign
        case RoundMode.TRUNC | RoundMode.ODD:
            return 0
        case _:
            return -1


def to_hf32(xp: Namespace, singles: Tensor, mode: Hf32Mode, mantissa_bits: int) -> Tensor:
    """FP32 values, with their mantissas rounded to fewer bits."""
    bits, dropped = bits_of(xp, singles), SINGLE.mantissa_bits - mantissa_bits
    code = bits & SINGLE.code_mask
    rounding = RoundMode.RINT if mode is Hf32Mode.NEAREST_EVEN else RoundMode.ROUND
    rounded = (shift_rounded(code, dropped, bits >> 31, rounding) << dropped) * (code >= 1 << SINGLE.mantissa_bits)
    return xp.where(code > SINGLE.largest_code, bits, rounded | (bits ^ code)).view(xp.float32)
