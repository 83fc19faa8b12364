"""Ops that lengthen or divide an axis."""

import functools

import numpy as np

from tensorpier_server.backends.onnx.rows.alignment import broadcast, require_same_rows
from tensorpier_server.backends.onnx.rows.sizes import LEAK, ONE, ZERO, Size
from tensorpier_server.backends.onnx.rows.step import Rule, Step
from tensorpier_server.backends.onnx.rows.values import Value, from_array, small_dims
from tensorpier_server.backends.verdicts import Unproved


def _concat(step: Step) -> Value:
    # QLinearConcat has a scale and a zero point for its output, and then for each tensor.
    inputs = range(step.input_count) if step.op == "Concat" else range(2, step.input_count, 3)
    parts = [step.carried(index) for index in inputs]
    axis = parts[0].axis(step.attribute("axis"))
    if len(parts) > 1 and any(part.batch_axis == axis for part in parts):
        raise Unproved("joins tensors along the batch axis")
    require_same_rows(*parts)
    shape = [
        functools.reduce(step.symbols.add, sizes) if index == axis else min(sizes, key=lambda size: len(size.symbols))
        for index, sizes in enumerate(zip(*(part.shape for part in parts), strict=True))
    ]
    if any(map(step.has_items, inputs)) and all(map(step.is_small, inputs)) and small_dims(tuple(shape)) is not None:
        return from_array(np.concatenate([step.array(index) for index in inputs], axis))
    tensors = [step.tensor(index) for index in inputs]
    return tensors[0].with_shape(shape)


def _split(step: Step) -> list[Value]:
    source = step.carried(0)
    axis = source.axis(step.attribute("axis", 0))
    if axis == source.batch_axis:
        raise Unproved("splits the batch axis")
    lengths = step.listed_sizes("split", 1) or _even_lengths(step, source.shape[axis])
    if any(length.rows for length in lengths):
        raise Unproved(LEAK)
    if step.has_items(0) and all(size.known is not None for size in lengths):
        ends = np.cumsum([length.factor for length in lengths])
        return [from_array(part) for part in np.split(step.array(0), ends[:-1], axis)]
    return [step.tensor(0).resized({axis: length}) for length in lengths]


def _even_lengths(step: Step, total: Size) -> tuple[Size, ...]:
    count = len(step.output_names)
    if step.attribute("num_outputs", count) != count:
        raise Unproved("has fewer outputs than parts")
    if total.known is None:
        return tuple(total.over(Size(count)) or step.symbols.fresh() for _ in range(count))
    longest = -(-total.known // count)
    return (Size(longest),) * (count - 1) + (Size(total.known - longest * (count - 1)),)


def _expand(step: Step) -> Value:
    return broadcast(step.symbols, step.tensor(0), Value(step.sizes(1)))


def _tile(step: Step) -> Value:
    source = step.tensor(0)
    pairs = list(zip(source.shape, step.sizes(1), strict=True))
    if any(size.rows and repeats != ONE for size, repeats in pairs):
        raise Unproved("repeats the batch axis")
    # A shared tensor repeated once per row becomes batched, with a whole copy for each row.
    return source.with_shape(size * repeats for size, repeats in pairs)


def _pad(step: Step) -> Value:
    source = step.tensor(0)
    axes = [source.axis(axis) for axis in step.listed_ints("axes", 3)] if step.has(3) else range(source.rank)
    pads = step.listed_sizes("pads", 1)
    if len(set(axes)) != len(axes):
        raise Unproved("names an axis twice")
    sizes = {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before.rows or after.rows:
            raise Unproved(LEAK)
        if axis == source.batch_axis and (before, after) != (ZERO, ZERO):
            raise Unproved("pads the batch axis")
        sizes[axis] = step.symbols.add(source.shape[axis], step.symbols.add(before, after))
    return source.resized(sizes)


RULES: dict[str, Rule] = {"Concat": _concat, "Expand": _expand, "Pad": _pad, "Split": _split, "Tile": _tile}
MICROSOFT_RULES: dict[str, Rule] = {"QLinearConcat": _concat}
