"""Ops that compute each element from the elements at the same place."""

import numpy as np
from onnx import TensorProto

from tensorpier_server.backends.onnx.rows.alignment import broadcast
from tensorpier_server.backends.onnx.rows.rules.arithmetic import ARITHMETIC, within_int32
from tensorpier_server.backends.onnx.rows.sizes import ONE, ZERO
from tensorpier_server.backends.onnx.rows.step import Rule, Step, each
from tensorpier_server.backends.onnx.rows.values import Value, small_dims
from tensorpier_server.backends.verdicts import Unproved

_UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
"""
_BROADCASTING = """
    And BitShift BitwiseAnd BitwiseOr BitwiseXor Greater GreaterOrEqual Less LessOrEqual Max Mean Min Or Pow PRelu
    StringConcat Sum Xor
"""


def unary(step: Step) -> Value:
    source = step.tensor(0)
    return source.with_shape(source.shape)


def _biased(step: Step) -> Value:
    if step.has(1) and step.tensor(0).batch_axis == step.tensor(0).rank - 1:
        raise Unproved("has a bias that varies along the batch axis")
    return unary(step)


def _quantized_broadcasting(*operands: int) -> Rule:
    """The inputs between the `operands` are their scales and zero points, which are scalars."""
    return lambda step: broadcast(step.symbols, *map(step.tensor, operands))


def _identity(step: Step) -> Value:
    return step.carried(0)


def _broadcasting(step: Step) -> Value:
    return broadcast(step.symbols, *step.tensors())


def _arithmetic(step: Step) -> Value:
    inputs = range(step.input_count)
    # A condition with items says nothing about the type of what it chooses between.
    integers = any(step.has_items(index) for index in inputs[-2:])
    if integers and all(step.is_small(index) for index in inputs):
        shape = broadcast(step.symbols, *(Value(step.shape(index)) for index in inputs)).shape
        if small_dims(shape) is not None:
            operands = np.broadcast(*(step.array(index) for index in inputs))
            results = (ARITHMETIC[step.op](step.symbols, *items) for items in operands)
            return Value(shape, items=tuple(within_int32(step.symbols, result) for result in results))
    return _broadcasting(step)


def _cast(step: Step) -> Value:
    target = step.attribute("to")
    if not step.has_items(0) or target not in (TensorProto.INT64, TensorProto.INT32):
        return unary(step)
    if target == TensorProto.INT64:
        return step.carried(0)
    return Value(step.shape(0), items=tuple(within_int32(step.symbols, item) for item in step.sizes(0)))


def _cast_like(step: Step) -> Value:
    step.shape(1)
    return unary(step)


def _dropout(step: Step) -> list[Value]:
    if step.has(2) and step.shared(2).items != (ZERO,):
        raise Unproved("may be in training mode")
    return [unary(step)] * 2


def _quantization(step: Step) -> Value:
    source = step.tensor(0)
    per_axis = any(size != ONE for index in (1, 2) if step.has(index) for size in step.shared(index).shape)
    if source.batched and (
        step.attribute("block_size") or (per_axis and source.axis(step.attribute("axis", 1)) == source.batch_axis)
    ):
        raise Unproved("has scales that vary along the batch axis")
    return unary(step)


def _triangle(step: Step) -> Value:
    source = step.tensor(0)
    if source.batch_axis in (source.axis(-2), source.axis(-1)):
        raise Unproved("masks by position on the batch axis")
    return unary(step)


RULES: dict[str, Rule] = {
    **each(_UNARY, unary),
    **each(_BROADCASTING, _broadcasting),
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **each("QuantizeLinear DequantizeLinear", _quantization),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Dropout": _dropout,
    "Identity": _identity,
    "Trilu": _triangle,
}
MICROSOFT_RULES: dict[str, Rule] = {
    **each("Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", unary),
    **each("BiasGelu FastGelu", _biased),
    **each("QLinearAdd QLinearMul", _quantized_broadcasting(0, 3)),
    **each("QuantizeLinear DequantizeLinear", _quantization),
    "QLinearWhere": _quantized_broadcasting(0, 1, 4),
}
