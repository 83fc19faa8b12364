"""Linear interpolation along one axis, with pixel centres at the integers. Every bilinear sample is made of these.

Taps are (low pixel, high pixel, low weight, high weight). For an axis of at least one pixel, the pixels lie on it
whatever the position is, NaN included.
"""

import numpy as np

from tensorpier_server.ops.kernels.arguments import Single
from tensorpier_server.ops.kernels.kernel import routine

# The last position that both a float32 and an int32 can hold.
FARTHEST = np.float32(2**31 - 128)


@routine
def clamped(position: Single, lowest: Single, highest: Single) -> Single:
    """NaN becomes the lowest, so the result is always safe to turn into an integer."""
    raised = position if position > lowest else lowest
    return raised if raised < highest else highest


@routine
def clamped_taps(position: Single, pixels: int) -> tuple[int, int, Single, Single]:
    """Beyond either end, the axis repeats its last pixel."""
    inside = clamped(position, np.float32(0), np.float32(pixels - 1))
    # Past 2**24 pixels, float32 may have rounded the end upward.
    low = min(int(inside), pixels - 1)
    fraction = inside - np.float32(low)
    return low, min(low + 1, pixels - 1), np.float32(1) - fraction, fraction


@routine
def adjacent_taps(position: Single, pixels: int) -> tuple[np.int32, Single, Single]:
    """With zeros beyond either end, and fit to vectorize: a pixel, its weight, and the weight of the pixel after it.

    Both lie on the axis, unless it has only one, and then the second has no weight. `pixels` must fit in an int32.
    """
    zero, one = np.float32(0), np.float32(1)
    low = min(np.int32(clamped(position, zero, FARTHEST)), np.int32(max(pixels - 2, 0)))
    distance = position - np.float32(low)
    high_weight = clamped(min(distance, np.float32(2) - distance), zero, one if pixels > 1 else zero)
    return low, clamped(one - abs(distance), zero, one), high_weight
