"""Ops that pick elements by position."""

import numpy as np

from tensorpier_server.backends.onnx.rows.alignment import require_same_rows
from tensorpier_server.backends.onnx.rows.sizes import BATCH, LEAK, ZERO, Size, Symbols
from tensorpier_server.backends.onnx.rows.step import Rule, Step
from tensorpier_server.backends.onnx.rows.values import Value, from_array, small_dims
from tensorpier_server.backends.verdicts import Mixes, Unproved

# How exporters write "to the end" of an axis.
_OPEN_END = 2**31 - 1


def _gather(step: Step) -> Value:
    data, indices = step.carried(0), step.tensor(1)
    axis = data.axis(step.attribute("axis", 0))
    _forbid_picking_rows(data, axis)
    if data.batched and indices.batched:
        raise Mixes("applies each row's indices to every row")
    shape = data.shape[:axis] + indices.shape + data.shape[axis + 1 :]
    constant_indices = indices.items is not None and all(item.known is not None for item in indices.items)
    if step.has_items(0) and constant_indices and small_dims(shape) is not None:
        positions = np.array([item.factor for item in step.sizes(1)], dtype=np.int64)
        return Value(shape, items=tuple(step.array(0).take(positions, axis).ravel().tolist()))
    if data.batch_sized:
        raise Unproved(LEAK)
    return (indices if indices.batched else data).with_shape(shape)


def _gather_quantized(step: Step) -> Value:
    table, indices = step.shared(0), step.tensor(1)
    if step.attribute("gather_axis", 0) or table.rank < 2:
        raise Unproved("is not known to keep rows apart")
    # A byte of the table may hold several elements.
    return indices.with_shape((*indices.shape, *table.shape[1:-1], step.symbols.fresh()))


def _gather_elements(step: Step) -> Value:
    data, indices = step.tensors()
    axis = data.axis(step.attribute("axis", 0))
    _forbid_picking_rows(data, axis)
    # Off the gathered axis, an index reads the data at its own position.
    if indices.batch_axis != axis or data.batched:
        require_same_rows(data, indices)
    return indices.with_shape(indices.shape)


def _gather_nd(step: Step) -> Value:
    data, indices = step.tensors()
    paired = step.attribute("batch_dims", 0)
    depth = indices.shape[-1].known
    if depth is None:
        raise Unproved("has index tuples of unknown length")
    if paired:
        require_same_rows(data, indices)
        if data.shape[:paired] != indices.shape[:paired] or (data.batch_axis or 0) >= paired:
            raise Unproved("takes inputs whose rows do not line up")
    elif data.batched:
        raise Unproved("may pick from other rows")
    return indices.with_shape(indices.shape[:-1] + data.shape[paired + depth :])


def _forbid_picking_rows(data: Value, axis: int) -> None:
    if axis == data.batch_axis:
        raise Mixes("picks rows by their position in the batch")


def _one_hot(step: Step) -> Value:
    indices, depth = step.tensor(0), step.shared(1)
    shape = list(indices.shape)
    axis = range(indices.rank + 1)[step.attribute("axis", -1)]
    shape.insert(axis, depth.items[0] if depth.items else step.symbols.fresh())
    return indices.with_shape(shape)


def _slice(step: Step) -> Value:
    source = step.carried(0)
    starts, ends = step.listed_sizes("starts", 1), step.listed_sizes("ends", 2)
    axes = [source.axis(axis) for axis in step.listed_ints("axes", 3) or range(len(starts))]
    strides = step.listed_ints("steps", 4) or [1] * len(starts)
    if len(set(axes)) != len(axes):
        raise Unproved("names an axis twice")
    cuts = dict(zip(axes, zip(starts, ends, strides, strict=True), strict=True))
    sliced = source.resized({axis: _length(step.symbols, source.shape[axis], *cut) for axis, cut in cuts.items()})
    if step.has_items(0) and all(bound.known is not None for bound in starts + ends):
        ranges = {axis: slice(start.factor, end.factor, stride) for axis, (start, end, stride) in cuts.items()}
        return from_array(step.array(0)[tuple(ranges.get(axis, slice(None)) for axis in range(source.rank))])
    if source.batch_sized:
        raise Unproved(LEAK)
    return sliced


def _length(symbols: Symbols, size: Size, start: Size, end: Size, stride: int) -> Size:
    if (start, stride) == (ZERO, 1) and (end == size or (end.known or 0) >= _OPEN_END):
        return size
    if size.rows:
        constant = start.known is not None and end.known is not None
        # `x[:100]` keeps every row of a batch that its operator knows to be smaller.
        if size == BATCH and constant and (stride != 1 or start.factor > 0 or end.factor <= 1):
            raise Mixes("slices the batch axis")
        raise Unproved("slices the batch axis")
    if size.known is None or start.known is None or end.known is None:
        if (start, stride) == (ZERO, 1) and symbols.is_positive(size) and symbols.is_positive(end):
            return symbols.smaller(size, end)
        return symbols.derived(("slice", stride), size, start, end)
    if stride < 0 and (start.known < -size.known or end.known >= _OPEN_END):
        raise Unproved("steps backwards from outside the axis")  # onnxruntime and Python clamp these differently.
    return Size(len(range(size.known)[start.known : end.known : stride]))


def _selection(step: Step) -> Value:
    """Ops whose result is a list of whatever qualifies, from all rows together."""
    if any(value.batched for value in step.tensors()):
        raise Mixes("collects elements from all rows into one list")
    raise Unproved("has a result of unknown shape")


def _non_zero(step: Step) -> Value:
    source = step.tensor(0)
    if source.batched or not source.rank:
        return _selection(step)
    return Value((Size(source.rank), step.symbols.fresh()))


def _compress(step: Step) -> Value:
    data, condition = step.tensors()
    axis = step.attribute("axis")
    if axis is None or condition.batched or data.axis(axis) == data.batch_axis:
        return _selection(step)
    return data.resized({data.axis(axis): step.symbols.fresh()})


RULES: dict[str, Rule] = {
    "Compress": _compress,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "NonMaxSuppression": _selection,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "Slice": _slice,
    "Unique": _selection,
}
MICROSOFT_RULES: dict[str, Rule] = {"GatherBlockQuantized": _gather_quantized}
