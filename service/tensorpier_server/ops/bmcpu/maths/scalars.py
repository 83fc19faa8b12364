"""Functions of one float32, written without branches or library calls so that loops over them vectorize."""

import numpy as np

from tensorpier_server.ops.kernels.arguments import Single
from tensorpier_server.ops.kernels.kernel import routine

_LOG2_E = np.float32(1.4426950408889634)
# ln 2 in two parts, of which the first times any exponent is exact.
_LN2_HIGH = np.float32(0.693359375)
_LN2_LOW = np.float32(np.log(2) - 0.693359375)
_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))


@routine
def round_away(value: Single) -> Single:
    """The nearest whole number, with halves going away from zero."""
    return np.trunc(value + np.copysign(_BELOW_HALF, value))


@routine
def exp(value: Single) -> Single:
    """Within 2 units in the last place, over the whole range."""
    raised = value if value > np.float32(-104) else np.float32(-104)
    bounded = raised if raised < np.float32(89) else np.float32(89)
    exponent = np.rint(bounded * _LOG2_E)
    rest = bounded - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = np.float32(1 / 720) + rest * np.float32(1 / 5040)
    series = np.float32(1 / 24) + rest * (np.float32(1 / 120) + rest * series)
    series = np.float32(1 / 2) + rest * (np.float32(1 / 6) + rest * series)
    series = np.float32(1) + (rest + rest * rest * series)
    # Two factors reach the exponents that one float32 cannot hold.
    half = np.int32(exponent) >> 1
    result = series * _power_of_two(half) * _power_of_two(np.int32(exponent) - half)
    return result if value == value else value


@routine
def sigmoid(value: Single) -> Single:
    return np.float32(1) / (np.float32(1) + exp(-value))


@routine
def _power_of_two(exponent: np.int32) -> Single:
    return np.int32((exponent + 127) << 23).view(np.float32)
