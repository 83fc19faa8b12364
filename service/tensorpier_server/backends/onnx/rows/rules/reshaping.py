"""Ops that keep every element and change how the axes divide them."""

from collections.abc import Iterable

from tensorpier_server.backends.onnx.rows.sizes import BATCH, LEAK, ONE, ZERO, Size, Symbols, product
from tensorpier_server.backends.onnx.rows.step import Rule, Step
from tensorpier_server.backends.onnx.rows.values import Value, from_array, small_dims
from tensorpier_server.backends.verdicts import Unproved

_INFERRED = Size(-1)


def regroup(source: Value, sizes: Iterable[Size]) -> Value:
    """The same elements in the same order, under a shape with the same number of elements."""
    shape = tuple(sizes)
    old_axis, new_axis = source.batch_axis, Value(shape).batch_axis
    if old_axis is None and new_axis is None:
        if small_dims(shape) is not None and product(shape) == product(source.shape):
            return Value(shape, items=source.items)
        if source.batch_sized:
            raise Unproved(LEAK)
        return Value(shape)
    if old_axis is not None and new_axis is not None:
        # In memory the rows come round a fixed number of times; the new axes before the batch must account for that.
        laps = (product(source.shape[:old_axis]) * source.laps).over(product(shape[:new_axis]))
        if laps and shape[new_axis].over(BATCH * laps):
            return Value(shape, laps)
    raise Unproved("may not keep each row in one place on the batch axis")


def _reshape(step: Step) -> Value:
    source = step.carried(0)
    zero_copies = not step.attribute("allowzero")
    target = [source.shape[axis] if size == ZERO and zero_copies else size for axis, size in enumerate(step.sizes(1))]
    if exact := _exact_shape(step.symbols, source, target):
        return regroup(source, exact)
    # A computed size is not what it says if it turns out to be 0, which copies a dimension, or -1.
    open_axes = [
        axis
        for axis, size in enumerate(target)
        if (size.symbols or size.factor < 0) and source.shape[axis : axis + 1] != (size,)
    ]
    # onnxruntime's optimizer puts -1 in place of a lone computed size, so a request of the wrong size does not fail
    # but changes the shape. That is harmless only where a size is open already.
    flexible = _INFERRED in target or any(step.symbols.known_only_at_run_time(target[axis]) for axis in open_axes)
    if not flexible and product(target) != product(source.shape):
        if not (source.batched or source.batch_sized or any(size.rows for size in target)):
            return Value(tuple(step.symbols.fresh() for _ in target))
        raise Unproved("has a shape that may not match its count of elements")
    if len(open_axes) == 1 and (size := _only_fitting_size(source, target, open_axes[0])):
        target[open_axes[0]] = size
        return regroup(source, target)
    if not zero_copies and _may_infer_beside_zero(source, target):
        raise Unproved("infers a size that may depend on the batch size")
    for axis in open_axes:
        if _may_follow_batch(source, target[axis], axis):
            raise Unproved("has a computed size that may depend on the batch size")
        target[axis] = step.symbols.depending_on(target[axis])
    return regroup(source, target)


def _exact_shape(symbols: Symbols, source: Value, target: list[Size]) -> list[Size] | None:
    """The new shape, if no size in `target` can be 0 and the count of elements fits whatever the symbols stand for."""
    given = [size for size in target if size != _INFERRED]
    if len(target) - len(given) > 1 or not all(map(symbols.is_positive, [*given, *source.shape])):
        return None
    rest = product(source.shape).over(product(given))
    if rest is None or (len(given) == len(target) and rest != ONE):
        return None
    return [rest if size == _INFERRED else size for size in target]


def _only_fitting_size(source: Value, target: list[Size], axis: int) -> Size | None:
    """The size that the count of elements forces on `axis`, for every batch size alike."""
    others = product(target[:axis] + target[axis + 1 :])
    fitting = product(source.shape).over(others)
    if fitting is None:
        return None
    if target[axis] == _INFERRED:
        return None if others.symbols and fitting.symbols else fitting
    apart_from_batch = not fitting.rows and not _may_follow_batch(source, target[axis], axis)
    return fitting if not others.symbols and (target[axis] == fitting or apart_from_batch) else None


def _may_follow_batch(source: Value, size: Size, axis: int) -> bool:
    return bool(size.rows) or (size != _INFERRED and axis == source.batch_axis)


def _may_infer_beside_zero(source: Value, target: list[Size]) -> bool:
    """Beside a true zero, onnxruntime infers -1 from the nonzero dimensions, and an empty batch axis is not one."""
    batch_axis_may_be_empty = any(size.rows and size.symbols for size in source.shape)
    may_be_zero = any(size.symbols or size == ZERO for size in target)
    return batch_axis_may_be_empty and may_be_zero and not all(size.never_negative for size in target)


def _flatten(step: Step) -> Value:
    source = step.carried(0)
    axis = step.attribute("axis", 1)
    return regroup(source, (product(source.shape[:axis]), product(source.shape[axis:])))


def _squeeze(step: Step) -> Value:
    source = step.carried(0)
    axes = {source.axis(axis) for axis in step.listed_ints("axes", 1)}
    if not axes:
        if any(size.known is None for size in source.shape):
            raise Unproved("drops whichever axes happen to have size 1")
        axes = {axis for axis, size in enumerate(source.shape) if size == ONE}
    if source.batch_axis in axes:
        raise Unproved("drops the batch axis")
    return Value(tuple(size for axis, size in enumerate(source.shape) if axis not in axes), source.laps, source.items)


def _unsqueeze(step: Step) -> Value:
    source = step.carried(0)
    axes = step.listed_ints("axes", 1)
    shape = list(source.shape)
    for axis in sorted(range(source.rank + len(axes))[axis] for axis in axes):
        shape.insert(axis, ONE)
    return Value(tuple(shape), source.laps, source.items)


def _transpose(step: Step) -> Value:
    source = step.carried(0)
    order = step.attribute("perm", range(source.rank)[::-1])
    if sorted(order) != list(range(source.rank)):
        raise Unproved("has no valid permutation")
    if step.has_items(0):
        return from_array(step.array(0).transpose(order))
    return source.with_shape(source.shape[axis] for axis in order)


RULES: dict[str, Rule] = {
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
