"""Ranking scores. Of equal scores the earlier ranks first, -0.0 equals 0.0, and NaN ranks last."""

import math

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Ints1, Longs1, Longs2, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine

_POSITION_BITS = 0xFFFFFFFF
_MAGNITUDE_BITS = 0x7FFFFFFF
_INFINITY_BITS = 0x7F800000
_NO_KEY = 2**63 - 1
# The compiler's vector loops take this many floats a step.
_STEP = 32
_SORTED_AT_ONCE = 64


@routine
def ranking_key(score: Single, position: int) -> int:
    """Ascending keys give descending scores, then ascending positions (below 2**31). NaN comes last."""
    return (int(_place_of(score)) << 32) | position


@routine
def position_of(key: int) -> int:
    return key & _POSITION_BITS


def by_score(scores: Array, limit: int | None = None) -> Array:
    """The int64 positions of the best `limit` of these contiguous float32 scores, highest first."""
    count = len(scores) if limit is None else min(limit, len(scores))
    return best_positions(scores[np.newaxis], count).ravel() if count else np.empty(0, np.int64)


def best_positions(lanes: Array, k: int, *, descending: bool = True) -> Array:
    """For each row of contiguous float32, the int64 positions of its first k by rank. k is from 1 to its length."""
    sign = np.float32(1 if descending else -1)
    keys = _shortlisted_keys(lanes, k, sign) if _shortlisting_pays(lanes.shape[1], k) else _best_keys(lanes, k, sign)
    keys.sort()
    return keys[:, :k] & _POSITION_BITS


def ranking_nanoseconds(length: int, k: int) -> float:
    """About how long `best_positions` takes for each row."""
    return 60 + length * (0.15 if _shortlisting_pays(length, k) else 3) + k * 15


def _shortlisting_pays(length: int, k: int) -> bool:
    return length >= max(6 * k, _STEP)


def _best_keys(lanes: Array, k: int, sign: Single) -> Array:
    """The keys of each lane's best k, or all its keys where sorting them is as quick."""
    keys = np.empty(lanes.shape, np.int64)
    _write_keys(lanes, sign, keys)
    if k < lanes.shape[1] // 2 and lanes.shape[1] > _SORTED_AT_ONCE:
        keys.partition(k)
        return keys[:, :k]
    return keys


def _shortlisted_keys(lanes: Array, k: int, sign: Single) -> Array:
    """Keys that include each lane's best k, and not many more."""
    length = lanes.shape[1]
    # This balances the work on the columns' maxima against that on the k columns which are then searched. An odd
    # multiple seldom lines up with the rows of an image.
    width = min(_STEP * (math.isqrt(length * k) // _STEP | 1), length)
    keys, counts = np.empty((len(lanes), 2 * k + 8), np.int64), np.empty(len(lanes), np.int64)
    maxima, columns = np.empty(width, np.float32), np.empty(width, np.int32)
    found = np.empty(keys.shape[1] + length // width + 1, np.int32)
    widest, failures = _shortlist(lanes, k, sign, maxima, columns, found, keys, counts)
    if failures:
        failed = counts == 0
        keys[failed, :k] = np.sort(_best_keys(lanes[failed], k, sign))[:, :k]
    return keys[:, :widest]


@kernel
def _write_keys(lanes: Floats2, sign: Single, keys: Out[Longs2]) -> None:
    for row in range(len(lanes)):
        lane, lane_keys = lanes[row], keys[row]
        for position in range(len(lane)):
            lane_keys[position] = ranking_key(sign * lane[position], position)


@kernel
def _shortlist(
    lanes: Floats2,
    k: int,
    sign: Single,
    maxima: Out[Floats1],
    columns: Out[Ints1],
    found: Out[Ints1],
    keys: Out[Longs2],
    counts: Out[Longs1],
) -> tuple[int, int]:
    """Folds each lane into columns. If k of their maxima reach a bar, so do its best k, and only in such columns.

    A lane gets a count of 0 if its best scores crowd into few columns, or if NaN leaves it fewer than k.
    """
    room, widest, failures = keys.shape[1], k, 0
    for row in range(len(lanes)):
        lane, lane_keys = lanes[row], keys[row]
        _fold(lane, sign, maxima)
        bar = _bar_for(maxima, k, columns)
        count = _find_above(lane, sign, bar, maxima, columns, found, room)
        position = 0
        while count < k and position < len(lane):
            if sign * lane[position] == bar:
                found[count] = position
                count += 1
            position += 1
        if not k <= count <= room:
            count, failures = 0, failures + 1
        for slot in range(room):
            lane_keys[slot] = _NO_KEY
        for slot in range(count):
            lane_keys[slot] = ranking_key(sign * lane[np.uint32(found[slot])], found[slot])
        counts[row], widest = count, max(widest, count)
    return widest, failures


@routine
def _fold(lane: Floats1, sign: Single, maxima: Floats1) -> None:
    for column in range(len(maxima)):
        maxima[column] = -np.inf
    for start in range(0, len(lane), len(maxima)):
        scores = lane[start : start + len(maxima)]
        for column in range(len(scores)):
            score, best = sign * scores[column], maxima[column]
            # Without the sum this compiles to a masked store, which is many times slower on AMD processors.
            maxima[column] = (score if score > best else best) + np.float32(0)


@routine
def _bar_for(maxima: Floats1, k: int, places: Ints1) -> Single:
    """A score that k or a few more of the maxima exceed. Where ties leave no such score, the k-th highest."""
    first, last = np.int32(_MAGNITUDE_BITS), np.int32(-_MAGNITUDE_BITS)
    for column in range(len(maxima)):
        place = _place_of(maxima[column])
        places[column], first, last = place, min(first, place), max(last, place)
    too_early, too_late = np.int64(first), np.int64(last) + 1
    while too_late - too_early > 1:
        middle, ahead = np.int32((too_early + too_late) >> 1), np.int32(0)
        for column in range(len(places)):
            ahead = np.int32(ahead + (places[column] < middle))
        if k <= ahead <= k + 2 + k // 8:
            return _score_at(middle)
        too_early, too_late = (np.int64(middle), too_late) if ahead < k else (too_early, np.int64(middle))
    return _score_at(np.int32(too_early))


@routine
def _find_above(
    lane: Floats1, sign: Single, bar: Single, maxima: Floats1, columns: Ints1, found: Ints1, room: int
) -> int:
    """Lists the positions of the scores above the bar, and gives up once they are more than `room`."""
    # Each candidate is written, and kept only if the count moves on: a branch would often be mispredicted.
    column_count = count = 0
    for column in range(len(maxima)):
        columns[np.uint64(column_count)] = column
        column_count += maxima[column] > bar
    for slot in range(column_count):
        position = np.int64(columns[slot])
        while position < len(lane):
            found[np.uint64(count)] = position
            count += sign * lane[np.uint64(position)] > bar
            position += len(maxima)
        if count > room:
            break
    return count


@routine
def _place_of(score: Single) -> np.int32:
    """An integer that falls as the score rises."""
    bits = np.float32(score).view(np.int32)
    magnitude = np.int32(bits & _MAGNITUDE_BITS)
    place = magnitude if bits < 0 else np.int32(-magnitude)
    return place if magnitude <= _INFINITY_BITS else np.int32(_MAGNITUDE_BITS)


@routine
def _score_at(place: np.int32) -> Single:
    magnitude = np.int32(abs(place)).view(np.float32)
    return -magnitude if place > 0 else magnitude
