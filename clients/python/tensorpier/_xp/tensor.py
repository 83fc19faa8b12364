"""The blocking client's resident tensor, with the array API's operators, indexing and views."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tensorpier._plans import Plan
from tensorpier._resident import Handle, Leased
from tensorpier._retries import Timeout
from tensorpier._xp import indexing, shaping
from tensorpier._xp.elementwise import RULES, compute, typed
from tensorpier._xp.evaluation import Evaluator, Hold
from tensorpier._xp.kernels import cast, counting, reshaped, scattered, select, sliced
from tensorpier._xp.nodes import BOOL, MAX_BACKLOG, ONNX_TYPES, Node, Operand, resident, supported
from tensorpier._xp.reductions import matmul
from tensorpier.protocol.arrays import is_untyped, to_array
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array

if TYPE_CHECKING:
    from tensorpier._xp.namespace import Device, Namespace

Move: TypeAlias = Callable[[Node], Node]
_Operator: TypeAlias = Callable[["ResidentTensor", Any], "ResidentTensor"]

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_BY_UFUNC: dict[np.ufunc, Callable[..., Node]] = {rule.ufunc: partial(compute, name) for name, rule in RULES.items()}
_BY_UFUNC[np.matmul] = matmul
_REPR_SECONDS, _REPR_ELEMENTS, _REPR_EDGE = 5.0, 1000, 3
_RESHAPED = "numpy's reshape may copy or share its elements"
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12


class _Storage:
    """The elements that an array shares with its views. A write replaces the node."""

    __slots__ = ("hold", "is_constant", "is_freed", "node", "sharers")

    def __init__(self, node: Node, is_constant: bool = False) -> None:
        self.node = node
        self.hold: Hold | None = None  # once it has views
        self.is_constant = is_constant  # of a computation, which would not see a new node
        self.is_freed = False  # its views then have only their own elements
        self.sharers: WeakValueDictionary[int, ResidentTensor] | None = None


def node_of(evaluator: Evaluator, given: Any, dtype: Any = None) -> Node:
    """Anything that `asarray` takes."""
    if isinstance(given, ResidentTensor):
        node = given._node()
    elif isinstance(given, list | tuple) and _has_tensors(given):
        node = shaping.stack([node_of(evaluator, each, dtype) for each in given])
    else:
        array = (
            np.asarray(given, dtype)
            if is_untyped(given) or isinstance(given, complex)
            else to_array("the array", given)
        )
        return evaluator.snapshot(array.astype(supported(array.dtype if dtype is None else dtype), copy=False))
    supported(node.dtype)
    return node if dtype is None else cast(node, supported(dtype))


def operand_of(evaluator: Evaluator, given: Any) -> Operand:
    """A Python number stays one, as it takes its type from the other operand."""
    return given if type(given) in (bool, int, float) else node_of(evaluator, given)


def _require_values(node: Node) -> None:
    if node.failure is not None:
        cause, reason = node.failure
        raise cause.error(f"this array could not be computed before its input was freed or given to a call: {reason}")


def _has_tensors(given: list[Any] | tuple[Any, ...]) -> bool:
    kinds = {*map(type, given)}
    nested = (each for each in given if isinstance(each, list | tuple)) if kinds & {list, tuple} else ()
    return ResidentTensor in kinds or any(map(_has_tensors, nested))


def _is_integer(given: Any) -> bool:
    """Whether numpy would index by it as by a number, which gives a view, and not as by an array."""
    if isinstance(given, ResidentTensor):
        return given._is_scalar and given.dtype.kind in "iu"
    return isinstance(given, int | np.integer) and not isinstance(given, bool)


def _is_operand(given: Any) -> bool:
    return isinstance(given, ResidentTensor | int | float | complex | list | tuple) or hasattr(given, "__array__")


def _operator(ufunc: np.ufunc, is_reflected: bool = False) -> _Operator:
    def method(self: "ResidentTensor", other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return self._apply(ufunc, other, self) if is_reflected else self._apply(ufunc, self, other)

    return method


def _operators(ufunc: np.ufunc) -> tuple[_Operator, _Operator, _Operator]:
    """The plain, the reflected and the in-place one."""

    def in_place(self: "ResidentTensor", other: Any) -> "ResidentTensor":
        if self._is_scalar:
            return self._apply(ufunc, self, other)
        result = _BY_UFUNC[ufunc](node_of(self._evaluator, self), operand_of(self._evaluator, other))
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"{ufunc.__name__} gives {result.dtype}, which cannot be written to an array of {self.dtype}"
            )
        if result.shape != self.shape:
            raise ValueError(f"{ufunc.__name__} gives the shape {result.shape}, which does not fit {self.shape}")
        self._write(cast(result, self.dtype))
        return self

    return _operator(ufunc), _operator(ufunc, is_reflected=True), in_place


class ResidentTensor(Handle):
    """A tensor on the server, which `infer` and `run_op` take in place of an array. It is an array of `Client.xp`.

    It has an `id`, a `shape` and a `dtype`. It is freed by `free`, at the end of a `with`, or when it is collected.
    An operator's result is computed when its values or its `id` are first needed.
    """

    _moves: tuple[Move, ...] = ()  # from the storage's elements to a view's
    _is_read_only = _is_reshaped = _is_read_once = False

    def __init__(self, xp: "Namespace", node: Node, may_be_scalar: bool = False) -> None:
        """`may_be_scalar` is for a call that gives a scalar in numpy, where the result has no dimensions."""
        self._xp = xp
        self._is_scalar = may_be_scalar and not node.shape
        self._hold = Hold(node := xp._evaluator.own(node))
        self._storage = _Storage(node)
        self._seen = node  # the storage's node that the held one was made from
        self.shape, self.dtype = node.shape, node.dtype
        if "einops" in sys.modules and "tensorpier._xp.einops_backend" not in sys.modules:
            import tensorpier._xp.einops_backend  # noqa: F401

    @classmethod
    def _of(cls, xp: "Namespace", tensor: Leased, is_read_once: bool) -> Self:
        made = cls(xp, resident(tensor))
        if is_read_once:  # its one reader cannot be run a second time, so its result must be had at once
            made._is_read_once, made._node().backlog = True, MAX_BACKLOG
        return made

    @property
    def id(self) -> str:
        source = self._hold.node.source
        if self._freed and isinstance(source, Leased):
            return source.id
        return self._evaluator.tensor_of(self._node()).id

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> "Device":
        return self._xp.device

    @property
    def T(self) -> "ResidentTensor":
        return self._view(partial(shaping.permute_dims, axes=range(self.ndim)[::-1]))

    @property
    def mT(self) -> "ResidentTensor":
        return self._view(shaping.matrix_transpose)

    def numpy(self, *, timeout: Timeout = ...) -> Array:
        """Fetch its values."""
        node = self._hold.node if self._freed and isinstance(self._hold.node.source, Leased) else self._node()
        return self._evaluator.fetch(node, timeout)

    def free(self, *, timeout: Timeout = ...) -> None:
        """Give its memory back, once the arrays that were made from it are computed. It may be gone already."""
        node = self._hold.node
        if isinstance(tensor := node.source, Leased):
            if not self._freed:
                self._leave_views(node)
                self._evaluator.release(node, timeout)
            self._evaluator.client._follow(tensor._free(timeout))
        else:
            self._hold = Hold(Node(np.empty(0), self.shape, self.dtype))
        if self._storage.sharers is not None:
            self._storage.sharers.pop(id(self), None)
        self._freed, self._seen, self._storage = True, self._hold.node, _Storage(self._hold.node)

    def to_device(self, device: "Device", /, *, stream: None = None) -> Self:
        self._xp._require_device(device)
        if stream is not None:
            raise ValueError("pier.xp has no streams")
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __repr__(self) -> str:
        heading = super().__repr__()
        if self._freed or self._is_read_once or self.dtype not in ONNX_TYPES:
            return heading
        try:
            values = self._summary()
        except (OdlaError, ValueError) as error:
            return f"{heading[:-1]}, not readable: {error}>"
        return f"{heading[:-1]}{chr(10) if chr(10) in values else ' '}{values}>"

    def __array_namespace__(self, /, *, api_version: str | None = None) -> "Namespace":
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"pier.xp follows the array API {API_VERSIONS[-1]}, and not {api_version!r}")
        return self._xp

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "ResidentTensor":
        """How numpy hands over `array + tensor`."""
        if method != "__call__" or options or ufunc not in _BY_UFUNC:
            self.__array__()
        return self._apply(ufunc, *inputs)

    def __dlpack__(self, /, *, copy: bool | None = None, dl_device: Any = None, **options: Any) -> Any:
        if copy is False or dl_device not in (None, (_DLPACK_CPU, 0)):
            raise BufferError("a resident tensor's values are on the server, and can only be copied to the CPU")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_EXTENSION, 0

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"the truth of an array of shape {self.shape} is ambiguous; use xp.any or xp.all")
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"only an array of integers can be an index, and this one is of {self.dtype}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self._scalar(), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["ResidentTensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(self._xp.any(self == value))

    def __getitem__(self, key: Any) -> "ResidentTensor":
        index = self._index(key)
        if indexing.is_basic(index):
            move = partial(indexing.basic, index=index)
        else:
            move = partial(indexing.advanced, self._evaluator, index=index)
        entries = key if isinstance(key, tuple) else (key,)
        integers = sum(map(_is_integer, entries))
        slices = sum(each is None or each is Ellipsis or isinstance(each, slice) for each in entries)
        if integers + slices == len(entries) and (slices or integers < self.ndim):
            return self._view(move)
        return ResidentTensor(self._xp, move(self._operand()), may_be_scalar=not slices)

    def __setitem__(self, key: Any, value: Any) -> None:
        evaluator, node, index = self._evaluator, self._operand(), self._index(key)
        given = node_of(evaluator, value, self.dtype) if is_untyped(value) else node_of(evaluator, value)
        given, mask = typed(given, self.dtype), index[0] if len(index) == 1 else None
        if isinstance(mask, Node) and mask.dtype == BOOL and mask.shape == self.shape[: mask.ndim] and not given.ndim:
            return self._write(select(reshaped(mask, mask.shape + (1,) * (self.ndim - mask.ndim)), given, node))
        positions = reshaped(counting(self.size), self.shape)
        if indexing.is_basic(index):
            chosen = indexing.basic(positions, index)
        else:
            chosen = indexing.advanced(evaluator, positions, index)
        while given.ndim > chosen.ndim and given.shape[0] == 1:
            given = reshaped(given, given.shape[1:])
        given = shaping.broadcast_to(given, chosen.shape)
        return self._write(given if chosen is positions else scattered(node, chosen, given))

    def __abs__(self) -> "ResidentTensor":
        return self._apply(np.absolute, self)

    def __neg__(self) -> "ResidentTensor":
        return self._apply(np.negative, self)

    def __pos__(self) -> "ResidentTensor":
        return self._apply(np.positive, self)

    def __invert__(self) -> "ResidentTensor":
        return self._apply(np.invert, self)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    __hash__ = object.__hash__

    @property
    def _evaluator(self) -> Evaluator:
        return self._xp._evaluator

    def _read(self, timeout: Timeout) -> Plan[Array]:
        values: Array = yield partial(self.numpy, timeout=timeout)
        return values

    def _anchor(self) -> object:
        return self._hold

    def _become_constant(self, is_changed: bool) -> None:
        self._storage.is_constant = True
        if is_changed:  # a run may come at any time, so nothing that reads it can wait
            self._node().backlog = MAX_BACKLOG

    def _node(self) -> Node:
        if self._freed:
            raise Cause.NOT_FOUND.error(
                f"this resident tensor, {ElementType.of(self.dtype).name} {self.shape}, was freed"
            )
        if self._seen is not (stored := self._storage.node):
            if self._is_reshaped:
                raise ValueError(f"this array was reshaped from one that has changed since, and {_RESHAPED}")
            _require_values(stored)
            self._hold, self._seen = Hold(self._evaluator.own(self._moved(stored)) if self._moves else stored), stored
        _require_values(node := self._hold.node)
        return node

    def _operand(self) -> Node:
        return node_of(self._evaluator, self)

    def _moved(self, node: Node) -> Node:
        for move in self._moves:
            node = move(node)
        return node

    def _apply(self, ufunc: np.ufunc, *operands: Any) -> "ResidentTensor":
        evaluator = self._evaluator
        return ResidentTensor(
            self._xp, _BY_UFUNC[ufunc](*[operand_of(evaluator, each) for each in operands]), may_be_scalar=True
        )

    def _view(self, move: Move, is_read_only: bool = False, is_reshaped: bool = False) -> "ResidentTensor":
        view = ResidentTensor(self._xp, move(self._operand()))
        storage = self._detached_if_alone()
        if storage.sharers is None:
            storage.sharers, storage.hold = WeakValueDictionary({id(self): self}), Hold(storage.node, is_array=False)
        storage.sharers[id(view)] = view
        view._storage, view._seen, view._moves = storage, storage.node, (*self._moves, move)
        view._is_read_only, view._is_reshaped = self._is_read_only or is_read_only, self._is_reshaped or is_reshaped
        return view

    def _detached_if_alone(self) -> _Storage:
        """A view that has outlived its sharers needs nothing of theirs. So `x = x[1:]` in a loop does not pile up."""
        if self._moves and len(self._storage.sharers or ()) == 1:
            self._seen = self._node()
            self._storage, self._moves, self._is_reshaped = _Storage(self._seen, self._storage.is_constant), (), False
        return self._storage

    def _leave_views(self, freed: Node) -> None:
        """A view catches up with writes only when it is used, which would be too late."""
        if (storage := self._storage).node is freed and storage.sharers is not None:
            for view in [*storage.sharers.values()]:
                if not view._is_reshaped and view._seen is not freed:
                    view._node()
            storage.is_freed = True

    def _write(self, node: Node) -> None:
        storage = self._detached_if_alone()
        if self._is_read_only:
            raise ValueError("a broadcast array is read-only")
        if self._is_reshaped:
            raise ValueError(f"a reshaped array cannot be written beside its source, as {_RESHAPED}; pass copy=True")
        if storage.is_constant:
            raise ValueError("a computation's constant cannot be written; make the tensor an argument")
        if self._moves:
            if storage.is_freed:
                raise ValueError("views of a freed tensor cannot be written beside each other; write to a copy")
            positions = self._moved(reshaped(counting(storage.node.size), storage.node.shape))
            node = scattered(storage.node, positions, node)
        storage.node = self._evaluator.own(node)
        hold = Hold(storage.node)
        if storage.sharers is not None:
            storage.hold = Hold(storage.node, is_array=False)
        if not self._moves:
            self._hold, self._seen, self._is_read_once = hold, storage.node, False

    def _index(self, key: Any) -> indexing.Index:
        def entry(given: Any) -> Any:
            if given is None or given is Ellipsis:
                return given
            if isinstance(given, slice):
                bounds = given.start, given.stop, given.step
                return slice(*(None if each is None else operator.index(each) for each in bounds))
            if _is_integer(given) and not isinstance(given, ResidentTensor):
                return int(given)
            if isinstance(given, float | str):
                raise IndexError(f"an index must be an integer, a slice, None, ... or an array, but is {given!r}")
            return node_of(self._evaluator, given)

        return tuple(map(entry, key if isinstance(key, tuple) else (key,)))

    def _scalar(self) -> Any:
        if self.shape:
            raise TypeError(f"only an array without dimensions is a Python number, and this one has {self.shape}")
        return self.numpy().item()

    def _summary(self) -> str:
        """Of a large array, only the corners that numpy would print are fetched."""
        node, is_large = self._node(), self.size > _REPR_ELEMENTS
        for axis, size in enumerate(self.shape):
            if is_large and size > 2 * _REPR_EDGE + 1:
                ends = range(_REPR_EDGE + 1), range(size - _REPR_EDGE, size)
                node = shaping.concat([sliced(node, {axis: end}) for end in ends], axis=axis)
        values = self._evaluator.fetch(node, _REPR_SECONDS)
        return np.array2string(
            values, separator=", ", threshold=0 if is_large else _REPR_ELEMENTS, edgeitems=_REPR_EDGE
        )
