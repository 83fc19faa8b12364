"""Follows `arange(batch)`, the one kind of tensor whose elements differ between a batch and a lone run.

Exporters use it to index a tensor by row, as in `mask[arange(batch)[:, None], columns]`, and each row then reads only
itself. It may be moved about on its way to such an index. Any other use ends the proof.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnx import TensorProto

from tensorpier_server.backends.onnx.rows.alignment import broadcast
from tensorpier_server.backends.onnx.rows.sizes import BATCH, ONE, Size, Symbols
from tensorpier_server.backends.onnx.rows.step import Rule, Step
from tensorpier_server.backends.onnx.rows.values import Numbering, Value
from tensorpier_server.backends.verdicts import Unproved

_AS_A_VALUE = "uses a row's position in the batch as a value"
_OTHER_ROWS = "has indices that may reach other rows"
_COPYING = ("Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def copies_elements(step: Step) -> bool:
    """Whether each element of the node's output is an element of its first input, from the same row."""
    return step.op in _COPYING or (step.op == "Cast" and step.attribute("to") == TensorProto.INT64)


def rule_for(step: Step, inputs: Sequence[Value | None], plain_rule: Rule) -> Rule:
    """The rule for a node of which some input is numbered. `plain_rule` is the op's usual one, which gives shapes."""
    values = [value for value in inputs if value is not None]
    numbered = [index for index, value in enumerate(values) if value.numbering]
    if step.op in ("Shape", "Size"):
        return plain_rule
    if copies_elements(step) and numbered == [0] and _has_stride(values[0]):
        return lambda step: replace(_single(plain_rule(step)), numbering=values[0].numbering)
    if step.op == "Max":
        # The dynamo exporter broadcasts indices by reading the shape of their maximum.
        return lambda step: replace(_single(plain_rule(step)), numbering=Numbering(stride=None))
    if step.op in _RULES and len(numbered) == 1:
        return lambda step: _RULES[step.op](step, values, numbered[0], plain_rule)
    raise Unproved(_AS_A_VALUE)


def _single(result: Value | Sequence[Value | None]) -> Value:
    assert isinstance(result, Value)
    return result


def _has_stride(value: Value) -> bool:
    return value.numbering is not None and value.numbering.stride is not None and value.numbering.column is None


def _stride_of_multiples(value: Value) -> Size:
    """The stride of a tensor whose elements are all exactly `row * stride`."""
    if value.numbering is None or value.numbering.stride is None or not _has_stride(value) or value.bound != ONE:
        raise Unproved(_AS_A_VALUE)
    return value.numbering.stride


def _multiply(step: Step, values: list[Value], at: int, _plain_rule: Rule) -> Value:
    """The TorchScript exporter turns `x[rows, columns]` into `flatten(x)[rows * width + columns]`."""
    factors = step.shared(1 - at).items or ()
    if len(factors) != 1:
        raise Unproved(_AS_A_VALUE)
    numbering = Numbering(_stride_of_multiples(values[at]) * factors[0])
    return replace(broadcast(step.symbols, *step.tensors()), bound=ONE, numbering=numbering)


def _add(step: Step, values: list[Value], at: int, _plain_rule: Rule) -> Value:
    numbering = Numbering(_stride_of_multiples(values[at]))
    return replace(broadcast(step.symbols, *step.tensors()), bound=values[1 - at].bound, numbering=numbering)


def _concat(step: Step, values: list[Value], at: int, plain_rule: Rule) -> Value:
    """The dynamo exporter joins `rows` and `columns` into the index tuples of a GatherND."""
    on_last_axis = values[at].axis(step.attribute("axis")) == values[at].rank - 1
    if not on_last_axis or any(value.shape[-1] != ONE for value in values) or _stride_of_multiples(values[at]) != ONE:
        raise Unproved(_AS_A_VALUE)
    return replace(_single(plain_rule(step)), numbering=Numbering(ONE, column=at))


def _gather(step: Step, values: list[Value], at: int, _plain_rule: Rule) -> Value:
    data, indices = values
    if at != 1 or not data.batched:
        raise Unproved(_AS_A_VALUE)
    step.tensors()
    axis = data.axis(step.attribute("axis", 0))
    stride = indices.numbering.stride if indices.numbering and _has_stride(indices) else None
    # Each row owns `stride` entries of the axis. An offset beyond them would read its neighbour's.
    if stride is None or not _owns(data, axis, stride) or not _at_most(step.symbols, indices.bound, stride):
        raise Unproved(_OTHER_ROWS)
    return indices.with_shape(data.shape[:axis] + indices.shape + data.shape[axis + 1 :])


def _gather_nd(step: Step, values: list[Value], at: int, _plain_rule: Rule) -> Value:
    data, indices = values
    if at != 1 or not data.batched:
        raise Unproved(_AS_A_VALUE)
    step.tensors()
    depth = indices.shape[-1].known
    alone = depth == 1 and (indices.numbering, indices.bound) == (Numbering(ONE), ONE)
    column = 0 if alone else indices.numbering.column if indices.numbering else None
    if depth is None or column is None or step.attribute("batch_dims", 0) or not _owns(data, column, ONE):
        raise Unproved(_OTHER_ROWS)
    return indices.with_shape(indices.shape[:-1] + data.shape[depth:])


def _owns(data: Value, axis: int, entries: Size) -> bool:
    """Whether the axis holds `entries` entries of the first row, then as many of the second, and so on."""
    return data.shape[axis] == BATCH * entries and data.laps == ONE


def _at_most(symbols: Symbols, bound: Size | None, limit: Size) -> bool:
    if bound is None or bound == limit:
        return bound is not None
    return bound.known is not None and bound.known <= limit.factor and symbols.is_positive(limit)


_RULES: dict[str, Callable[[Step, list[Value], int, Rule], Value]] = {
    "Add": _add,
    "Concat": _concat,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Mul": _multiply,
}
