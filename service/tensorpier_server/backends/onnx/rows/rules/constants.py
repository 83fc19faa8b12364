"""Ops whose results come from the model or from shapes, not from the elements of a request."""

import math

import onnx
from onnx import TensorProto

from tensorpier_server.backends.onnx.rows.sizes import BATCH, ONE, ZERO, Size, product
from tensorpier_server.backends.onnx.rows.step import Rule, Step
from tensorpier_server.backends.onnx.rows.values import MOST_ITEMS, Numbering, Value, small_dims

_FOLLOWED_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL, TensorProto.FLOAT)


def constant_value(tensor: TensorProto | onnx.SparseTensorProto) -> Value:
    shape = tuple(map(Size, tensor.dims))
    if (
        not isinstance(tensor, TensorProto)
        or tensor.data_type not in _FOLLOWED_TYPES
        or tensor.data_location == TensorProto.EXTERNAL
        or small_dims(shape) is None
    ):
        return Value(shape)
    try:
        elements = onnx.numpy_helper.to_array(tensor).ravel().tolist()
    except ValueError:  # The model was read without its large tensors' data.
        return Value(shape)
    if tensor.data_type == TensorProto.FLOAT:
        return Value(shape, reals=tuple(elements))
    bound = Size(max(elements) + 1) if elements and min(elements) >= 0 else None
    return Value(shape, items=tuple(Size(int(element)) for element in elements), bound=bound)


def _constant(step: Step) -> Value:
    (name,) = step.attributes
    content = step.attribute(name)
    if name in ("value", "sparse_value"):
        return constant_value(content)
    shape, elements = ((Size(len(content)),), content) if isinstance(content, list) else ((), [content])
    if len(elements) > MOST_ITEMS or name.startswith("value_string"):
        return Value(shape)
    if name.startswith("value_float"):
        return Value(shape, reals=tuple(elements))
    return Value(shape, items=tuple(map(Size, elements)))


def _constant_of_shape(step: Step) -> Value:
    shape = step.sizes(0)
    fill = constant_value(step.attribute("value")).items if "value" in step.attributes else None
    dims = small_dims(shape)
    return Value(shape, items=fill[:1] * math.prod(dims) if fill and dims is not None else None)


def _shape(step: Step) -> Value:
    sizes = step.shape(0)[step.attribute("start") : step.attribute("end")]
    return Value((Size(len(sizes)),), items=sizes)


def _size(step: Step) -> Value:
    return Value((), items=(product(step.shape(0)),))


def _range(step: Step) -> Value:
    bounds = [item for index in range(3) for item in step.carried(index).items or ()]
    if bounds == [ZERO, BATCH, ONE]:
        return Value((BATCH,), bound=ONE, numbering=Numbering(ONE))
    for index in range(3):
        step.shared(index)
    if len(bounds) != 3:
        return Value((step.symbols.fresh(),))
    start, limit, delta = bounds
    if all(bound.known is not None for bound in bounds):
        numbers = range(start.factor, limit.factor, delta.factor)
        items = tuple(map(Size, numbers)) if len(numbers) <= MOST_ITEMS else None
        return Value((Size(len(numbers)),), items=items, bound=limit if numbers.start >= 0 < numbers.step else None)
    if (start, delta) == (ZERO, ONE) and limit.never_negative:
        return Value((limit,), bound=limit)
    return Value((step.symbols.derived("range", *bounds),))


RULES: dict[str, Rule] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Shape": _shape,
    "Size": _size,
}
