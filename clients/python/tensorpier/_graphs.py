"""Records calls on placeholders as the description of a computation."""

import base64
import hashlib
import json
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from tensorpier import _requests
from tensorpier._calls import Call, Dialect
from tensorpier._requests import Version
from tensorpier._resident import Handle
from tensorpier._retries import Timeout
from tensorpier.protocol.arrays import to_array
from tensorpier.protocol.computations import FORMAT
from tensorpier.protocol.documents import ModelMetadata
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.op_call import Params, labelled_inputs, op_call, without_absent
from tensorpier.protocol.tensors import Array, to_raw

Build: TypeAlias = Callable[["Graph"], Mapping[str, "Value"]]


class _OfOneCall(TypedDict, total=False):
    keep: bool | str
    priority: int
    timeout: Timeout


class Blueprint(NamedTuple):
    """A recorded computation, ready to send: its JSON description and its constants."""

    description: bytes
    constants: Mapping[str, Array | Handle]


class Value:
    """A placeholder for a tensor that exists only while its computation runs. It has a `dtype`."""

    def __init__(self, graph: "Graph", name: str, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self._graph = graph
        self._name = name

    def __repr__(self) -> str:
        return f"<Value {self._name!r} {ElementType.of(self.dtype).name}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a placeholder has no values; pass it to the run_op or infer of its graph")

    def __bool__(self) -> NoReturn:
        raise TypeError("a placeholder has no values, so a computation cannot branch on it")


class Graph:
    """What `Client.computation` hands to a function. Its `run_op` and `infer` add steps, and run nothing.

    Arrays and resident tensors that they are given become constants. They ignore `keep`, `priority` and
    `timeout`, so that one function can serve a graph and a client. `name` is what errors call the step.
    """

    def __init__(self, dialect: Dialect, ask: Callable[[Call[Any]], Any]) -> None:
        self._dialect = dialect
        self._ask = ask
        self._arguments: list[dict[str, Any]] = []
        self._steps: list[dict[str, Any]] = []
        self._constants: dict[str, Array | Handle] = {}
        self._by_content: dict[Hashable, Value] = {}  # so that a loop's weights are stored once
        self._dtypes: dict[str, list[np.dtype[Any]]] = {}  # by question, as each costs a round trip

    def argument(self, name: str, dtype: DTypeLike | ElementType, shape: Iterable[int | None] | None = None) -> Value:
        """An input of each run. In `shape`, None or -1 is any size; without one, only the runs check shapes."""
        element = _element(dtype)
        try:
            sizes = None if shape is None else [-1 if size is None else operator.index(size) for size in shape]
        except TypeError:
            raise Cause.BAD_SHAPE.error(f"the shape of argument {name!r} must be a tuple of integers or None") from None
        self._arguments.append({"name": name, "datatype": element.name, "shape": sizes})
        return Value(self, name, element.dtype)

    def constant(self, array: Any) -> Value:
        """A placeholder for an array as it is now, or for a resident tensor."""
        return self._value("a constant", array)

    def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        extras: Params = None,
        name: str | None = None,
        **ignored: Unpack[_OfOneCall],
    ) -> list[Value]:
        with self._step(name, op, ignored) as step:
            call, present = without_absent(op_call(op, params, extras), inputs)
            values = [self._value(*given) for given in labelled_inputs(present)]
            dtypes = [value.dtype for value in values]
            if (question := repr((call, dtypes))) not in self._dtypes:
                asked = _requests.op_dtypes(self._dialect, op, dtypes, call.struct, call.params)
                self._dtypes[question] = self._ask(asked)
            results = [self._result(step, position, dtype) for position, dtype in enumerate(self._dtypes[question])]
            step |= {"op": call.op, "params": call.params}
            if call.struct is not None:
                step["param_struct"] = base64.b64encode(call.struct).decode()
            step |= {"inputs": [value._name for value in values], "outputs": [value._name for value in results]}
        return results

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        name: str | None = None,
        **ignored: Unpack[_OfOneCall],
    ) -> dict[str, Value]:
        """Only the outputs that something uses are computed."""
        _requests.require_name(model)
        with self._step(name, model, ignored) as step:
            _requests.needs_metadata(inputs)
            metadata: ModelMetadata = self._ask(self._dialect.model_metadata(model, _requests.version_text(version)))
            takes = {spec["name"]: ElementType.named(spec["datatype"]) for spec in metadata["inputs"]}
            gives = {spec["name"]: ElementType.named(spec["datatype"]).dtype for spec in metadata["outputs"]}
            wanted = [outputs] if isinstance(outputs, str) else list(outputs or gives)
            if unknown := [output for output in wanted if output not in gives]:
                raise Cause.BAD_REQUEST.error(f"output {unknown[0]!r} is unknown; the model has {', '.join(gives)}")
            values = {key: self._value(f"input {key!r}", given, takes.get(key)) for key, given in inputs.items()}
            results = {output: self._result(step, at, gives[output]) for at, output in enumerate(dict.fromkeys(wanted))}
            step |= {"model": model, "version": _requests.version_text(version)}
            step |= {"inputs": _names(values), "outputs": _names(results)}
        return results

    @contextmanager
    def _step(self, name: str | None, target: str | int, ignored: _OfOneCall) -> Iterator[dict[str, Any]]:
        if unknown := ignored.keys() - _OfOneCall.__optional_keys__:
            raise TypeError(f"a step takes no argument {min(unknown)!r}")
        step = {"name": name or f"{target}#{len(self._steps) + 1}"}
        try:
            yield step
        except OdlaError as error:
            raise type(error)(error.cause, f"step {step['name']!r}: {error}") from None
        self._steps.append(step)

    def _result(self, step: Mapping[str, Any], position: int, dtype: np.dtype[Any]) -> Value:
        return Value(self, f"{step['name']}[{position}]", dtype)

    def _value(self, label: str, given: Any, wanted: ElementType | None = None) -> Value:
        if isinstance(given, Value):
            if given._graph is not self:
                raise Cause.BAD_REQUEST.error(f"{label} is a placeholder of another computation")
            return given
        if isinstance(given, list | tuple) and any(isinstance(each, Value) for each in given):
            raise Cause.BAD_REQUEST.error(f"{label} is a list of placeholders, as run_op returns; take one from it")
        if isinstance(given, Mapping) and any(isinstance(each, Value) for each in given.values()):
            raise Cause.BAD_REQUEST.error(f"{label} is a dict of placeholders, as infer returns; take one from it")
        constant = given if isinstance(given, Handle) else to_array(label, given, wanted)
        if (content := _content(constant)) not in self._by_content:
            value = self._by_content[content] = Value(self, f"constant#{len(self._constants) + 1}", constant.dtype)
            self._constants[value._name] = constant if isinstance(constant, Handle) else constant.copy()
        return self._by_content[content]


def trace(build: Build, dialect: Dialect, ask: Callable[[Call[Any]], Any]) -> Blueprint:
    graph = Graph(dialect, ask)
    returned = build(graph)
    if not isinstance(returned, Mapping):
        raise Cause.BAD_REQUEST.error("the function must return the computation's outputs as a dict, by name")
    outputs = _names({name: graph._value(f"output {name!r}", value) for name, value in returned.items()})
    description = {"format": FORMAT, "arguments": graph._arguments, "steps": graph._steps, "outputs": outputs}
    return Blueprint(json.dumps(description).encode(), graph._constants)


def _content(constant: Array | Handle) -> Hashable:
    if isinstance(constant, Handle):
        return constant.id
    return constant.dtype, constant.shape, hashlib.sha256(to_raw(constant)).digest()


def _names(values: Mapping[str, Value]) -> dict[str, str]:
    return {key: value._name for key, value in values.items()}


def _element(dtype: DTypeLike | ElementType) -> ElementType:
    if isinstance(dtype, ElementType):
        return dtype
    if dtype is None:  # numpy would take it for float64
        raise Cause.BAD_DTYPE.error("an argument needs a dtype")
    try:
        return ElementType.of(np.dtype(str(dtype)[len("torch.") :] if str(dtype).startswith("torch.") else dtype))
    except TypeError:
        return ElementType.named(str(dtype))
