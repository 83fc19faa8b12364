"""The namespace that `Client.xp` is: it converts each function's arguments to nodes, and its results to tensors."""

import inspect
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import ml_dtypes
import numpy as np

from tensorpier._xp import elementwise, indexing, reductions, searching, shaping
from tensorpier._xp.evaluation import Evaluator
from tensorpier._xp.nodes import HALVES, MAX_DIMENSIONS, ONNX_TYPES, DType, Node, Operand
from tensorpier._xp.tensor import API_VERSIONS, ResidentTensor, node_of, operand_of

if TYPE_CHECKING:
    from tensorpier._client import Client

_LOWERED = {
    elementwise: "clip imag round where",
    indexing: "take take_along_axis",
    reductions: "all any argmax argmin count_nonzero cumulative_prod cumulative_sum diff matmul max mean min prod "
    "std sum tensordot var vecdot",
    searching: "argsort nonzero repeat searchsorted sort unique_all unique_counts unique_inverse unique_values",
    shaping: "arange concat eye full full_like linspace meshgrid ones ones_like roll stack tile tril triu zeros "
    "zeros_like",
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(module, name) for module, names in _LOWERED.items() for name in names.split()},
    "empty": shaping.zeros,
    "empty_like": shaping.zeros_like,
}
_VIEWS = ("broadcast_to", "expand_dims", "flip", "matrix_transpose", "moveaxis", "permute_dims", "real", "squeeze")
_TAKE_A_DEVICE = ("arange", "empty", "eye", "full", "linspace", "ones", "zeros")
_NEVER_SCALAR = ("roll", "tensordot", "tile", "where")
_VALUES: dict[str, Any] = {
    **{dtype.name: dtype for dtype in (*ONNX_TYPES, np.dtype("c8"), np.dtype("c16"))},
    **{"e": math.e, "inf": math.inf, "nan": math.nan, "pi": math.pi, "newaxis": None},
}


class FloatInfo(NamedTuple):
    """The limits of a floating-point type, as `finfo` gives them."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class Device:
    """The server's device, as the array API names it. The server chooses among its own."""

    def __repr__(self) -> str:
        return "<the device of a tensorpier server>"


class Inspection:
    """The array API's account of what a namespace has."""

    def __init__(self, xp: "Namespace") -> None:
        self._xp = xp

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_DIMENSIONS}

    def default_device(self) -> Device:
        return self._xp.device

    def devices(self) -> list[Device]:
        return [self._xp.device]

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        self._xp._require_device(device)
        names = {"real floating": "float64", "complex floating": "complex128", "integral": "int64", "indexing": "int64"}
        return {kind: np.dtype(name) for kind, name in names.items()}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        self._xp._require_device(device)
        standard = (dtype for dtype in ONNX_TYPES if dtype not in HALVES)
        return {dtype.name: dtype for dtype in standard if kind is None or np.isdtype(dtype, kind)}


class Namespace:
    """The Python array API standard, over one client's resident tensors."""

    __array_api_version__ = API_VERSIONS[-1]

    def __init__(self, evaluator: Evaluator) -> None:
        self.__name__ = "tensorpier.xp"
        self.device = Device()
        self._evaluator = evaluator

    def __repr__(self) -> str:
        return f"<tensorpier.xp, array API {self.__array_api_version__}>"

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_VALUES, *_MAKERS})

    def __getattr__(self, name: str) -> Any:
        """Functions are made on first use, which keeps the SDK's import quick."""
        if name in _VALUES:
            return _VALUES[name]
        if name not in _MAKERS:
            raise AttributeError(f"pier.xp has no {name}; docs/arrays.md lists what it has of the array API")
        method = _MAKERS[name](name)
        method.__name__ = method.__qualname__ = name
        setattr(Namespace, name, method)
        return getattr(self, name)

    def __array_namespace_info__(self) -> Inspection:
        return Inspection(self)

    def asarray(
        self, obj: Any, /, *, dtype: Any = None, device: Device | None = None, copy: bool | None = None
    ) -> ResidentTensor:
        """A host array is copied as it is now."""
        self._require_device(device)
        if isinstance(obj, ResidentTensor) and not copy and (dtype is None or obj.dtype == dtype):
            if obj._is_scalar and copy is None:
                return ResidentTensor(self, obj._operand())
            if obj._xp is self or copy is False:
                return obj
            view = obj._view(shaping.real)
            view._xp = self
            return view
        if copy is False:
            raise ValueError("copy=False cannot be met: the values must go to the server, or change their type")
        return ResidentTensor(self, node_of(self._evaluator, obj, dtype))

    def from_dlpack(self, x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> ResidentTensor:
        return self.asarray(x, device=device, copy=copy)

    def astype(self, x: Any, dtype: Any, /, *, copy: bool = True, device: Device | None = None) -> ResidentTensor:
        result = self.asarray(x, dtype=np.dtype(dtype), device=device, copy=copy or None)
        result._is_scalar = isinstance(x, ResidentTensor) and x._is_scalar
        return result

    def reshape(self, x: Any, /, shape: shaping.Sizes, *, copy: bool | None = None) -> ResidentTensor:
        x = self.asarray(x)
        move = partial(shaping.reshape, shape=_frozen(shape))
        return ResidentTensor(self, move(x._operand())) if copy else x._view(move, is_reshaped=copy is None)

    def broadcast_arrays(self, *arrays: Any) -> list[ResidentTensor]:
        tensors = [self.asarray(each) for each in arrays]
        shape = np.broadcast_shapes(*(each.shape for each in tensors))
        return [each if each.shape == shape else self.broadcast_to(each, shape) for each in tensors]

    def unstack(self, x: Any, /, *, axis: int = 0) -> tuple[ResidentTensor, ...]:
        return tuple(self.moveaxis(x, axis, 0))

    def result_type(self, *arrays_and_dtypes: Any) -> DType:
        return np.result_type(*map(_dtype_or_same, arrays_and_dtypes))

    def can_cast(self, from_: Any, to: Any, /) -> bool:
        return np.can_cast(_dtype_or_same(from_), to)

    def isdtype(self, dtype: Any, kind: Any) -> bool:
        if dtype != HALVES[1]:
            return np.isdtype(dtype, kind)
        kinds = kind if isinstance(kind, tuple) else (kind,)
        return any(np.isdtype(HALVES[0], each) if isinstance(each, str) else each == dtype for each in kinds)

    def finfo(self, type: Any, /) -> FloatInfo:
        info = ml_dtypes.finfo(_dtype_or_same(type))  # type: ignore[no-untyped-call]
        return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.tiny), info.dtype)

    def iinfo(self, type: Any, /) -> "np.iinfo[Any]":
        return np.iinfo(_dtype_or_same(type))

    def _require_device(self, device: object) -> None:
        if device is not None and device is not self.device:
            raise ValueError(f"pier.xp has only its own server's device, and not {device!r}")

    def _converted(self, parameter: inspect.Parameter, value: Any) -> Any:
        """A lowering's annotations say which of its parameters are arrays."""
        evaluator, kind = self._evaluator, parameter.annotation
        if value is None and parameter.default is None:
            return None
        if kind == Sequence[Node] or parameter.kind is parameter.VAR_POSITIONAL:
            return [node_of(evaluator, each) for each in value]
        if kind in (Node, Node | None):
            return node_of(evaluator, value)
        if kind in (Operand, Operand | None):
            return operand_of(evaluator, value)
        return value.numpy()[()] if isinstance(value, ResidentTensor) else value

    def _tensors(self, result: Any, may_be_scalar: bool = False) -> Any:
        if isinstance(result, Node):
            return ResidentTensor(self, result, may_be_scalar)
        return getattr(result, "_make", type(result))(map(self._tensors, result))


# By their clients' ids. A client that held its namespace would be in a cycle, and outlive its last use.
_namespaces: WeakValueDictionary[int, Namespace] = WeakValueDictionary()
_making = threading.Lock()


def namespace_of(client: "Client") -> Namespace:
    """The same one for as long as anything has it, or one of its arrays."""
    if (found := _namespaces.get(id(client))) is not None:
        return found
    with _making:
        return _namespaces.setdefault(id(client), Namespace(Evaluator(client)))


def _elementwise(name: str) -> Callable[..., ResidentTensor]:
    def method(xp: Namespace, /, *operands: Any) -> ResidentTensor:
        inputs = [operand_of(xp._evaluator, each) for each in operands]
        return ResidentTensor(xp, elementwise.compute(name, *inputs), may_be_scalar=True)

    return method


def _viewing(name: str) -> Callable[..., ResidentTensor]:
    lowering = getattr(shaping, name)

    def method(xp: Namespace, x: Any, /, *given: Any, **named: Any) -> ResidentTensor:
        given, named = _frozen(given), {key: _frozen(value) for key, value in named.items()}
        return xp.asarray(x)._view(lambda node: lowering(node, *given, **named), is_read_only=name == "broadcast_to")

    return method


def _lowered(name: str) -> Callable[..., Any]:
    signature = inspect.signature(lowering := _FUNCTIONS[name])
    waits, takes_device = "evaluator" in signature.parameters, name.removesuffix("_like") in _TAKE_A_DEVICE

    def method(xp: Namespace, /, *given: Any, **named: Any) -> Any:
        if takes_device:
            xp._require_device(named.pop("device", None))
        try:
            bound = signature.bind(*[xp._evaluator] * waits, *given, **named)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        for key, value in bound.arguments.items():
            bound.arguments[key] = xp._converted(signature.parameters[key], value)
        return xp._tensors(lowering(*bound.args, **bound.kwargs), not takes_device and name not in _NEVER_SCALAR)

    return method


_MAKERS = (
    dict.fromkeys(elementwise.RULES, _elementwise)
    | dict.fromkeys(_VIEWS, _viewing)
    | dict.fromkeys(_FUNCTIONS, _lowered)
)


def _dtype_or_same(given: Any) -> Any:
    return given.dtype if isinstance(given, ResidentTensor) else given


def _frozen(given: Any) -> Any:
    """A view's arguments serve again after each write, by when a list or an array may have changed."""
    if isinstance(given, np.ndarray | ResidentTensor):
        given = (given.numpy() if isinstance(given, ResidentTensor) else given).tolist()
    return tuple(map(_frozen, given)) if isinstance(given, list | tuple) else given
