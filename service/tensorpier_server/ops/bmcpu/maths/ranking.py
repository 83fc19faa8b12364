"""Ranking values along an axis. Of equal values the earlier ranks first, and -0.0 equals 0.0."""

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Floats1, Longs1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine

_POSITION_BITS = 0xFFFFFFFF
_MAGNITUDE_BITS = 0x7FFFFFFF
_INFINITY_BITS = 0x7F800000


@routine
def ranking_key(score: Single, position: int) -> int:
    """Ascending keys give descending scores, then ascending positions (below 2**31). NaN comes last."""
    bits = np.float32(score).view(np.int32)
    magnitude = np.int64(bits & _MAGNITUDE_BITS)
    place = magnitude if bits < 0 else -magnitude
    return ((place if magnitude <= _INFINITY_BITS else _MAGNITUDE_BITS) << 32) | position  # type: ignore[return-value]


@routine
def position_of(key: int) -> int:
    return key & _POSITION_BITS


def by_score(scores: Array, limit: int | None = None) -> Array:
    """The int64 positions of the best `limit` of these contiguous float32 scores, highest first."""
    keys = np.empty(len(scores), np.int64)
    _write_keys(scores, keys)
    if limit is not None and limit < len(keys):
        keys.partition(limit)
        keys = keys[:limit]
    keys.sort()
    return keys & _POSITION_BITS


@kernel
def _write_keys(scores: Floats1, keys: Out[Longs1]) -> None:
    for position in range(len(scores)):
        keys[position] = ranking_key(scores[position], position)


def top_positions(x: Array, k: int, axis: int, *, ranked: bool) -> Array:
    """Where the k largest floats along an axis are: largest first if `ranked`, else in order of position.

    `x` is not empty and k is at least 1. NaN ranks as minus infinity does.
    """
    lanes = np.moveaxis(x, axis, -1)
    length = lanes.shape[-1]
    key_type = np.float64 if x.itemsize == 8 else np.float32
    keys = np.negative(lanes, dtype=key_type, order="C").reshape(-1, length)
    keys[np.isnan(keys)] = np.inf

    flat_positions = np.flatnonzero(_smallest(keys, k)).reshape(-1, k)
    if ranked:
        order = np.argsort(keys.take(flat_positions), axis=1, kind="stable")
        flat_positions = np.take_along_axis(flat_positions, order, axis=1)
    positions: Array = (flat_positions % length).reshape(*lanes.shape[:-1], k)
    return np.moveaxis(positions, -1, axis)


def _smallest(keys: Array, k: int) -> Array:
    """A mask of exactly k keys in each row."""
    cut = np.partition(keys, k - 1, axis=1)[:, [k - 1]]
    chosen: Array = keys <= cut
    if np.count_nonzero(chosen) > len(keys) * k:
        tied = keys == cut
        chosen ^= tied
        room = k - np.count_nonzero(chosen, axis=1, keepdims=True)
        chosen |= tied & (np.cumsum(tied, axis=1, dtype=np.int32) <= room)
    return chosen
