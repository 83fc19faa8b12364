"""What the ranking ops share. A lane is a tensor's run of values along one axis."""

from collections.abc import Mapping

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.ranking import best_positions, ranking_nanoseconds
from tensorpier_server.ops.checks import require_int32_positions, resolve_axis
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, NUMBERS, Input

RANKED_INPUT = Input("x", NUMBERS, "Floats or integers, of rank 1 or more.")
AXIS_SUMMARY = "The axis to rank along; a negative one counts from the end."
RANKING_NOTES = (
    "In both directions, the earlier of two equal values ranks first, -0.0 equals 0.0, and NaN ranks last.",
    "Values are compared exactly, in the datatype of x.",
)
TIES_DIFFERENCE = "Ties go to the lower position; the vendor's library leaves their order open."

_CONVERSION_NANOSECONDS = 2
_INT64_MAX = 2**63 - 1


def lane_axis(shape: Shape, axis: int, param: str = "axis") -> int:
    axis = resolve_axis("x", shape, axis, param)
    require_int32_positions("x", shape[axis])
    return axis


def rank_lanes(
    x: Array, axis: int, outputs: Mapping[str, Array], *, descending: bool, by_position: bool = False
) -> None:
    """Fills "indices", "values" or both with each lane's first by rank, as many as they hold along the axis."""
    shape = next(iter(outputs.values())).shape
    if 0 in shape:
        return
    length, k = x.shape[axis], shape[axis]
    lanes = np.ascontiguousarray(x.swapaxes(axis, -1)).reshape(-1, length)
    views = {name: output.swapaxes(axis, -1) for name, output in outputs.items()}
    in_place = all(view.flags.c_contiguous for view in views.values())
    rows = {
        name: view.reshape(-1, k) if in_place else np.empty((len(lanes), k), view.dtype) for name, view in views.items()
    }

    def rank(first: int, last: int) -> None:
        chosen = _best_positions_of_any_type(lanes[first:last], k, descending)
        if by_position:
            chosen.sort()
        if "indices" in rows:
            rows["indices"][first:last] = chosen
        if "values" in rows:
            chosen += np.arange(first * length, last * length, length)[:, np.newaxis]
            # The default mode would write to a buffer first.
            lanes.take(chosen, out=rows["values"][first:last], mode="clip")

    each = ranking_nanoseconds(length, k) + (0 if x.dtype == FP32 else _CONVERSION_NANOSECONDS * length)
    spread(len(lanes), each, rank)
    if not in_place:
        for name, view in views.items():
            view[...] = rows[name].reshape(view.shape)


def _best_positions_of_any_type(lanes: Array, k: int, descending: bool) -> Array:
    narrow = lanes.astype(FP32, copy=False)
    if np.can_cast(lanes.dtype, FP32):
        return best_positions(narrow, k, descending=descending)
    # Rounding can make values equal, but never swaps them. So only a tie up to the cut leaves a lane in doubt.
    chosen = best_positions(narrow, min(k + 1, lanes.shape[1]), descending=descending)
    ranked = np.take_along_axis(narrow, chosen, 1)
    tied = np.flatnonzero((ranked[:, 1:] == ranked[:, :-1]).any(axis=1))
    rounded = tied[(narrow[tied].astype(lanes.dtype) != lanes[tied]).any(axis=1)]
    if len(rounded):
        chosen[rounded, :k] = _best_wide_positions(lanes[rounded], k, descending)
    return chosen[:, :k]


def _best_wide_positions(lanes: Array, k: int, descending: bool) -> Array:
    places = _wide_places(lanes, descending)
    if k > lanes.shape[1] // 2:
        return places.argsort(kind="stable")[:, :k]
    chosen = np.flatnonzero(_lowest(places, k)).reshape(-1, k)
    positions: Array = chosen % lanes.shape[1]
    return np.take_along_axis(positions, places.take(chosen).argsort(kind="stable"), 1)


def _wide_places(lanes: Array, descending: bool) -> Array:
    """New integers that rise with the rank of values which float32 cannot tell apart."""
    if lanes.dtype.kind != "f":
        return ~lanes if descending else lanes.copy()
    places: Array = np.abs(lanes).view(np.int64)
    places *= np.where((lanes > 0) == descending, -1, 1)
    places[np.isnan(lanes)] = _INT64_MAX
    return places


def _lowest(places: Array, k: int) -> Array:
    """A mask of exactly k in each row."""
    cut = np.partition(places, k - 1)[:, [k - 1]]
    chosen: Array = places <= cut
    if np.count_nonzero(chosen) > len(places) * k:
        tied = places == cut
        chosen ^= tied
        room = k - np.count_nonzero(chosen, axis=1, keepdims=True)
        chosen |= tied & (np.cumsum(tied, axis=1, dtype=np.int32) <= room)
    return chosen
