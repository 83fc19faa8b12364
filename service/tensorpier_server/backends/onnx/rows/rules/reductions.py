"""Ops that combine the elements along some axes: reductions, rankings and normalizations."""

from collections.abc import Iterable

from tensorpier_server.backends.onnx.rows.alignment import broadcast, require_same_rows
from tensorpier_server.backends.onnx.rows.rules.elementwise import unary
from tensorpier_server.backends.onnx.rows.sizes import LEAK, ONE, Size, product
from tensorpier_server.backends.onnx.rows.step import Rule, Step, each
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Mixes, Unproved

_REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare
"""


def _reduced(source: Value, axes: Iterable[int], *, keep: bool) -> Value:
    gone = {source.axis(axis) for axis in axes}
    source.forbid_batch_on(gone, "reduces over")
    if keep:
        return source.resized(dict.fromkeys(gone, ONE))
    return source.with_shape(size for axis, size in enumerate(source.shape) if axis not in gone)


def _reduced_axes(step: Step, rank: int) -> Iterable[int]:
    return step.listed_ints("axes", 1) or range(0 if step.attribute("noop_with_empty_axes") else rank)


def _reduce(step: Step) -> Value:
    source = step.tensor(0)
    return _reduced(source, _reduced_axes(step, source.rank), keep=step.attribute("keepdims", 1))


def _reduce_product(step: Step) -> Value:
    if step.has_items(0) and len(step.shape(0)) == 1 and _reduced_axes(step, 1):
        return Value((ONE,) if step.attribute("keepdims", 1) else (), items=(product(step.sizes(0)),))
    return _reduce(step)


def _arg_extreme(step: Step) -> Value:
    return _reduced(step.tensor(0), [step.attribute("axis", 0)], keep=step.attribute("keepdims", 1))


def _top_k(step: Step) -> list[Value]:
    source = step.tensor(0)
    axis = source.axis(step.attribute("axis", -1))
    source.forbid_batch_on([axis], "ranks along")
    (count,) = step.sizes(1) if step.has(1) else [Size(step.attribute("k"))]
    if count.rows:
        raise Unproved(LEAK)
    return [source.resized({axis: count})] * 2


def _cumulative(step: Step) -> Value:
    step.tensor(0).forbid_batch_on(step.listed_ints("axis", 1), "accumulates along")
    return unary(step)


def _normalized_over(step: Step, axes: Iterable[int]) -> Value:
    step.tensor(0).forbid_batch_on(axes, "normalizes over")
    return unary(step)


def _softmax(step: Step) -> Value:
    if step.attribute("opset", step.opset) >= 13:
        return _normalized_over(step, [step.attribute("axis", -1)])
    # Older versions flatten all axes from `axis` on into one.
    source, default = step.tensor(0), -1 if step.op == "QLinearSoftmax" else 1
    return _normalized_over(step, range(source.axis(step.attribute("axis", default)), source.rank))


def _lp_normalization(step: Step) -> Value:
    return _normalized_over(step, [step.attribute("axis", -1)])


def _mean_variance_normalization(step: Step) -> Value:
    if step.opset < 9:
        raise Unproved("is not known to keep rows apart")
    return _normalized_over(step, step.attribute("axes", [0, 2, 3]) or range(step.tensor(0).rank))


def _layer_normalization(step: Step) -> list[Value]:
    source = step.tensor(0)
    axes = range(source.axis(step.attribute("axis", -1)), source.rank)
    result = _normalized_over(step, axes)
    # The scale and bias may reach past `axis`, but must not vary along the batch.
    broadcast(step.symbols, source, *(step.shared(index) for index in (1, 2) if step.has(index)))
    statistics = source.resized(dict.fromkeys(axes, ONE))
    return [result, statistics, statistics]


def _skip_normalization(step: Step) -> list[Value | None]:
    source, skip = step.tensor(0), step.tensor(1)
    result = _normalized_over(step, [-1])
    # The kernel broadcasts `skip` only along the first of three axes.
    if skip.batched or source.batch_axis == source.rank - 2:
        require_same_rows(source, skip)
    broadcast(step.symbols, source, skip)
    # The CPU kernel leaves the two outputs for statistics unwritten.
    return [result, None, None, result]


def _per_sample_normalization(step: Step) -> Value:
    step.tensor(0).require_batch_first()
    return unary(step)


def _batch_normalization(step: Step) -> Value:
    training = step.attribute("training_mode") or any(step.output_names[1:])
    if training and step.tensor(0).batch_axis == 0:
        raise Mixes("takes its statistics from the whole batch")
    return _per_sample_normalization(step)


def _dynamic_quantization(step: Step) -> list[Value]:
    if step.tensor(0).batched:
        raise Mixes("takes its scale from the whole batch")
    if step.op != "DynamicQuantizeLinear":
        raise Unproved("is not known to keep rows apart")
    return [unary(step), Value(()), Value(())]


RULES: dict[str, Rule] = {
    **each(_REDUCTIONS, _reduce),
    **each("ArgMax ArgMin", _arg_extreme),
    **each("Softmax LogSoftmax Hardmax", _softmax),
    **each("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_normalization),
    **each("InstanceNormalization GroupNormalization LRN", _per_sample_normalization),
    "BatchNormalization": _batch_normalization,
    "CumSum": _cumulative,
    "DynamicQuantizeLinear": _dynamic_quantization,
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "ReduceProd": _reduce_product,
    "TopK": _top_k,
}
MICROSOFT_RULES: dict[str, Rule] = {
    **each("DynamicQuantizeLSTM DynamicQuantizeMatMul", _dynamic_quantization),
    **each("SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_normalization),
    "QLinearSoftmax": _softmax,
}
